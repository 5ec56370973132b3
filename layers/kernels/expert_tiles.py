"""Tiles of tokens through their experts on Hopper: two grouped matmuls, with SwiGLU fused into the first."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from zoo.configs.decoder import SWIGLU, Gating
from zoo.layers.gating import swiglu
from zoo.layers.kernels import mosaic
from zoo.layers.kernels.threads import kernel
from zoo.layers.quantized import Matrix

SMALLEST_TILE = 64
_DEPTH, _WARPS = 64, 8
# Rows of an expert's matrix in one block, over all segments, and loads in flight: the best of six pairs on an H200.
_BLOCK_ROWS, _STAGES = 128, 3


def supports(x: jax.Array, gate_up: Matrix, down: Matrix) -> bool:
    plain = all(isinstance(bank, jax.Array) and bank.dtype == x.dtype for bank in (gate_up, down))
    return mosaic.available(x.dtype) and plain and fits(down)


def fits(down: Matrix) -> bool:
    _, width, inner = down.shape
    return width % _BLOCK_ROWS == 0 and inner % _DEPTH == 0


def run(x: jax.Array, tiling: Any, gate_up: jax.Array, down: jax.Array, gating: Gating = SWIGLU) -> jax.Array:
    """x [tokens, width] -> each slot's output [tiles, tile size, width]. Spare slots hold anything."""
    hidden = _grouped_matmul(_in_tiles(x, tiling), tiling, gate_up, 2, functools.partial(swiglu, gating=gating))
    return _grouped_matmul(hidden, tiling, down)


def gradients(
    d_sum: jax.Array, x: jax.Array, weights: jax.Array, tiling: Any, gate_up: jax.Array, down: jax.Array, gating: Gating
) -> tuple[jax.Array, jax.Array]:
    """From the gradient [tokens, width] of the weighted sum, those of each slot's input and of its weight.

    `weights` [tiles, tile size, 1] and both results are by slot, and spare slots hold anything.
    """
    gate, up = jnp.split(_grouped_matmul(_in_tiles(x, tiling), tiling, gate_up).astype(jnp.float32), 2, axis=-1)
    unweighted = _grouped_matmul(_in_tiles(d_sum.astype(x.dtype), tiling), tiling, down, backwards=True)
    hidden, pull = jax.vjp(functools.partial(swiglu, gating=gating), gate, up)
    d_gate_up = jnp.concatenate(pull(unweighted.astype(jnp.float32) * weights), axis=-1).astype(x.dtype)
    return _grouped_matmul(d_gate_up, tiling, gate_up, backwards=True), jnp.sum(hidden * unweighted, axis=-1)


def _in_tiles(x: jax.Array, tiling: Any) -> jax.Array:
    return jax.custom_batching.sequential_vmap(functools.partial(_fill_tiles, tiling.tokens.shape))(x, tiling.slots)


@functools.partial(jax.jit, static_argnums=0)
def _fill_tiles(shape: tuple[int, int], x: jax.Array, slots: jax.Array) -> jax.Array:
    """Each token is read once and copied to its slots [tokens, k]. A slot past the end is none."""
    count, width = shape[0] * shape[1], x.shape[1]

    def fill_tiles(thread: kernel.Thread, inputs: Any, _: Any, tiles: Any, __: Any) -> None:
        own = [inputs[1][thread.block, choice].get() for choice in range(slots.shape[1])]
        for start in range(0, width, 8 * _WARPS * kernel.WARP):
            column = start + thread.index * 8
            words = inputs[0][thread.block, thread.least(column, width - 8)].words(once=True)
            for slot in own:
                tiles[slot, column].store_words(words, (slot >= 0) & (slot < count) & (column < width))

    outputs = jax.ShapeDtypeStruct((count, width), x.dtype)
    tiles, _ = kernel.launch(
        fill_tiles, blocks=len(x), warps=_WARPS, inputs=(x, slots.astype("int32")), outputs=outputs
    )
    return tiles.reshape(*shape, width)


def _grouped_matmul(
    tiles: jax.Array,
    tiling: Any,
    bank: jax.Array,
    segments: int = 1,
    combine: Callable[..., jax.Array] = lambda product: product,
    *,
    backwards: bool = False,
) -> jax.Array:
    """`combine` of each tile's products with the segments of its owner's matrix.

    tiles [tiles, size, in], bank [experts, segments * out, in] -> [tiles, size, out].
    Going `backwards`, the bank is read as [experts, in, out].
    """
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    count, size, inputs = tiles.shape
    outputs = bank.shape[2] if backwards else bank.shape[1] // segments
    columns = math.gcd(outputs, _BLOCK_ROWS // segments)
    blocks = outputs // columns

    def body(tiles: Any, owners: Any, fills: Any, bank: Any, results: Any) -> None:
        # Neighbouring blocks share a tile or an expert, so most of their reads hit the L2 cache.
        tile, block = lax.div(lax.axis_index("work"), blocks), lax.rem(lax.axis_index("work"), blocks)

        matrix, steps = bank.at[owners[tile]], inputs // _DEPTH

        def multiply(total: Any, left: Any, right: Any, arrived: Any) -> jax.Array:
            """The segments lie side by side in `right`, since narrow products are bound by reading shared memory."""

            def fetch(step: Any) -> None:
                stage, depth = step % _STAGES, pl.ds(step * _DEPTH, _DEPTH)
                plgpu.copy_gmem_to_smem(tiles.at[tile, : total.shape[0], depth], left.at[stage], arrived.at[stage])
                for segment in range(segments):
                    part = pl.ds(segment * outputs + block * columns, columns)
                    source = matrix.at[depth, part] if backwards else matrix.at[part, depth]
                    target = right.at[stage] if segments == 1 else right.at[stage, pl.ds(segment * columns, columns)]
                    plgpu.copy_gmem_to_smem(source, target, arrived.at[stage])

            for step in range(min(_STAGES, steps)):
                fetch(step)

            @pl.loop(0, steps)
            def _(step: jax.Array) -> None:
                stage = lax.rem(step, _STAGES)
                plgpu.barrier_wait(arrived.at[stage])
                plgpu.wgmma(total, left.at[stage], right.at[stage] if backwards else right.at[stage].transpose((1, 0)))
                # The step before this one has then let go of its stage.
                plgpu.wgmma_wait(1)
                pl.when((step > 0) & (step - 1 + _STAGES < steps))(lambda: fetch(step - 1 + _STAGES))

            products = total[...]
            return combine(*(products[:, at * columns : (at + 1) * columns] for at in range(segments)))

        def run_rows(rows: int) -> None:
            result = pl.run_scoped(
                multiply,
                plgpu.ACC((rows, segments * columns)),
                plgpu.SMEM((_STAGES, rows, _DEPTH), tiles.dtype),
                plgpu.SMEM((_STAGES, *((_DEPTH, columns) if backwards else (segments * columns, _DEPTH))), tiles.dtype),
                plgpu.Barrier(num_arrivals=1 + segments, num_barriers=_STAGES),
            )

            def store(buffer: Any) -> None:
                buffer[...] = result.astype(buffer.dtype)
                plgpu.commit_smem()
                plgpu.copy_smem_to_gmem(buffer, results.at[tile, :rows, pl.ds(block * columns, columns)])
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)

            pl.run_scoped(store, plgpu.SMEM((rows, columns), results.dtype))

        # An expert's last tile is often less than half full.
        fill = lax.min(fills[tile], size)
        for rows in range(SMALLEST_TILE, size + 1, SMALLEST_TILE):
            pl.when((fill > rows - SMALLEST_TILE) & (fill <= rows))(functools.partial(run_rows, rows))

    out_type = jax.ShapeDtypeStruct((count, size, outputs), tiles.dtype)
    return mosaic.launch(body, out_type, {"work": count * blocks})(tiles, tiling.owners, tiling.fills, bank)
