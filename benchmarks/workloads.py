"""Real work, cold and warm: first replies, jobs, a caller's own loop and grammars.

python -m benchmarks.workloads --tokenizer FOLDER     on one GPU, with random weights at full size in bfloat16
python -m benchmarks.workloads --sides cpu            with the trained SmolLM2

FOLDER has a Qwen tokenizer's files, which the grammar is timed with. Only "restart" finds any compiled program.
"""

import argparse
import dataclasses
import functools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import harness
from benchmarks.harness import Figures, decode_rate, median_seconds, timed

FIRST_REPLIES = (20, 64), (50, 128), (120, 256), (300, 256), (700, 512), (2500, 512)
RECORD = {"name": {"type": "string", "maxLength": 30}, "age": {"type": "integer", "minimum": 0, "maximum": 120}}
SCHEMA = {
    "type": "array",
    "items": {"type": "object", "properties": RECORD, "required": list(RECORD), "additionalProperties": False},
    "minItems": 100,
}


def random_model(args: argparse.Namespace, name: str) -> Any:
    import jax

    import zoo

    model = zoo.random(zoo.load("demo").config if args.rehearse else name, dtype=None if args.rehearse else "bfloat16")
    jax.block_until_ready(model.params)
    return model


def ids(model: Any, length: int, seed: int = 0) -> list[int]:
    decoder = model.config.decoder
    length = min(length, decoder.context_length // 4)
    return np.random.default_rng([length, seed]).integers(10, min(decoder.vocab_size // 2, 100_000), length).tolist()


def reply(model: Any, length: int, tokens: int, **options: Any) -> Any:
    return model.generate(ids(model, length), max_new_tokens=tokens, **options or {"ignore_eos": True})


def job_seconds(model: Any, label: str, rows: list[dict[str, Any]], **options: Any) -> Figures:
    def run() -> None:
        records = list(model.generate_rows(rows, ignore_eos=True, temperature=0, **options))
        assert len(records) == len(rows) and not any("error" in record for record in records), records[0]

    return {f"{label}, first, s": timed(run), f"{label}, again, s": timed(run)}


def start_side(args: argparse.Namespace) -> Figures:
    os.environ.pop("ZOO_COMPILATION_CACHE", None)
    os.environ["XDG_CACHE_HOME"] = args.programs
    model = random_model(args, "qwen3.5-9b")
    cold, warm = ([timed(functools.partial(reply, model, *sizes)) for sizes in FIRST_REPLIES] for _ in range(2))
    return {"six replies, s": sum(cold), "each": [round(seconds, 1) for seconds in cold], "again, s": sum(warm)}


def job_figures(model: Any, count: int) -> Iterator[Figures]:
    short = [{"prompt": ids(model, 200, row), "max_new_tokens": 64} for row in range(count)]
    yield job_seconds(model, "200 tokens, 64 new", short)
    yield job_seconds(model, "one row asks for 1,500", [short[0] | {"max_new_tokens": 1500}, *short[1:]])
    shared = [{"prompt": ids(model, 2000) + ids(model, 40, row)} for row in range(count)]
    yield job_seconds(model, "2,000 shared and 40 own, 32 new", shared, max_new_tokens=32)


def step_figures(model: Any, tokenizer: Path | None, steps: int = 100) -> Iterator[Figures]:
    reply(model, 100, 2)
    yield {"first token after 100, ms": 1e3 * median_seconds(lambda: reply(model, 100, 1), 15)}

    def own_loop() -> None:
        cache, token = model.init_cache(), np.array([11])
        for _ in range(steps):
            logits, cache = model.decode_step(model.params, cache, token, donate=True)
            token = logits.argmax(-1)
        token.block_until_ready()

    def session_loop() -> None:
        session, embedding = model.create_decode_session(), model.token_embedding(model.params, 11)
        for _ in range(steps):
            session.run_embedding_step(embedding).block_until_ready()

    for label, run in (("decode_step in a loop", own_loop), ("a session", session_loop)):
        run()
        yield {f"{label}, steps/s": steps / median_seconds(run, 3)}
    yield {"free decoding, tok/s": (free := decode_rate(functools.partial(reply, model, 100), 2 * steps, 3))}
    if tokenizer is not None:
        guided = functools.partial(reply, with_tokenizer(model, tokenizer), 100, json_schema=SCHEMA)
        assert guided(2 * steps + 4).new_tokens == 2 * steps + 4
        yield {"under a JSON schema, % of that": 100 * decode_rate(guided, 2 * steps, 3) / free}


def with_tokenizer(model: Any, folder: Path) -> Any:
    from zoo.inputs.tokenizer import read_tokenizer

    tokenizer: Any = read_tokenizer({file.name: file.read_bytes() for file in folder.glob("tokenizer*.json")})
    processor = dataclasses.replace(model.processor, tokenizer=tokenizer)
    defaults = dataclasses.replace(model.defaults, eos_token_ids=[tokenizer.token_id("<|im_end|>")])
    return dataclasses.replace(model, processor=processor, defaults=defaults)


def jobs_side(args: argparse.Namespace) -> Iterator[Figures]:
    yield from job_figures(random_model(args, "qwen3.5-35b-a3b"), 4 if args.rehearse else 256)


def steps_side(args: argparse.Namespace) -> Iterator[Figures]:
    yield from step_figures(random_model(args, "qwen3.5-35b-a3b"), args.tokenizer)


def photographs_side(args: argparse.Namespace) -> Figures:
    import skimage.data
    from PIL import Image

    model, rows = random_model(args, "qwen3.5-0.8b"), []
    with tempfile.TemporaryDirectory() as folder:
        for row in range(4 if args.rehearse else 256):
            size = (64, 64) if args.rehearse else ((640, 480), (480, 640), (640, 427), (500, 375))[row % 4]
            # No two are alike, or the second would not be encoded.
            Image.fromarray(skimage.data.astronaut()[row // 4 :]).resize(size).save(path := f"{folder}/{row}.jpg")
            rows.append({"prompt": [model.config.media_tokens.image, *ids(model, 20)], "images": [path]})
        return job_seconds(model, "256 photographs, 48 new", rows, max_new_tokens=48)


def cpu_side(args: argparse.Namespace) -> Iterator[Figures]:
    import zoo

    model = zoo.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    yield harness.jax_setting()
    sizes = [(length, tokens // 16) for length, tokens in FIRST_REPLIES[:5]]
    cold, warm = (sum(timed(functools.partial(reply, model, *pair)) for pair in sizes) for _ in range(2))
    yield {"five replies to 20 to 700 tokens, s": cold, "again, s": warm}
    for label, stem in (("400 shared", lambda _: 0), ("400 unshared", lambda row: row)):
        rows = [{"prompt": ids(model, 400, stem(row)) + ids(model, 16, row)} for row in range(24)]
        yield job_seconds(model, f"24 rows, {label} and 16 own, 4 new", rows, max_new_tokens=4)
    short = [{"prompt": ids(model, 30, row), "max_new_tokens": 8} for row in range(24)]
    yield job_seconds(model, "24 rows, 30 tokens, 8 new", short)
    yield job_seconds(model, "one row asks for 200", [short[0] | {"max_new_tokens": 200}, *short[1:]])
    guided = functools.partial(model.generate, "List a hundred people.", temperature=0, json_schema=SCHEMA)
    free = functools.partial(model.generate, "List a hundred people.", temperature=0, ignore_eos=True)
    for label, generate in (("free decoding", free), ("under a JSON schema", guided)):
        generate(max_new_tokens=4)
        yield {f"{label}, tok/s": decode_rate(lambda tokens, run=generate: run(max_new_tokens=tokens), 48, 3)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokenizer", type=Path, metavar="FOLDER")
    parser.add_argument("--rehearse", action="store_true", help="with a tiny model, to try the script anywhere")
    os.environ["ZOO_COMPILATION_CACHE"] = "0"
    with tempfile.TemporaryDirectory() as programs:
        parser.set_defaults(programs=programs)
        sides = {"jobs": jobs_side, "steps": steps_side, "photographs": photographs_side}
        harness.compare(parser, {"start": start_side, "restart": start_side, **sides}, {"cpu": cpu_side})
