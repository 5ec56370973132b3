"""Compiling, before any prompt comes, every program that one reply at a time can need."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from zoo.display import progress_bar
from zoo.engine.prefill import Group
from zoo.engine.prefixes import Hit, Prefixes
from zoo.engine.request import Request
from zoo.engine.room import lone_capacity, lone_chunks
from zoo.engine.runner import Runner
from zoo.engine.settings import Settings
from zoo.inputs.buckets import default_chunk
from zoo.inputs.prompt import Prompt, build_prompt


def warm_up(
    runner: Runner, settings: Settings, max_tokens: int, examples: Sequence[Prompt], shown: bool | None
) -> None:
    """Goes once through each shape. `examples` are prompts with pictures, of the sizes to be ready for."""
    max_tokens = min(max_tokens, runner.config.decoder.context_length)
    capacities = sorted({lone_capacity(runner, min(1 << bits, max_tokens)) for bits in range(32)})
    text, prefixes = build_prompt([0, 0], None), Prefixes(runner, 1)
    # The reply must not end before its loop has run.
    settings = dataclasses.replace(settings, max_new_tokens=3, stop=(), ignore_eos=not settings.guided)

    def group_of(prompt: Prompt, capacity: int, size: int) -> Group:
        sizes = [size] * max(-(-len(prompt) // size), 2)
        group = Group(runner, prefixes, settings.logits_processor, (1, capacity), [prompt], Hit(), sizes)
        group.rows = [Request(runner, text, np.zeros(2, np.uint32), settings)]
        return group

    def passes_of(capacity: int) -> Iterator[tuple[int, Prompt]]:
        sizes = {lone_chunks(tokens)[0] for tokens in range(1, min(capacity, max_tokens, default_chunk(1)) + 1)}
        return itertools.product(sorted(sizes), [*examples, text])

    # Everything starts compiling before anything runs.
    waits = []
    for capacity in capacities:
        for size, prompt in passes_of(capacity):
            group = group_of(prompt, capacity, size)
            group.compile_ahead(group)
            waits += group.compiling
    with progress_bar("Compiling", shown, total=len(waits) + len(capacities), unit="program") as bar:
        for wait in waits:
            wait()
            bar.update()
        for capacity in capacities:
            for size, prompt in passes_of(capacity):
                group = group_of(prompt, capacity, size)
                while group.logits is None:
                    group.advance_prefill()
            group.choose_first()
            group.advance(1)
            # Growing, and going on from a prefix.
            for other in capacities:
                prefixes.add(text.contents, group.cache_of(group.requests[0], other))
                hit = Hit(prefixes.newest, 1)
                jax.block_until_ready(prefixes.resume(hit, text, 1, capacity))
            bar.update()
