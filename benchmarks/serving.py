"""The server's throughput against a job's on the same requests, and its time to the first token.

python -m benchmarks.serving              on one GPU, with random weights at full size in bfloat16
python -m benchmarks.serving --rehearse   with a tiny model, to try the script anywhere

The clients are a process of their own. Each streams a chat completion, and sends its next when that has ended. The job
has a slot for each client. Prompts have 129 to 256 tokens and replies 32 to 256, and all need a cache of 512.
Each way is warmed up on the first requests. The timed ones are new, so the server finds none of them in its store.
"""

import argparse
import asyncio
import dataclasses
import json
import multiprocessing
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np

from benchmarks import harness
from benchmarks.harness import Figures, timed

CONTROL_TOKENS = ["<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }} {{ message.content }}<|im_end|>{% endfor %}"
    "<|im_start|>assistant"
)
TEMPLATE_TOKENS = 5
# Greedy rows of a random model would say the same, share their experts, and flatter both figures.
SAMPLING = {"temperature": 1.0, "top_k": 20, "top_p": 0.95, "ignore_eos": True}


def with_words(model: Any) -> Any:
    """A tokenizer in which every id is a word, so that each token is decoded and sent as a real one would be."""
    import tokenizers

    from zoo.inputs.chat import ChatTemplate
    from zoo.inputs.tokenizer import Tokenizer

    words = [*CONTROL_TOKENS, "▁user", "▁assistant", *(f"▁w{n}" for n in range(4, model.config.decoder.vocab_size))]
    pipeline = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, words[4]))
    pipeline.pre_tokenizer, pipeline.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    pipeline.add_special_tokens(CONTROL_TOKENS)
    processor = dataclasses.replace(model.processor, tokenizer=Tokenizer(pipeline), template=ChatTemplate(TEMPLATE))
    return dataclasses.replace(model, processor=processor)


def make_requests(count: int, vocab: int, seed: int) -> list[dict[str, Any]]:
    rng, requests = np.random.default_rng(seed), []
    for reply in rng.integers(32, 257, count).tolist():
        words = rng.integers(10, min(vocab, 100_000), rng.integers(max(129, 257 - reply), 257) - TEMPLATE_TOKENS)
        messages = [{"role": "user", "content": " ".join(f"w{word}" for word in words)}]
        requests.append({"messages": messages, "max_tokens": reply})
    return requests


async def run_clients(address: str, requests: list[dict[str, Any]], clients: int) -> tuple[float, list[float]]:
    """The seconds for all, and each request's seconds to its first text, in the order in which they were sent."""
    import aiohttp

    left, waits = iter(enumerate(requests)), [0.0] * len(requests)

    async def client(session: aiohttp.ClientSession) -> None:
        for number, request in left:
            body, sent = request | SAMPLING | {"stream": True, "stream_options": {"include_usage": True}}, clock()
            async with session.post(f"{address}/chat/completions", json=body, raise_for_status=True) as response:
                async for line in response.content:
                    if line.startswith(b"data: {"):
                        chunk = json.loads(line[6:])
                        if not waits[number] and any(one["delta"].get("content") for one in chunk["choices"]):
                            waits[number] = clock() - sent
            assert chunk["usage"]["completion_tokens"] == request["max_tokens"], chunk

    clock, connector = time.perf_counter, aiohttp.TCPConnector(limit=clients)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as session:
        began = clock()
        await asyncio.gather(*(client(session) for _ in range(clients)))
        return clock() - began, waits


def clients_process(*arguments: Any) -> tuple[float, list[float]]:
    return asyncio.run(run_clients(*arguments))


def zoo_side(args: argparse.Namespace) -> Iterator[Figures]:
    import jax

    import zoo
    from zoo.serving.app import create_app
    from zoo.serving.server import address_of, listen, server_for
    from zoo.serving.service import Service

    config = zoo.load("demo").config if args.rehearse else harness.preset(args.preset, args.layers)
    config = dataclasses.replace(config, vision=None, media_tokens=None)
    model = with_words(zoo.random(config, dtype=None if args.rehearse else "bfloat16"))
    sizes = args.clients * 3 // 2, args.clients * args.rounds, 9
    opening, requests, lone = (make_requests(n, config.decoder.vocab_size, seed) for seed, n in enumerate(sizes))
    tokens, compiled = sum(request["max_tokens"] for request in requests), list[float]()
    yield harness.jax_setting() | {"requests, clients, new tokens": f"{len(requests)}, {args.clients}, {tokens}"}

    def note_compiling(event: str, seconds: float, **_: Any) -> None:
        compiled.extend([seconds] * event.endswith("backend_compile_duration"))

    def job(requests: list[dict[str, Any]]) -> None:
        records = list(model.generate_rows(requests, slots=args.clients, **SAMPLING))
        assert sum(record["new_tokens"] for record in records) == sum(one["max_tokens"] for one in requests)

    jax.monitoring.register_event_duration_secs_listener(note_compiling)
    # Either way may end with one row, which has programs of its own.
    yield {"job: warming up, s": timed(lambda: (job(lone[:1]), job(opening)))}
    compiled.clear()
    job_rate = tokens / timed(lambda: job(requests))
    yield {"job: new tok/s": job_rate, "job: compiling while timed, s": float(sum(compiled))}

    server = server_for(create_app(Service(model, "random", slots=args.clients)))
    spawning = multiprocessing.get_context("spawn")
    with listen("127.0.0.1", 0) as listener, ProcessPoolExecutor(1, mp_context=spawning) as process:

        def served(requests: list[dict[str, Any]], clients: int) -> tuple[float, list[float]]:
            return process.submit(clients_process, address_of(listener), requests, clients).result()

        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            waits = served([request | {"max_tokens": 2} for request in lone], 1)[1]
            yield {"server: first token for a lone client, median, ms": 1e3 * np.median(waits[1:])}
            yield {"server: warming up, s": served(opening, args.clients)[0]}
            compiled.clear()
            seconds, waits = served(requests, args.clients)
        finally:
            server.should_exit = True
            thread.join()
    yield {"server: new tok/s": tokens / seconds, "server: compiling while timed, s": float(sum(compiled))}
    yield {"server, % of the job": 100 * tokens / seconds / job_rate}
    for label, part in (("all start at once", waits[: args.clients]), ("later requests", waits[args.clients :])):
        median, late = 1e3 * np.percentile(part, [50, 95])
        yield {f"first token, {label}: median, 95%, ms": f"{median:,.0f}, {late:,.0f}"}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--preset", default="qwen3.5-35b-a3b")
    parser.add_argument("--layers", type=int, help="keep only the first layers, for tuning")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=4, help="timed requests for each client, at least 2")
    parser.add_argument("--rehearse", action="store_true", help="with a tiny model, to try the script anywhere")
    harness.compare(parser, {"zoo": zoo_side})
