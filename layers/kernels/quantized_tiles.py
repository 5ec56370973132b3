"""Tiles of tokens through quantised experts on Hopper. Weights are widened in registers, once for each tile.

A block takes some rows of one expert, and its warps share them out. All of them read the tile from shared memory.
"""

import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp

from zoo.configs.decoder import Gating
from zoo.layers.kernels import weight_runs
from zoo.layers.kernels.thin_products import gated
from zoo.layers.kernels.threads import kernel
from zoo.layers.kernels.threads.kernel import WARP, Place, Thread
from zoo.layers.kernels.weight_runs import Row, place_in, run_columns
from zoo.layers.quantized import Matrix

TILE = 64
# The tensor core takes 8 tokens, and four lanes share a row. A lane has a part of each of `_ROWS` rows.
_TOKENS, _LANES, _ROWS, _WARPS = 8, 4, 8, 4
# An expert's last tile is cut to a multiple of this.
_GRAIN = 16


def supports(x: jax.Array, gate_up: Matrix, down: Matrix) -> bool:
    return all(weight_runs.can_widen(x, bank) for bank in (gate_up, down))


@functools.partial(jax.jit, static_argnames="gating")
def run(x: jax.Array, tiling: Any, gate_up: Matrix, down: Matrix, gating: Gating) -> jax.Array:
    """x [tokens, width] -> each slot's output [tiles, tile size, width]. Spare slots hold anything."""
    hidden = _grouped_matmul(x, tiling, gate_up, gating)
    return _grouped_matmul(hidden, tiling._replace(tokens=None), down, None).reshape(*tiling.tokens.shape, -1)


def _grouped_matmul(x: jax.Array, tiling: Any, bank: Any, gating: Gating | None) -> jax.Array:
    """The rows of x that `tiling.tokens` names, or else all in order -> [slots, out]."""
    segments, eights = 2 if gating else 1, run_columns(bank) // 8
    width, own = bank.shape[1] // segments, _ROWS // segments
    blocks = math.ceil(width / (own * _WARPS * WARP // _LANES))

    def quantized_tiles(thread: Thread, inputs: Any, _: Any, results: Place, staged: Place) -> None:
        (x, tokens, owners, fills, bank), tile = inputs, thread.block // blocks
        # A lane's rows are neighbours, so that it can store their results at once.
        output = (thread.block % blocks * _WARPS * WARP + thread.index) // _LANES * own
        first, owner = thread.least(output, width - own), owners[tile].get()
        matrix = jax.tree.map(lambda leaf: leaf[owner] + first * math.prod(leaf.shape[2:]), bank)
        rows = [Row(thread, matrix, (row + segment * width,)) for row in range(own) for segment in range(segments)]

        def token_in(slot: Any) -> Place:
            return x[tile * TILE + slot if tokens is None else tokens[tile, slot].get()]

        def multiply(size: int, fill: Any) -> None:
            totals = _totals(thread, matrix, rows, token_in, staged, size, fill)
            scales = [row.common_scale() for row in rows]
            for group, odd in itertools.product(range(size // _TOKENS), range(2)):
                sums = [of_pair[group][half + odd] for of_pair in totals for half in (0, 2)]
                sums = [one if scale is None else one * scale for one, scale in zip(sums, scales, strict=True)]
                sums = [gated(thread, sums[at], sums[at + 1], gating) for at in range(0, _ROWS, 2)] if gating else sums
                place = results[tile * TILE + thread.lane % _LANES * 2, first] + (group * _TOKENS + odd) * width
                place.store(sums, output < width)

        fill = thread.least(fills[tile].get(), TILE)
        for size in range(_GRAIN, TILE + 1, _GRAIN):
            thread.when((fill > size - _GRAIN) & (fill < size + 1), functools.partial(multiply, size, fill))

    return kernel.launch(
        quantized_tiles,
        blocks=len(tiling.owners) * blocks,
        warps=_WARPS,
        inputs=(x, *jax.tree.map(jnp.int32, (tiling.tokens, tiling.owners, tiling.fills)), bank),
        outputs=jax.ShapeDtypeStruct((len(tiling.owners) * TILE, width), x.dtype),
        # Two steps' tokens, in the order in which lanes read them. Spare places send a copy to different banks.
        shared=jax.ShapeDtypeStruct((2, eights, TILE * _LANES + _LANES // eights, 8), x.dtype),
    )[0]


def _totals(thread: Thread, matrix: Any, rows: list[Row], token_in: Any, staged: Place, size: int, fill: Any) -> Any:
    """The tensor core's four floats, for each pair of a lane's rows and each group of the first `size` tokens."""
    runs, eights, quarter = matrix.columns // run_columns(matrix), staged.shape[1], thread.lane % _LANES
    steps, together = math.ceil(runs / _LANES), _WARPS * WARP // _LANES
    slots = [thread.index // _LANES + start for start in range(0, size, together)]
    tokens = [token_in(slot) for slot in slots]

    def stage(step: Any) -> None:
        """Neighbouring lanes copy neighbouring bytes. Spare slots, and columns past the last, are zero."""
        for (slot, token), first in itertools.product(
            zip(slots, tokens, strict=True), range(0, _LANES * eights, _LANES)
        ):
            # A run has two or four eights of columns, so four lanes copy whole runs.
            member, eight = quarter // eights + first // eights, quarter % eights
            run = member + step * _LANES
            source = place_in(token, matrix, thread.least(run, runs - 1) if runs % _LANES else run, 0, eight)
            staged[step % 2, eight, slot * _LANES + member].fill_from(source, (slot < fill) & (run < runs))

    def one_step(step: Any, totals: Any) -> Any:
        # No registers are left for fetching a step ahead. Another block works meanwhile.
        fetched = [row.fetch(thread.least(quarter + step * _LANES, runs - 1)) for row in rows]
        thread.wait_for_copies()
        thread.barrier()
        thread.when(step + 1 < steps, lambda: stage(step + 1))
        pairs = [row.widen(*raw) for row, raw in zip(rows, fetched, strict=True)]
        totals = [list(of_pair) for of_pair in totals]
        for eight, group in itertools.product(range(eights), range(size // _TOKENS)):
            right = (staged[step % 2, eight, thread.lane] + group * WARP * 8).words()
            for half, (index, of_pair) in itertools.product((0, 2), enumerate(totals)):
                left = [pairs[2 * index + row][4 * eight + half + at] for at in (0, 1) for row in (0, 1)]
                of_pair[group] = thread.multiply(left, right[half : half + 2], of_pair[group], matrix.dtype)
        return totals

    stage(0)
    zeros = [[[0.0] * 4] * (size // _TOKENS)] * (len(rows) // 2)
    return thread.loop(steps, one_step, zeros)
