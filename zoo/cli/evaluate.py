"""`zoo eval`: lm-eval's tasks."""

import argparse
import json
import os
import warnings
from typing import Any

from zoo.arguments import whole_number
from zoo.cli.options import add_model_arguments, json_object, load_language_model
from zoo.errors import InputError
from zoo.files import write_whole


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "eval",
        help="run lm-eval's tasks",
        description="Run tasks of lm-eval, and print its table of results. Needs the `eval` extra.",
    )
    add_model_arguments(parser)
    parser.add_argument("--adapter", help="a LoRA adapter in PEFT's format: a hub id or a folder")
    parser.add_argument("--tasks", required=True, metavar="A,B", help="names, patterns such as 'arc_*', or YAML files")
    parser.add_argument("--include-path", action="append", default=[], metavar="DIR", help="a folder of further tasks")
    parser.add_argument("--num-fewshot", type=int, metavar="N", help="examples before each question")
    parser.add_argument("--limit", type=int, metavar="N", help="only the first questions of each task")
    parser.add_argument("--output", metavar="F", help="write lm-eval's results to this JSON file")
    parser.add_argument("--log-samples", action="store_true", help="with each question, prompt and answer")
    parser.add_argument("--confirm-run-unsafe-code", action="store_true", help="let tasks run what the model wrote")
    parser.add_argument("--batch-size", type=int, metavar="N", help="the most rows to run at once")
    parser.add_argument("--max-length", type=int, metavar="N", help="in tokens; by default the model's context")
    group = parser.add_argument_group("prompts and replies")
    group.add_argument("--apply-chat-template", action="store_true", help="ask as a chat, with examples as turns")
    group.add_argument("--system", help="a system message, or without the template a text before each prompt")
    group.add_argument("--thinking", action=argparse.BooleanOptionalAction, help="the template's switch for reasoning")
    group.add_argument("--reasoning-effort", metavar="LEVEL", help="for templates that take one")
    group.add_argument("--drop-reasoning", action="store_true", help="judge only what follows a reply's reasoning")
    group.add_argument("--gen-kwargs", type=json_object, metavar="JSON", help="keys of generation_kwargs to change")
    group.add_argument("--seed", type=int, default=0, metavar="N", help="for tasks that sample")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    _check_flags(args)
    # This comes first, since it says what to install.
    from zoo.evaluation import ZooLM

    # isort: split
    import lm_eval
    from lm_eval.utils import handle_non_serializable, make_table

    from zoo.evaluation.tasks import load_tasks

    tasks = load_tasks(_task_names(args.tasks), args.include_path)
    _check_tasks(args, tasks.leaves)
    lm = ZooLM(
        load_language_model(args),
        batch_size=args.batch_size,
        max_length=args.max_length,
        drop_reasoning=args.drop_reasoning,
        seed=args.seed,
        enable_thinking=args.thinking,
        reasoning_effort=args.reasoning_effort,
    )
    results = lm_eval.simple_evaluate(
        model=lm,
        tasks=tasks.chosen,
        task_manager=tasks.manager,
        num_fewshot=args.num_fewshot,
        batch_size=args.batch_size,
        limit=args.limit,
        log_samples=args.log_samples,
        system_instruction=args.system,
        apply_chat_template=args.apply_chat_template,
        gen_kwargs=args.gen_kwargs,
        confirm_run_unsafe_code=args.confirm_run_unsafe_code,
        torch_random_seed=None,
    )
    print(make_table(results))
    if results.get("groups"):
        print(make_table(results, "groups"))
    if args.output is not None:
        asked = "model", "revision", "subfolder", "adapter", "apply_chat_template", "system"
        results["config"] |= {name: getattr(args, name) for name in asked}
        try:
            write_whole(args.output, [json.dumps(results, indent=2, default=handle_non_serializable).encode()])
        except OSError as error:
            raise InputError(f"cannot write {args.output}: {error.strerror}") from None


def _task_names(listed: str) -> list[str]:
    return [name.strip() for name in listed.split(",") if name.strip()]


def _check_flags(args: argparse.Namespace) -> None:
    """Before anything slow."""
    if not _task_names(args.tasks):
        raise InputError("--tasks names no task")
    for name, least in (("limit", 1), ("num_fewshot", 0), ("batch_size", 1), ("max_length", 1), ("seed", 0)):
        if getattr(args, name) is not None:
            whole_number("--" + name.replace("_", "-"), getattr(args, name), least)
    if (args.thinking is not None or args.reasoning_effort) and not args.apply_chat_template:
        raise InputError("--thinking and --reasoning-effort are the chat template's, so add --apply-chat-template")
    if args.output is None:
        if args.log_samples:
            raise InputError("--log-samples adds to the file of results, so give --output")
    elif os.path.isdir(args.output):
        raise InputError(f"--output names a file, and {args.output} is a folder")
    elif not os.access(folder := os.path.dirname(args.output) or ".", os.W_OK):
        raise InputError(f"cannot write {args.output}: {folder} is missing or read-only")


def _check_tasks(args: argparse.Namespace, tasks: dict[str, Any]) -> None:
    for name, task in tasks.items():
        if getattr(task, "UNSAFE_CODE", False) and not args.confirm_run_unsafe_code:
            raise InputError(f"the task {name} runs code that the model wrote; allow it with --confirm-run-unsafe-code")
        if args.num_fewshot and task.get_config("num_fewshot") == 0:
            warnings.warn(f"the task {name} sets num_fewshot to 0, and lm-eval keeps that", stacklevel=2)
    generates = any(task.get_config("output_type") == "generate_until" for task in tasks.values())
    if (args.gen_kwargs or args.drop_reasoning) and not generates:
        raise InputError("--gen-kwargs and --drop-reasoning apply to tasks that generate, and none of these does")
