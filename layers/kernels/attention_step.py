"""A few queries against their cache on Hopper, each reading only the keys that it sees.

A warp takes 16 keys at a time for eight heads that share them. With few rows, several blocks share a row's keys, and
a second kernel merges what they found.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from zoo.layers.kernels.threads import kernel
from zoo.layers.kernels.threads.kernel import FEW_TOKENS, MULTIPROCESSORS, WARP, Place, Thread, added, dot

_KEYS, _HEADS = 16, 8
_WARPS = 8
_MOST_SPLITS = 64
_HIDDEN = -1e30
# Of a head, and of the part of its values for which one block has registers.
_VALUE_WIDTHS = {64: 64, 128: 128, 256: 256, 512: 128}


def supports(queries: jax.Array, values: jax.Array) -> bool:
    """Inside one device's share."""
    _, length, _, dim = queries.shape
    return kernel.available(queries) and length <= FEW_TOKENS and dim == values.shape[-1] and dim in _VALUE_WIDTHS


@functools.partial(jax.jit, static_argnames=("window", "scale"))
def attend(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    key_counts: jax.Array,
    query_starts: jax.Array | None,
    *,
    window: int | None,
    scale: float,
) -> jax.Array:
    """As `zoo.layers.attend.attend`. A row that sees no key gives zeros."""
    (capacity, kv_heads), shape = keys.shape[1:3], queries.shape
    # From here on each query counts as a row.
    batch, (length, heads, dim) = shape[0] * shape[1], shape[1:]
    queries = queries.reshape(batch, 1, heads, dim)
    group = heads // kv_heads
    teams, width = math.ceil(group / _HEADS), _VALUE_WIDTHS[dim]
    parts = dim // width
    lots = batch * kv_heads * teams * parts
    splits = max(
        min(MULTIPROCESSORS // lots, _MOST_SPLITS, math.ceil(min(capacity, window or capacity) / (_KEYS * _WARPS))), 1
    )

    def attention_step(thread: Thread, inputs: Any, _: Any, results: Any, shared: Any) -> None:
        queries, keys, values, key_counts, query_starts = inputs
        first_column, rest = thread.block % parts * width, thread.block // parts
        split, lot = rest % splits, rest // splits
        row, kv_head, team = lot // (teams * kv_heads), lot // teams % kv_heads, lot % teams
        first, end = 0, thread.least(key_counts[row // length].get(), capacity)
        if query_starts is not None:
            after = query_starts[row // length].get() + row % length + 1
            first, end = 0 if window is None else thread.most(after - window, 0), thread.least(end, after)
        query = queries[row, 0, kv_head * group + thread.least(team * _HEADS + thread.lane // 4, group - 1)]
        own = first + (split * _WARPS + thread.warp) * _KEYS
        stride = splits * _WARPS * _KEYS
        turns = (thread.most(end - first - split * _WARPS * _KEYS, 0) + (stride - 1)) // stride

        def cached(cache: Place, key: Any) -> Place:
            return cache[row // length, thread.least(key, end - 1), kv_head]

        sums = _warp_sums(thread, query, keys, values + first_column, cached, own, stride, turns, end, scale)
        _share_sums(thread, sums, shared)
        thread.barrier()
        peaks, totals, mixed = shared
        for start in range(0, _HEADS * width, _WARPS * WARP * 4):
            index = thread.least(start + thread.index * 4, _HEADS * width - 4)
            head, column = index // width, index % width
            peak, total, merged = _merged(
                thread,
                [peaks[warp, head].get() for warp in range(_WARPS)],
                [totals[warp, head].get() for warp in range(_WARPS)],
                [mixed[warp, head, column].load(4) for warp in range(_WARPS)],
            )
            wanted = (start + thread.index * 4 < _HEADS * width) & (team * _HEADS + head < group)
            at = row, split, kv_head * group + team * _HEADS + head
            column += first_column
            results[2][(*at, column)].store(merged if splits > 1 else _divided(thread, merged, total), wanted)
            results[0][at].store([peak], wanted & (column == 0))
            results[1][at].store([total], wanted & (column == 0))

    def floats(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    found, _ = kernel.launch(
        attention_step,
        blocks=lots * splits,
        warps=_WARPS,
        inputs=(queries, keys, values, key_counts.astype(jnp.int32), jax.tree.map(jnp.int32, query_starts)),
        outputs=[*[floats(batch, splits, heads)] * 2, floats(batch, splits, heads, dim) if splits > 1 else queries],
        shared=[floats(_WARPS, _HEADS), floats(_WARPS, _HEADS), floats(_WARPS, _HEADS, width + 4)],
    )
    return (_merge_splits(found, queries) if splits > 1 else found[2]).reshape(shape)


def _warp_sums(
    thread: Thread,
    query: Place,
    keys: Place,
    values: Place,
    cached: Any,
    first: Any,
    stride: int,
    turns: Any,
    end: Any,
    scale: float,
) -> Any:
    """A running softmax. Lane 4 g + t has head g's peak and a part of its total, and sums for heads 2t and 2t + 1."""
    eighth, quarter, dim, dtype = thread.lane // 4, thread.lane % 4, query.shape[0], query.dtype

    def pairs(place: Place, stride: int, count: int = dim) -> list[Any]:
        return [word for start in range(0, count, stride) for word in (place + start).words(once=True)]

    asked = pairs(query + quarter * 8, 32)

    def turn(index: Any, sums: Any) -> Any:
        peak, total, mixed = sums
        start = first + index * stride
        own = [start + 2 * quarter + offset for offset in (0, 1, 8, 9)]
        key_pairs = [pairs(cached(keys, start + eighth + half) + quarter * 8, 32) for half in (0, 8)]
        value_pairs = [pairs(cached(values, key) + eighth * 8, 64, _VALUE_WIDTHS[dim]) for key in own]
        scores = []
        for key in key_pairs:
            found = [0.0] * 4
            for at in range(0, len(key), 2):
                found = thread.multiply((asked[at], 0, asked[at + 1], 0), key[at : at + 2], found, dtype)
            scores += found[:2]
        scores = [thread.where(key < end, score * scale, -math.inf) for key, score in zip(own, scores, strict=True)]
        new_peak = thread.across(thread.most, functools.reduce(thread.most, scores, peak), 4)
        kept, weights = thread.exp(peak - new_peak), [thread.exp(score - new_peak) for score in scores]
        right = thread.pair(*weights[:2], dtype), thread.pair(*weights[2:], dtype)
        factors = [thread.from_lane(kept, (2 * quarter + odd) * 4) for odd in (0, 1)] * 2

        def accumulated(old: Any, *words: Any) -> Any:
            """For the two channels that a word of each of the four keys holds."""
            left = [thread.pick_bytes(*words[at : at + 2], half) for at in (0, 2) for half in (0x5410, 0x7632)]
            return thread.multiply(left, right, [x * factor for x, factor in zip(old, factors, strict=True)], dtype)

        return new_peak, total * kept + added(weights), list(map(accumulated, mixed, *value_pairs))

    return thread.loop(turns, turn, (_HIDDEN, 0.0, [[0.0] * 4] * (_VALUE_WIDTHS[dim] // 16)))


def _share_sums(thread: Thread, sums: Any, shared: Any) -> None:
    (peak, total, mixed), eighth, quarter = sums, thread.lane // 4, thread.lane % 4
    shared[0][thread.warp, eighth].store([peak], quarter == 0)
    shared[1][thread.warp, eighth].store([thread.total(total, 4)], quarter == 0)
    for odd in (0, 1):
        place = shared[2][thread.warp, 2 * quarter + odd, eighth * 8]
        for word in range(0, len(mixed), 2):
            (place + (word // 4 * 64 + word % 4 * 2)).store([*mixed[word][odd::2], *mixed[word + 1][odd::2]])


def _merged(thread: Thread, peaks: Sequence[Any], totals: Sequence[Any], mixed: Any) -> tuple[Any, Any, list[Any]]:
    peak = functools.reduce(thread.most, peaks)
    shares = [thread.exp(one - peak) for one in peaks]
    return peak, dot(totals, shares), [dot(channel, shares) for channel in zip(*mixed, strict=True)]


def _divided(thread: Thread, mixed: list[Any], total: Any) -> list[Any]:
    # The peak's own key adds 1, so only a row without keys has less.
    return [x * thread.approximate("rcp", thread.most(total, 1.0)) for x in mixed]


def _merge_splits(found: list[jax.Array], like: jax.Array) -> jax.Array:
    batch, splits, heads, dim = found[2].shape

    def merge_attention(thread: Thread, found: Any, _: Any, result: Place, __: Any) -> None:
        row, head = thread.block // heads, thread.block % heads
        peaks, totals = ([part[row, split, head].get() for split in range(splits)] for part in found[:2])
        mixed = [found[2][row, split, head, thread.index].load(1) for split in range(splits)]
        _, total, merged = _merged(thread, peaks, totals, mixed)
        result[row, 0, head, thread.index].store(_divided(thread, merged, total))

    return kernel.launch(merge_attention, blocks=batch * heads, warps=dim // WARP, inputs=found, outputs=like)[0]
