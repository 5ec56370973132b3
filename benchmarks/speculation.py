"""What drafts gain and cost, through `generate`.

python -m benchmarks.speculation                                        the trained SmolLM2, on real tasks
python -m benchmarks.speculation --sides rounds --preset qwen3.5-0.8b   a round's time, with random weights

A random head is never right, so a round is timed with the backing off turned off, and every draft refused.
"""

import argparse
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

from benchmarks import harness
from benchmarks.harness import Figures, decode_rate

CODE = """def merge(left, right):
    merged = []
    while left and right:
        if left[0] <= right[0]:
            merged.append(left.pop(0))
        else:
            merged.append(right.pop(0))
    merged.extend(left)
    merged.extend(right)
    return merged
"""
NOTICE = (
    "The libary will be closed on Monday becuase the heating is being replaced. Books that are due on that day can be "
    "returned on Tuesday without a fine. The reading room on the second floor opens again on Wednesday at nine, and "
    "the childrens' story hour moves to the town hall untill the end of the month."
)
TASKS = {
    "editing code": f"Rename `merged` to `result` in this function.\n\n```python\n{CODE}```",
    "mending spelling": f"Correct the spelling in this text, and change nothing else.\n\n{NOTICE}",
    "a story": "Write a story about a lighthouse keeper.",
    "an explanation": "Explain how tides work.",
}


def load(args: argparse.Namespace) -> Any:
    import zoo

    return zoo.random(args.preset) if args.preset else zoo.load(args.model)


def tasks_side(args: argparse.Namespace) -> Iterator[Figures]:
    model = load(args)
    yield harness.jax_setting()
    for name, prompt in TASKS.items():
        generate = functools.partial(model.generate, prompt, temperature=0, max_new_tokens=args.tokens)
        # In turns, so that the machine's drift falls on both. The first pair compiles.
        pairs = [(generate(), generate(speculate="ngram")) for _ in range(1 + args.repeats)][1:]
        plain, drafted = sorted(pairs, key=lambda pair: pair[1].decode_seconds / pair[0].decode_seconds)[
            len(pairs) // 2
        ]
        yield {
            name: f"{plain.tokens_per_second:.1f} to {drafted.tokens_per_second:.1f} tok/s, "
            f"{drafted.tokens_per_second / plain.tokens_per_second:.2f} times; {drafted.accepted_tokens} of "
            f"{drafted.drafted_tokens} drafts right in {drafted.new_tokens} tokens; "
            f"{'the same' if drafted.token_ids == plain.token_ids else 'OTHER'} tokens"
        }


def rounds_side(args: argparse.Namespace) -> Iterator[Figures]:
    import jax.numpy as jnp

    from zoo.engine import batch, drafts
    from zoo.families.registry import family_of

    model = load(args)
    yield harness.jax_setting()

    def never_as_before(logits: Any, history: Any) -> Any:
        return logits + 1e3 * (jnp.arange(logits.shape[1]) == 100 + history.lengths[:, None])

    def always_drafts(history: Any, depth: int) -> Any:
        return jnp.tile(history.lengths[:, None], depth) * 97 + jnp.arange(depth)

    def seconds(rows: int, way: Any) -> float:
        prompts, options = [[10 + row] * 32 for row in range(rows)], {"logits_processor": never_as_before}
        run = functools.partial(model.generate_batch, prompts, temperature=0, ignore_eos=True, speculate=way, **options)
        run(max_new_tokens=4)
        return 1 / decode_rate(lambda tokens: run(max_new_tokens=tokens), args.tokens // 4, args.repeats)

    for rows in args.rows:
        yield {f"batch {rows}: a plain step, ms": 1e3 * (step := seconds(rows, False))}
        for way in ("ngram", "mtp")[: 1 + bool(family_of(model.config).draft_head)]:
            assumed = drafts.drafting_for(model.config.decoder, rows, way == "mtp")
            assert assumed is not None
            with (
                mock.patch.object(batch, "drafting_for", return_value=assumed._replace(cost=0.0)),
                mock.patch("zoo.engine.loop.look_up", always_drafts),
            ):
                taken = seconds(rows, way)
            label = f"batch {rows}: a round of {assumed.depth} from {way}"
            yield {label: f"{1e3 * taken:.1f} ms, {taken / step:.2f} steps; taken to be {assumed.cost:.2f}"}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--preset", help="time rounds of this shape with random weights, in place of a model")
    parser.add_argument("--tokens", type=int, default=128, help="of a reply; a quarter as many rounds are timed")
    parser.add_argument("--rows", type=int, nargs="+", default=[1], help="the batches that rounds are timed in")
    parser.add_argument("--repeats", type=int, default=3)
    harness.compare(parser, {"tasks": tasks_side, "rounds": rounds_side})
