"""The shapes of the engine's caches and chunks, and whether the memory plan has room for them.

Every shape is a program to compile, so there are few, and a lone request has the fewest.
"""

import functools
import math
from collections.abc import Iterable

import numpy as np

from zoo.engine.runner import Runner
from zoo.inputs.buckets import capacity_bucket, default_chunk, length_bucket, power_of_two
from zoo.layers.kernels import mosaic
from zoo.layers.kernels.dispatch import on_cpu
from zoo.memory.plan import MemoryPlan, WeightSizes, Workload

# Slots and capacity.
Shape = tuple[int, int]

# Plain attention reads the whole cache, and Hopper's kernel only what is filled.
_LONE_CAPACITY, _LONE_CAPACITY_WITH_KERNEL = 1024, 4096
_LARGEST_GROUP, _SMALLEST_SERVED_GROUP = 32, 8
SLOTS_PER_ARRIVAL = 8
_SHARE_FOR_PREFIXES, _SHARE_FOR_FEATURES, _MOST_FEATURE_BYTES = 4, 8, 2**29


def most_slots() -> int:
    """More rows than these make a step longer in proportion, and so gain nothing."""
    return 16 if on_cpu() else 256


def shortest_stem() -> int:
    """Fewer tokens than these are not worth a pass of their own."""
    return 16 if on_cpu() else 64


def tail_slots() -> tuple[int, ...]:
    """What a batch shrinks to as its last rows end."""
    return (1, 4) if on_cpu() else (1, 16)


def served_slots(rows: int) -> int:
    """A server meets every number of rows, so its batches grow fourfold from the sizes that they shrink to."""
    slots = next((slots for slots in tail_slots() if slots >= rows), tail_slots()[-1])
    while slots < rows:
        slots *= 4
    return slots


def served_group_size(slots: int) -> int:
    """A server's requests come one by one, and their slots stand empty while a group gathers, so groups are small."""
    return max(slots // SLOTS_PER_ARRIVAL, _SMALLEST_SERVED_GROUP)


def lone_capacity(runner: Runner, tokens: int) -> int:
    least = _LONE_CAPACITY_WITH_KERNEL if mosaic.available(runner.dtype) else _LONE_CAPACITY
    return capacity_bucket(max(tokens, min(least, runner.config.decoder.context_length)))


def lone_chunk_sizes() -> tuple[int, ...]:
    return (32, 128, default_chunk(1)) if on_cpu() else (128, 1024, default_chunk(1))


def lone_chunks(tokens: int) -> list[int]:
    """The sizes of the passes over one prompt. A size is used unless a few passes of a smaller one will do."""
    sizes, few, chunks = lone_chunk_sizes(), 3 if on_cpu() else 2, list[int]()
    while (left := tokens - sum(chunks)) > 0:
        chunks.append(next((size for size in sizes if left <= few * size), sizes[-1]))
    return chunks


def group_length(tokens: int) -> int:
    """What a prompt is padded to among others. One that is known whole has no tokens left."""
    return tokens and length_bucket(max(tokens, shortest_stem()))


def group_size(length: int, slots: int) -> int:
    """A power of two of rows that fill about one chunk."""
    rows = max(min(default_chunk(1) // max(length, 1), _LARGEST_GROUP), 1)
    return min(1 << (rows.bit_length() - 1), 1 << (slots - 1).bit_length())


class Room:
    """What was free when `plan` was made, and how much of it the store may take. Without a plan, anything fits."""

    def __init__(self, runner: Runner, plan: MemoryPlan | None, prefix_bytes: int | None = None) -> None:
        self._holding = plan and plan.holding
        self.free: float = math.inf
        if plan is not None:
            # In units that 32 bits can hold, since that is what processes exchange.
            shared = runner.of_each_process(np.array((plan.available - plan.weights) >> 20, np.int32))
            self.free = int(shared.min()) << 20 if runner.spans_processes else plan.available - plan.weights
        self.for_prefixes = max(self.free, 0) / _SHARE_FOR_PREFIXES if prefix_bytes is None else prefix_bytes
        self.for_features = int(min(self.for_prefixes / _SHARE_FOR_FEATURES, _MOST_FEATURE_BYTES)) if plan else 0

    def overrule(self) -> None:
        """From here on any batch counts as fitting. The store keeps its bound."""
        self.free = math.inf

    def cache_bytes(self, shape: Shape) -> int:
        return _needs(self._holding, shape, 1)[0] if self._holding else 0

    def spare(self, shapes: Iterable[Shape], pixels: int = 1) -> float:
        """The bytes left beside these caches, while any one of them runs."""
        needs = [_needs(self._holding, shape, pixels) for shape in shapes] if self._holding else []
        return self.free - sum(cache for cache, _ in needs) - max((work for _, work in needs), default=0)

    def holds(self, tokens: int, pixels: int) -> bool:
        """Whether one row of this length fits by itself."""
        return self.spare([(1, capacity_bucket(tokens))], power_of_two(pixels)) >= 0

    def spare_beside_prefill(self, others: Iterable[Shape], shape: Shape, pixels: int, serving: bool = False) -> float:
        """Beside a batch of several rows waits a group of short prompts, or a long one."""
        slots, capacity = shape
        rows = min(max(slots // 2, 1), served_group_size(slots) if serving else slots, _LARGEST_GROUP)
        waiting = [(rows, 1), (1, capacity)] if slots > 1 else []
        return self.spare([*others, shape, *waiting], pixels)


@functools.lru_cache(maxsize=1024)
def _needs(holding: WeightSizes, shape: Shape, pixels: int) -> tuple[int, int]:
    plan = MemoryPlan(holding, Workload(shape[1], shape[0], pixels), 0, 0)
    return plan.cache, plan.work
