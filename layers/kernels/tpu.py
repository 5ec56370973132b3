"""JAX's own TPU kernels, in the shapes of our entry points. Pallas is imported on first use."""

import functools
import math

import jax
import jax.numpy as jnp

from zoo.configs.decoder import SWIGLU, Gating
from zoo.layers.gating import swiglu
from zoo.layers.kernels.dispatch import tpu_kernels
from zoo.layers.quantized import Matrix, dense

# A tile of 16-bit values has 16 rows of 128.
SMALLEST_TILE, LANES = 16, 128
_LARGEST_BLOCK = 512


def supports_experts(x: jax.Array, down: Matrix) -> bool:
    _, width, inner = down.shape
    return tpu_kernels(x.dtype) and down.dtype == x.dtype and width % LANES == 0 and inner % LANES == 0


def run_tiles(
    tiles: jax.Array, owners: jax.Array, used: jax.Array, gate_up: Matrix, down: Matrix, gating: Gating = SWIGLU
) -> jax.Array:
    """As `zoo.layers.experts.run_tiles`, by two grouped matmuls. Unused tiles are neither read nor written."""
    from jax.experimental.pallas.ops.tpu.megablox import gmm

    count, size, width = tiles.shape
    owned = (owners[:, None] == jnp.arange(down.shape[0])) & (jnp.arange(count) < used)[:, None]
    group_sizes = size * jnp.sum(owned, axis=0, dtype=jnp.int32)

    def multiply(rows: jax.Array, bank: Matrix) -> jax.Array:
        blocks = size, *(math.gcd(extent, 2 * _LARGEST_BLOCK) for extent in (bank.shape[2], bank.shape[1]))
        return gmm(rows, dense(bank), group_sizes, rows.dtype, blocks, transpose_rhs=True)

    gate, up = jnp.split(multiply(tiles.reshape(-1, width), gate_up), 2, axis=-1)
    return multiply(swiglu(gate, up, gating), down).reshape(tiles.shape)


def supports_attention(queries: jax.Array, values: jax.Array) -> bool:
    return tpu_kernels(queries.dtype) and queries.shape[1] % LANES == 0 and values.shape[1] % LANES == 0


def attend(queries: jax.Array, keys: jax.Array, values: jax.Array, visible: jax.Array, scale: float) -> jax.Array:
    """As `zoo.layers.attend.attend`, with `visible` [batch, queries, keys]. Blocks that are all hidden are skipped."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    query_block, key_block = (math.gcd(x.shape[1], _LARGEST_BLOCK) for x in (queries, keys))
    sizes = splash.BlockSizes(block_q=query_block, block_kv=key_block)
    make = functools.partial(splash.make_splash_mha_single_device, block_sizes=sizes)

    def attend_row(row: tuple[jax.Array, ...]) -> jax.Array:
        *qkv, mask = row
        # A query that sees no key is padding, but must stay finite.
        mask = mask.at[:, 0].set(mask[:, 0] | ~mask.any(axis=-1))
        kernel = make(mask[None])
        # JAX makes an array of this flag and then branches on it, which fails under a trace.
        kernel.fwd_mask_info = kernel.fwd_mask_info._replace(is_dynamic_mask=True)
        return kernel(*(part.swapaxes(0, 1) for part in qkv)).swapaxes(0, 1)

    scaled = (queries.astype(jnp.float32) * scale).astype(queries.dtype)
    return jax.lax.map(attend_row, (scaled, keys, values, visible))
