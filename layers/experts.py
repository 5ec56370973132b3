"""A bank of gated experts. No token is dropped, and the work follows the experts chosen, not those that exist.

`lax.ragged_dot` is not used: on CPU and GPU it multiplies every row by every expert.
A bank may be a part of a layer's experts: a choice whose id lies past its end adds nothing.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from zoo.configs.decoder import SWIGLU, Gating, MoeConfig
from zoo.layers.adapted import Adapted
from zoo.layers.gating import swiglu
from zoo.layers.kernels import cpu_products, expert_tiles, quantized_tiles, thin_experts, tpu
from zoo.layers.kernels.backward import with_backward
from zoo.layers.kernels.dispatch import cuda_generation, in_place_of, on_cpu, with_gradient_of
from zoo.layers.linear import project, widened_for
from zoo.layers.mesh import ROW_AXES, WEIGHT_AXES, AnyMesh, dividing, mesh_of
from zoo.layers.quantized import Matrix, Quantized, row_products, take_rows
from zoo.layers.router import Routing
from zoo.layers.taps import Tap
from zoo.layers.weights import Layer, weight

NO_EXPERT = 2**30
_LARGEST_TILE, _SPILLED_TILES = 128, 16
# An accelerator runs tiles side by side, on copies of their experts' weights. This bounds the copies.
_GATHERED_BYTES = 2**29
# For each quantised expert, on average.
_TOKENS_WORTH_TILES = 16


class Experts(Layer):
    def __init__(self, config: MoeConfig, width: int) -> None:
        self.gating = config.gating
        self.gate_up = weight(
            (config.experts, 2 * config.width, width),
            ("expert", "mlp", "embed"),
            quantizable=True,
            segments={"gate": config.width, "up": config.width},
        )
        self.down = weight((config.experts, width, config.width), ("expert", "embed", "mlp"), quantizable=True)

    @jax.named_scope("experts")
    def __call__(self, x: jax.Array, routing: Routing) -> jax.Array:
        """[..., width] -> the weighted sum of each token's experts, in float32."""
        banks = self.gate_up[...], self.down[...]
        if (mesh := mesh_of(banks)) is not None:
            return _apply_on_mesh(mesh, x, routing, *banks, self.gating)
        return apply_experts(x, routing, *banks, self.gating, banks[1].shape[0])

    def watched(self, x: jax.Array, routing: Routing, tap: Tap) -> jax.Array:
        """As a call, in two halves, between which the tap sees each choice's neurons [..., k, expert width]."""
        ids, each = routing.ids, jnp.broadcast_to(x[..., None, :], (*routing.ids.shape, x.shape[-1]))
        gate, up = jnp.split(_project_by_expert(each, ids, self.gate_up[...]), 2, axis=-1)
        outputs = _project_by_expert(tap("expert_neurons", swiglu(gate, up, self.gating)), ids, self.down[...])
        return weighted_sum(outputs, routing.weights, ids < self.down.shape[0])


def _project_by_expert(x: jax.Array, ids: jax.Array, bank: Matrix) -> jax.Array:
    """[..., in], each row by the matrix of its id [...] -> [..., out]"""
    tiling = plan_tiles(ids.reshape(-1, 1), bank.shape[0], _tile_size(ids.size, bank.shape[0]))
    tiles = x.reshape(ids.size, -1)[tiling.tokens]
    outputs = lax.map(lambda pair: project(pair[0], bank[pair[1]]), (tiles, tiling.owners))
    return outputs.reshape(-1, outputs.shape[-1]).at[tiling.slots.reshape(ids.shape)].get(mode="clip")


def _apply_on_mesh(
    mesh: AnyMesh, x: jax.Array, routing: Routing, gate_up: Matrix, down: Matrix, gating: Gating
) -> jax.Array:
    """Every token goes to each device along the experts' axes, which runs the choices that are its own.

    So no buffer depends on the skew, and no token can be dropped.
    """
    axes, rows = dividing(mesh, down.shape[0], WEIGHT_AXES), P(dividing(mesh, len(x), ROW_AXES))
    among = down.shape[0]

    def apply_own(x: jax.Array, routing: Routing, gate_up: Matrix, down: Matrix) -> jax.Array:
        ids = routing.ids - (lax.axis_index(axes) * down.shape[0] if axes else 0)
        own = routing._replace(ids=jnp.where(ids < 0, NO_EXPERT, ids))
        return lax.psum(apply_experts(x, own, gate_up, down, gating, among), axes)

    specs: Any = {"in_specs": (rows, rows, P(axes), P(axes)), "out_specs": rows}
    return jax.shard_map(apply_own, mesh=mesh, check_vma=False, **specs)(x, routing, gate_up, down)


def apply_experts(
    x: jax.Array, routing: Routing, gate_up: Matrix, down: Matrix, gating: Gating = SWIGLU, among: int | None = None
) -> jax.Array:
    """As `Experts`, in whichever way reads the fewest bytes.

    Only given the number of experts that the choices are `among` may a backward pass widen the whole banks.
    """
    ids, weights = (part.reshape(-1, part.shape[-1]) for part in routing)
    # Tiles widen quantised weights first, so they pay off later.
    has_kernel = expert_tiles.supports(x, gate_up, down)
    most_choices = down.shape[0] * (2 if isinstance(down, Quantized) else 0.5 if has_kernel else 1)
    # A TPU would copy the weights that it gathers, and its kernel reads only the experts that are chosen.
    few = ids.size <= max(most_choices, ids.shape[1]) and not on_cpu() and not tpu.supports_experts(x, down)
    apply = apply_per_token if few and not _adapted(gate_up, down) else apply_by_tiles
    run = functools.partial(apply, gating=gating)
    if apply is apply_by_tiles and not has_kernel and _suits_in_place(ids.size, gate_up, down):
        run = with_gradient_of(run, functools.partial(apply_in_place, gating=gating))  # type: ignore[assignment]
    has_quantized_kernel = quantized_tiles.supports(x, gate_up, down)
    if has_quantized_kernel and ids.size >= _TOKENS_WORTH_TILES * (among or down.shape[0]):
        run = in_place_of(run, functools.partial(_apply_quantized, gating=gating))  # type: ignore[assignment]
    elif thin_experts.supports(x, ids.size, gate_up, down):
        run = in_place_of(run, functools.partial(_apply_thinly, gating=gating))  # type: ignore[assignment]
    widens_backwards = among and has_quantized_kernel and expert_tiles.fits(down)
    if not few and (has_kernel or widens_backwards):
        # The forward pass stays as it has been chosen, and gives all other derivatives.
        run = with_backward(run, run, functools.partial(_gradients, gating=gating), (0, 2))  # type: ignore[assignment]
    return run(x.reshape(-1, x.shape[-1]), ids, weights, gate_up, down).reshape(x.shape)


def _gradients(
    d_sum: jax.Array, x: jax.Array, ids: jax.Array, weights: jax.Array, gate_up: Matrix, down: Matrix, gating: Gating
) -> tuple[jax.Array, jax.Array]:
    """Of x and the weights, on Hopper, where the banks are frozen."""
    experts, banks = down.shape[0], (widened_for(x, gate_up), widened_for(x, down))
    size = max(_tile_size(ids.size, experts), expert_tiles.SMALLEST_TILE)
    tiling = lax.optimization_barrier(plan_tiles(ids, experts, size))
    by_slot = jnp.zeros(tiling.tokens.size, weights.dtype).at[tiling.slots].set(weights, mode="drop")
    d_tiles, d_weights = expert_tiles.gradients(d_sum, x, by_slot.reshape(-1, size, 1), tiling, *banks, gating)
    d_x = _chosen_sum(d_tiles, tiling.slots, jnp.ones_like(weights), ids < experts)
    return d_x, jnp.where(ids < experts, d_weights.ravel().at[tiling.slots].get(mode="clip"), 0)


def _apply_quantized(
    x: jax.Array, ids: jax.Array, weights: jax.Array, gate_up: Matrix, down: Matrix, gating: Gating
) -> jax.Array:
    tiling = lax.optimization_barrier(plan_tiles(ids, down.shape[0], quantized_tiles.TILE))
    outputs = quantized_tiles.run(x, tiling, gate_up, down, gating)
    return _chosen_sum(outputs, tiling.slots, weights, ids < down.shape[0])


def _apply_thinly(
    x: jax.Array, ids: jax.Array, weights: jax.Array, gate_up: Matrix, down: Matrix, gating: Gating
) -> jax.Array:
    (outputs,) = thin_experts.run(x, ids, thin_experts.Swiglu(gate_up, down, gating))
    return weighted_sum(outputs, weights, ids < down.shape[0])


def _adapted(*banks: object) -> bool:
    """Only plain tiles apply low-rank updates."""
    return any(isinstance(bank, Adapted) for bank in banks)


def apply_per_token(
    x: jax.Array, ids: jax.Array, weights: jax.Array, gate_up: Matrix, down: Matrix, gating: Gating = SWIGLU
) -> jax.Array:
    """x [tokens, width], ids and weights [tokens, k] -> [tokens, width].

    Written as multiply and sum, because XLA then reads the chosen weights in place, where a matmul would copy them.
    """

    def through(x: jax.Array, ids: jax.Array) -> jax.Array:
        gate, up = jnp.split(row_products(take_rows(gate_up, ids, mode="clip"), x[..., None, :]), 2, axis=-1)
        return row_products(take_rows(down, ids, mode="clip"), swiglu(gate, up, gating)[..., None, :])

    if 2 * ids.size <= down.shape[0] or len(ids) == 1:
        return weighted_sum(through(x[:, None], ids), weights, ids < down.shape[0])
    # Sorted by expert, so that an expert's later choices find its weights in the GPU's cache.
    order, places = _sorted_order(ids.ravel())
    in_order = lax.optimization_barrier((jnp.take(x, order // ids.shape[1], axis=0), jnp.take(ids, order)))
    outputs = lax.optimization_barrier(through(*in_order))
    return _chosen_sum(outputs, places.reshape(ids.shape), weights, ids < down.shape[0])


def _sorted_order(ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    """As a stable argsort and its inverse, by counting, which is quicker for a few hundred."""
    index = jnp.arange(len(ids))
    places = jnp.sum((ids < ids[:, None]) | ((ids == ids[:, None]) & (index < index[:, None])), axis=1)
    return jnp.argmax(places == index[:, None], axis=1), places


def weighted_sum(outputs: jax.Array, weights: jax.Array, in_bank: jax.Array) -> jax.Array:
    """[tokens, k, width] -> [tokens, width]. Not a weight of 0, which would let a stray NaN through."""
    return jnp.sum(jnp.where(in_bank[..., None], outputs, 0) * weights[..., None], axis=-2)


class Tiling(NamedTuple):
    """Choices grouped by expert, each expert's run padded to whole tiles."""

    tokens: jax.Array  # [tiles, tile size]: the token in each slot
    owners: jax.Array  # [tiles]: each tile's expert
    used: jax.Array  # the number of leading tiles that hold anything
    slots: jax.Array  # [tokens, k]: where each choice went
    fills: jax.Array  # [tiles]: its owner's choices in this tile and later ones; at most 0 if the tile is unused


def _tile_size(choices: int, experts: int) -> int:
    fair_share = -(-choices // experts)
    return min(1 << (fair_share - 1).bit_length(), _LARGEST_TILE)


def _most_tiles(choices: int, experts: int, size: int) -> int:
    return (choices + min(experts, choices) * (size - 1)) // size


def work_bytes(config: MoeConfig, width: int, tokens: int, dtype: jnp.dtype) -> int:
    """An estimate of the memory that `apply_by_tiles` works in."""
    choices = tokens * config.top_k
    size = _tile_size(choices, config.experts)
    tiles = _most_tiles(choices, config.experts, size)
    expert = 3 * config.width * width
    copies = 8 * expert if on_cpu() else min(tiles * expert * dtype.itemsize, _GATHERED_BYTES)
    return tiles * size * (2 * width + config.width) * (4 if on_cpu() else dtype.itemsize) + copies


def plan_tiles(ids: jax.Array, experts: int, size: int) -> Tiling:
    """From ids [tokens, k]. There are enough tiles for any skew."""
    most_tiles = _most_tiles(ids.size, experts, size)
    so_far = _running_counts(ids, experts)
    tile_counts = -(-so_far[-1] // size)
    tile_ends = jnp.cumsum(tile_counts)
    run_starts = (tile_ends - tile_counts) * size
    slots = jnp.take_along_axis(run_starts + so_far - 1, ids, axis=1, mode="clip")
    slots = jnp.where(ids < experts, slots, most_tiles * size)
    owners = jnp.sum(tile_ends[:-1] <= jnp.arange(most_tiles)[:, None], axis=1, dtype=jnp.int32)
    fills = (run_starts + so_far[-1])[owners] - jnp.arange(most_tiles, dtype=jnp.int32) * size
    return Tiling(_tokens_in(slots, most_tiles, size), owners, tile_ends[-1], slots, fills)


def _running_counts(ids: jax.Array, experts: int) -> jax.Array:
    """[tokens, k] -> [tokens, experts]: how many tokens up to this one chose each expert."""
    return jnp.cumsum(jnp.any(ids[..., None] == jnp.arange(experts), axis=1), axis=0, dtype=jnp.int32)


def _tokens_in(slots: jax.Array, tiles: int, size: int) -> jax.Array:
    """The token in each slot [tiles, size]. A spare slot keeps token 0; nothing reads its result."""
    tokens = jnp.arange(len(slots), dtype=jnp.int32)[:, None]
    return jnp.zeros(tiles * size, jnp.int32).at[slots].set(tokens, mode="drop").reshape(tiles, size)


def _suits_in_place(choices: int, gate_up: Matrix, down: Matrix) -> bool:
    plain = isinstance(gate_up, jax.Array) and isinstance(down, jax.Array)
    return plain and bool(cuda_generation()) and choices <= down.shape[0] * _LARGEST_TILE


def apply_in_place(
    x: jax.Array, ids: jax.Array, weights: jax.Array, gate_up: Matrix, down: Matrix, gating: Gating = SWIGLU
) -> jax.Array:
    """As `apply_by_tiles`, whose copies of weights cost a GPU more than its products do.

    Every expert gets one tile of twice its fair share, so the banks are multiplied where they lie. Only the choices
    that overflow go by tiles, in a loop that ends with them and so has no gradient of its own.
    """
    experts = down.shape[0]
    size = 2 * _tile_size(ids.size, experts)
    places = jnp.take_along_axis(_running_counts(ids, experts) - 1, ids, axis=1, mode="clip")
    fits, spills = (ids < experts) & (places < size), (ids < experts) & (places >= size)
    slots = jnp.where(fits, ids * size + places, experts * size)
    tokens, slots = lax.optimization_barrier((_tokens_in(slots, experts, size), slots))
    through = functools.partial(_through_expert, gating=gating)
    outputs = jax.vmap(through)(_rows_at(x, tokens), gate_up, down)
    rest = lax.optimization_barrier(plan_tiles(jnp.where(spills, ids, NO_EXPERT), experts, size // 2))
    count = min(_SPILLED_TILES, len(rest.owners))

    def run_group(group: jax.Array, done: jax.Array) -> jax.Array:
        tokens, owners = (lax.dynamic_slice_in_dim(part, group * count, count) for part in rest[:2])
        fresh = jax.vmap(through)(x.at[tokens].get(mode="promise_in_bounds"), gate_up[owners], down[owners])
        return lax.dynamic_update_slice_in_dim(done, fresh, group * count, 0)

    spilled = lax.fori_loop(0, -(-rest.used // count), run_group, lax.empty((*rest.tokens.shape, x.shape[-1]), x.dtype))
    return _chosen_sum(outputs, slots, weights, fits) + _chosen_sum(spilled, rest.slots, weights, spills)


def _rows_at(x: jax.Array, tokens: jax.Array) -> jax.Array:
    """`x[tokens]`, without a gradient. A GPU gathers 16-bit numbers in two thirds of the time as pairs."""
    if x.dtype.itemsize != 2 or x.shape[1] % 2:
        return x.at[tokens].get(mode="promise_in_bounds")
    pairs = lax.optimization_barrier(lax.bitcast_convert_type(x.reshape(len(x), -1, 2), jnp.uint32))
    rows = lax.optimization_barrier(pairs.at[tokens].get(mode="promise_in_bounds"))
    return lax.bitcast_convert_type(rows, x.dtype).reshape(*tokens.shape, -1)


def _chosen_sum(outputs: jax.Array, slots: jax.Array, weights: jax.Array, counted: jax.Array) -> jax.Array:
    """From the outputs of tiles [tiles, tile size, width] -> [tokens, width]."""
    return weighted_sum(outputs.reshape(-1, outputs.shape[-1]).at[slots].get(mode="clip"), weights, counted)


def _through_expert(tile: jax.Array, gate_up: Matrix, down: Matrix, gating: Gating) -> jax.Array:
    gate, up = jnp.split(project(tile, gate_up), 2, axis=-1)
    return project(swiglu(gate, up, gating), down)


def apply_by_tiles(
    x: jax.Array, ids: jax.Array, weights: jax.Array, gate_up: Matrix, down: Matrix, gating: Gating = SWIGLU
) -> jax.Array:
    """As `apply_per_token`, reading an expert's weights once for each tile of its tokens."""
    experts = down.shape[0]
    size = _tile_size(ids.size, experts)
    run: Any = functools.partial(_through, run_tiles, gating=gating)
    if expert_tiles.supports(x, gate_up, down):
        size = max(size, expert_tiles.SMALLEST_TILE)
        run = with_gradient_of(run, functools.partial(expert_tiles.run, gating=gating))
    elif tpu.supports_experts(x, down) and not _adapted(gate_up, down):
        size = max(size, tpu.SMALLEST_TILE)
        run = with_gradient_of(run, functools.partial(_through, tpu.run_tiles, gating=gating))
    # Without the barrier, XLA works each row's index out again for every element that it gathers.
    tiling = lax.optimization_barrier(plan_tiles(ids, experts, size))
    return _chosen_sum(run(x, tiling, gate_up, down), tiling.slots, weights, ids < experts)


def _through(run: Callable[..., jax.Array], x: jax.Array, tiling: Tiling, *banks: Matrix, gating: Gating) -> Any:
    return run(x.at[tiling.tokens].get(mode="promise_in_bounds"), tiling.owners, tiling.used, *banks, gating=gating)


def run_tiles(
    tiles: jax.Array,
    owners: jax.Array,
    used: jax.Array,
    gate_up: Matrix,
    down: Matrix,
    gating: Gating = SWIGLU,
) -> jax.Array:
    """[tiles, tile size, width] -> the same, each tile through its owner. Tiles past `used` hold anything."""

    def run_tile(tile: jax.Array, owner: jax.Array) -> jax.Array:
        return _through_expert(tile, cpu_products.copy_of(gate_up, owner), cpu_products.copy_of(down, owner), gating)

    def run_if_used(run: Callable[..., jax.Array], item: tuple[jax.Array, jax.Array, jax.Array]) -> jax.Array:
        index, tile, owner = item
        return lax.cond(index < used, run, lambda tile, _: tile, tile, owner)

    count = len(tiles)
    if on_cpu():
        return lax.map(jax.checkpoint(functools.partial(run_if_used, run_tile)), (jnp.arange(count), tiles, owners))
    groups = -(-count // max(1, _GATHERED_BYTES // (3 * math.prod(down.shape[1:]) * down.dtype.itemsize)))
    if groups == 1:
        return jax.checkpoint(jax.vmap(run_tile))(tiles, owners)
    together = -(-count // groups)
    grouped = (jnp.resize(part, (groups, together, *part.shape[1:])) for part in (tiles, owners))
    run_group = jax.checkpoint(functools.partial(run_if_used, jax.vmap(run_tile)))
    return lax.map(run_group, (together * jnp.arange(groups), *grouped)).reshape(-1, *tiles.shape[1:])[:count]
