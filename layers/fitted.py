"""The packed formats that `quantize="mixed4"` rounds to: each run of values gets the grid that fits it best."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from zoo.configs.quantization import INT8, MIXED4, Format
from zoo.layers.packed import Packed, Terms
from zoo.layers.quantized import WEIGHT_FORMATS, in_groups

# A run's range is divided into this many more steps than there are, which clips its ends, before a grid is fitted.
_EXTRA_STEPS = tuple(step / 5 for step in range(-4, 8))

_FIVE_BITS = dataclasses.replace(MIXED4, kind="fit5")

Grid = tuple[jax.Array, jax.Array]


def mixed_format(path: tuple[str | int, ...], routed: bool) -> Format:
    """Four bits cost least in the gate and up projections. Beside experts, the other matrices are a small share."""
    if routed and "experts" not in path:
        return INT8
    return MIXED4 if "gate_up" in path else _FIVE_BITS


@dataclasses.dataclass(frozen=True)
class Fitted(Packed):
    run: int = 32
    has_minimums: bool = True
    scale_type: type = jnp.bfloat16

    def quantize(self, rows: jax.Array, group: int | None) -> tuple[jax.Array, jax.Array]:
        runs, top = in_groups(rows, self.run), 2**self.bits - 1
        steps, starts = _best_grid(runs, top)
        (scales, factors, steps), (minimums, minimum_factors, starts) = (
            _in_bytes(term[..., 0], (group or 0) // self.run) for term in (steps, starts)
        )
        codes = _codes(runs, (steps[..., None], starts[..., None]), top).reshape(*rows.shape[:-1], -1)
        return self.pack(Terms(codes, scales, minimums, factors, minimum_factors), group)


def _best_grid(runs: jax.Array, top: int) -> Grid:
    """The step and the start [..., 1] with the least squared error, in which large values count for more."""
    least, most = runs.min(axis=-1, keepdims=True), runs.max(axis=-1, keepdims=True)
    weights = jnp.abs(runs) + jnp.sqrt(jnp.mean(runs**2, axis=-1, keepdims=True))
    weights = _over(weights, weights.sum(axis=-1, keepdims=True))

    def mean(x: jax.Array) -> jax.Array:
        return jnp.sum(weights * x, axis=-1, keepdims=True)

    def error(grid: Grid) -> jax.Array:
        return mean((_codes(runs, grid, top) * grid[0] + grid[1] - runs) ** 2)

    def improved(best: tuple[jax.Array, Grid], extra: jax.Array) -> tuple[tuple[jax.Array, Grid], None]:
        step = (most - least) / (top + extra)
        codes = _codes(runs, (step, least + step * extra / 2), top)
        centered = codes - mean(codes)
        step = _over(mean(centered * runs), mean(centered**2))
        found = error(grid := (step, mean(runs) - step * mean(codes))), grid
        return jax.tree.map(lambda new, old: jnp.where(found[0] < best[0], new, old), found, best), None

    plain = (most - least) / top, least
    return lax.scan(improved, (error(plain), plain), jnp.array(_EXTRA_STEPS))[0][1]


def _codes(runs: jax.Array, grid: Grid, top: int) -> jax.Array:
    return jnp.clip(jnp.round(_over(runs - grid[1], grid[0])), 0, top)


def _in_bytes(terms: jax.Array, together: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """[..., runs] -> a bfloat16 for each group, a whole number for each run, and their products."""
    groups = in_groups(terms, together)
    units = lax.reduce_precision(jnp.abs(groups).max(axis=-1, keepdims=True) / 126, exponent_bits=8, mantissa_bits=7)
    factors = jnp.round(_over(groups, units))
    kept = (part.reshape(*terms.shape[:-1], -1)[..., : terms.shape[-1]] for part in (factors, factors * units))
    return units[..., 0], next(kept), next(kept)


def _over(x: jax.Array, y: jax.Array) -> jax.Array:
    return x / jnp.where(y == 0, 1, y)


WEIGHT_FORMATS.update({f"fit{bits}": Fitted(bits) for bits in (4, 5)})
