"""lm-eval on a local task, through our adapter and through its own transformers back end.

    python -m benchmarks.evaluation [--questions 500] [--shots 0] [--batch-size 32]

A program writes the questions, which are asked as multiple choice and then for a written answer. The times are those
of `lm_eval.evaluate`, with tokenising and compiling, and nothing compiled is kept between runs.
"""

import argparse
import contextlib
import io
import json
import logging
import os
import random
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.harness import Figures, compare, jax_setting, torch_setting

_NAMES = "Ada", "Bruno", "Chen", "Dara", "Emil", "Farah", "Gus", "Hana", "Ivo", "Jun", "Kofi", "Lena"
_THINGS = "a red kite", "an old map", "a jar of honey", "a violin", "two tickets", "a bag of green apples", "a lamp"
_PLACES = "at the market", "in Lisbon", "on the way home", "at a small shop near the station", "last week"
_PROMPT = "{{story}}\nQuestion: What did {{name}} buy?\nAnswer:"
_KINDS = {
    "multiple choice": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    },
    "generation": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[label]}}",
        "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 16, "do_sample": False},
        "filter_list": [
            {
                "name": "thing",
                "filter": [
                    {"function": "regex", "regex_pattern": f"({'|'.join(_THINGS)})"},
                    {"function": "take_first"},
                ],
            }
        ],
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    },
}


def questions(count: int, seed: int) -> list[dict[str, Any]]:
    rng, rows = random.Random(seed), []
    for _ in range(count):
        names, things = rng.sample(_NAMES, rng.randint(1, 2)), rng.sample(_THINGS, 4)
        story = " ".join(
            f"{who} bought {what} {rng.choice(_PLACES)}." for who, what in zip(names, things, strict=False)
        )
        asked, choices = rng.randrange(len(names)), rng.sample(things, 4)
        rows.append({"story": story, "name": names[asked], "choices": choices, "label": choices.index(things[asked])})
    return rows


def run_tasks(lm: Any, args: argparse.Namespace, side: str) -> Iterator[Figures]:
    import datasets
    import lm_eval
    from lm_eval.tasks import TaskManager

    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    splits = {"test": questions(args.questions, 0), "train": questions(8, 1)}
    data = datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in splits.items()})
    common = {"task": "shopping", "custom_dataset": lambda **_: data, "test_split": "test", "doc_to_text": _PROMPT}
    common |= {"fewshot_split": "train", "fewshot_config": {"sampler": "first_n"}, "num_fewshot": args.shots}
    for kind in args.kinds:
        tasks = TaskManager(include_defaults=False).load([common | _KINDS[kind]])
        began, cpu_began = time.perf_counter(), time.process_time()
        # lm-eval's progress bars cannot be turned off.
        with contextlib.redirect_stderr(io.StringIO()):
            results = lm_eval.evaluate(lm, tasks, bootstrap_iters=0, apply_chat_template=args.chat)
        yield {
            f"{kind}: seconds": time.perf_counter() - began,
            f"{kind}: CPU-seconds": time.process_time() - cpu_began,
            f"{kind}: right, %": 100 * next(v for k, v in results["results"]["shopping"].items() if "," in k),
        }
        samples = sorted(results["samples"]["shopping"], key=lambda sample: sample["doc_id"])
        answers = [answer for sample in samples for (answer,) in sample["resps"]]
        Path(args.scratch, f"{side} {kind}").write_text(json.dumps(answers))
        if (ours := Path(args.scratch, f"ours {kind}")).exists() and side != "ours":
            yield agreement(kind, json.loads(ours.read_text()), answers)


def agreement(kind: str, ours: list[Any], theirs: list[Any]) -> Figures:
    pairs = list(zip(ours, theirs, strict=True))
    if kind == "generation":
        return {f"{kind}: texts equal to ours": f"{sum(a == b for a, b in pairs)} of {len(pairs)}"}
    return {f"{kind}: largest difference from ours": f"{max(abs(a[0] - b[0]) for a, b in pairs):.1e}"}


def ours(args: argparse.Namespace) -> Iterator[Figures]:
    import zoo
    from zoo.evaluation import ZooLM

    yield jax_setting()
    yield from run_tasks(ZooLM(zoo.load(args.model, dtype=args.dtype)), args, "ours")


def transformers(args: argparse.Namespace) -> Iterator[Figures]:
    import torch
    from lm_eval.models.huggingface import HFLM

    yield torch_setting() | {"batch size": args.batch_size}
    device = "cuda" if torch.cuda.is_available() else "cpu"
    yield from run_tasks(HFLM(args.model, dtype=args.dtype, batch_size=args.batch_size, device=device), args, "theirs")


if __name__ == "__main__":
    os.environ["ZOO_COMPILATION_CACHE"] = "0"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--questions", type=int, default=500)
    parser.add_argument("--shots", type=int, default=0, choices=range(9), help="examples before each question")
    parser.add_argument("--chat", action="store_true", help="apply the chat template")
    parser.add_argument("--kinds", nargs="+", choices=_KINDS, default=list(_KINDS))
    parser.add_argument("--batch-size", type=int, default=32, help="of the transformers back end")
    with tempfile.TemporaryDirectory() as scratch:
        parser.set_defaults(scratch=scratch)
        compare(parser, {"ours": ours, "transformers": transformers})
