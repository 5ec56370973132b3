"""A bank of SwiGLU experts. No token is dropped, and the work follows the experts chosen, not those that exist.

`lax.ragged_dot` is not used: on CPU and GPU it multiplies every row by every expert.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from zoo.configs.decoder import MoeConfig
from zoo.layers.kernels import expert_tiles
from zoo.layers.kernels.dispatch import on_cpu, with_gradient_of
from zoo.layers.linear import project
from zoo.layers.mlp import swiglu
from zoo.layers.router import Routing
from zoo.layers.weights import weight

_LARGEST_TILE = 128
# An accelerator runs tiles side by side, on copies of their experts' weights. This bounds the copies.
_GATHERED_BYTES = 2**29


class Experts(nnx.Module):
    def __init__(self, config: MoeConfig, width: int) -> None:
        self.limit = config.limit
        self.gate_up = weight(
            (config.experts, 2 * config.width, width),
            ("expert", "mlp", "embed"),
            segments={"gate": config.width, "up": config.width},
        )
        self.down = weight((config.experts, width, config.width), ("expert", "embed", "mlp"))

    def __call__(self, x: jax.Array, routing: Routing) -> jax.Array:
        """[..., width] -> the weighted sum of each token's experts, in float32."""
        ids, weights = (part.reshape(-1, part.shape[-1]) for part in routing)
        gate_up, down = self.gate_up[...], self.down[...]
        rarely_shared = 2 * ids.size <= len(down) and not on_cpu()
        apply = apply_per_token if rarely_shared else apply_by_tiles
        return apply(x.reshape(-1, x.shape[-1]), ids, weights, gate_up, down, self.limit).reshape(x.shape)


def apply_per_token(
    x: jax.Array, ids: jax.Array, weights: jax.Array, gate_up: jax.Array, down: jax.Array, limit: float | None = None
) -> jax.Array:
    """x [tokens, width], ids and weights [tokens, k] -> [tokens, width].

    Written as multiply and sum, because XLA then reads the chosen weights in place, where a matmul would copy them.
    """

    def chosen(bank: jax.Array) -> jax.Array:
        return bank.at[ids].get(mode="promise_in_bounds").astype(jnp.float32)

    gate, up = jnp.split(jnp.sum(chosen(gate_up) * x[:, None, None], axis=-1), 2, axis=-1)
    hidden = swiglu(gate, up, limit)
    return jnp.sum(jnp.sum(chosen(down) * hidden[:, :, None], axis=-1) * weights[..., None], axis=1)


class Tiling(NamedTuple):
    """Choices grouped by expert, each expert's run padded to whole tiles."""

    tokens: jax.Array  # [tiles, tile size]: the token in each slot
    owners: jax.Array  # [tiles]: each tile's expert
    used: jax.Array  # the number of leading tiles that hold anything
    slots: jax.Array  # [tokens, k]: where each choice went


def plan_tiles(ids: jax.Array, experts: int, size: int) -> Tiling:
    """From ids [tokens, k]. There are enough tiles for any skew."""
    most_tiles = (ids.size + min(experts, ids.size) * (size - 1)) // size
    so_far = jnp.cumsum(jnp.any(ids[..., None] == jnp.arange(experts), axis=1), axis=0, dtype=jnp.int32)
    tile_counts = -(-so_far[-1] // size)
    tile_ends = jnp.cumsum(tile_counts)
    slots = jnp.take_along_axis((tile_ends - tile_counts) * size + so_far - 1, ids, axis=1, mode="promise_in_bounds")
    # A spare slot keeps token 0; nothing reads its result.
    tokens = jnp.zeros(most_tiles * size, jnp.int32).at[slots].set(jnp.arange(len(ids), dtype=jnp.int32)[:, None])
    owners = jnp.sum(tile_ends[:-1] <= jnp.arange(most_tiles)[:, None], axis=1, dtype=jnp.int32)
    return Tiling(tokens.reshape(most_tiles, size), owners, tile_ends[-1], slots)


def apply_by_tiles(
    x: jax.Array, ids: jax.Array, weights: jax.Array, gate_up: jax.Array, down: jax.Array, limit: float | None = None
) -> jax.Array:
    """As `apply_per_token`, reading an expert's weights once for each tile of its tokens."""
    experts = len(down)
    fair_share = -(-ids.size // experts)
    size = min(1 << (fair_share - 1).bit_length(), _LARGEST_TILE)
    run = functools.partial(run_tiles, limit=limit)
    if expert_tiles.supports(x, down):
        fast = functools.partial(expert_tiles.run_tiles, limit=limit)
        size, run = max(size, expert_tiles.SMALLEST_TILE), with_gradient_of(run, fast)  # type: ignore[assignment]
    # Without the barrier, XLA works each row's index out again for every element that it gathers.
    tiling = lax.optimization_barrier(plan_tiles(ids, experts, size))
    outputs = run(x.at[tiling.tokens].get(mode="promise_in_bounds"), tiling.owners, tiling.used, gate_up, down)
    chosen = outputs.reshape(-1, x.shape[-1]).at[tiling.slots].get(mode="promise_in_bounds")
    return jnp.sum(chosen * weights[..., None], axis=1)


def run_tiles(
    tiles: jax.Array,
    owners: jax.Array,
    used: jax.Array,
    gate_up: jax.Array,
    down: jax.Array,
    limit: float | None = None,
) -> jax.Array:
    """[tiles, tile size, width] -> the same, each tile through its owner. Tiles past `used` hold anything."""

    def run_tile(tile: jax.Array, owner: jax.Array) -> jax.Array:
        gate, up = jnp.split(project(tile, gate_up[owner]), 2, axis=-1)
        return project(swiglu(gate, up, limit), down[owner])

    def run_if_used(item: tuple[jax.Array, jax.Array, jax.Array]) -> jax.Array:
        index, tile, owner = item
        return lax.cond(index < used, run_tile, lambda tile, _: tile, tile, owner)

    if on_cpu():
        return lax.map(jax.checkpoint(run_if_used), (jnp.arange(len(tiles)), tiles, owners))
    together = max(1, _GATHERED_BYTES // (3 * down[0].size * down.dtype.itemsize))
    return lax.map(jax.checkpoint(lambda item: run_tile(*item)), (tiles, owners), batch_size=together)
