"""Each weight is described once: shape, logical axes and initialiser.

A freshly built module holds descriptions only, so building one is free at any size. `initialize` or a checkpoint
supplies `params`, a nested dict of arrays, and `bind` puts them into the module.
"""

import functools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

Params = dict[Any, Any]
Path = tuple[str | int, ...]
Initializer = Callable[[jax.Array, tuple[int, ...]], jax.Array]
ModuleT = TypeVar("ModuleT", bound=nnx.Module)


def zeros(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jnp.zeros(shape)


def ones(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jnp.ones(shape)


def fan_in_uniform(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Keeps the variance of an input that is contracted with the last axis."""
    bound = math.sqrt(3 / shape[-1])
    return jax.random.uniform(key, shape, minval=-bound, maxval=bound)


class Weight(nnx.Param):
    """A parameter with `axes` (logical names), `init`, `precise` (always float32), `quantizable` and `segments`."""


def weight(
    shape: tuple[int, ...],
    axes: tuple[str | None, ...],
    init: Initializer = fan_in_uniform,
    *,
    precise: bool = False,
    quantizable: bool = False,
    segments: Mapping[str, int] | None = None,
) -> Weight:
    """Describe a weight. `segments` names the runs of output rows in one that fuses several projections."""
    return Weight(
        jax.ShapeDtypeStruct(shape, jnp.float32),
        axes=axes,
        init=init,
        precise=precise,
        quantizable=quantizable,
        segments=tuple((segments or {}).items()),
    )


def weights_of(module: nnx.Module) -> dict[Path, Weight]:
    return {cast(Path, path): found for path, found in nnx.to_flat_state(nnx.state(module, Weight))}


def shape_of(described: Weight) -> tuple[int, ...]:
    return tuple(described.get_value().shape)


def dtype_of(described: Weight, dtype: DTypeLike) -> jnp.dtype:
    """The type in which this weight is held by a model of type `dtype`."""
    return jnp.dtype(jnp.float32 if described.precise else dtype)


def nest(flat: Mapping[Path, Any]) -> Params:
    params: Params = {}
    for path, leaf in flat.items():
        branch = params
        for step in path[:-1]:
            branch = branch.setdefault(step, {})
        branch[path[-1]] = leaf
    return params


def leaves_of(params: Params, prefix: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The inverse of `nest`."""
    for step, child in params.items():
        if isinstance(child, dict):
            yield from leaves_of(child, (*prefix, step))
        else:
            yield (*prefix, step), child


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _draw(key: jax.Array, index: int, init: Initializer, shape: tuple[int, ...], dtype: jnp.dtype) -> jax.Array:
    return init(jax.random.fold_in(key, index), shape).astype(dtype)


def draw_weights(module: nnx.Module, key: jax.Array, dtype: DTypeLike) -> Iterator[tuple[Path, jax.Array]]:
    """Random weights, made on the device one at a time."""
    for index, (path, described) in enumerate(weights_of(module).items()):
        yield path, _draw(key, index, described.init, shape_of(described), dtype_of(described, dtype))


def initialize(module: nnx.Module, *, key: jax.Array, dtype: DTypeLike = jnp.float32) -> Params:
    """Random `params` for a module."""
    return nest(dict(draw_weights(module, key, dtype)))


@functools.lru_cache(maxsize=256)
def _structure(build: Callable[..., ModuleT], *config: Hashable) -> nnx.GraphDef[ModuleT]:
    return nnx.split(build(*config))[0]


def bind(build: Callable[..., ModuleT], *config: Hashable, params: Params) -> ModuleT:
    """The module `build(*config)`, holding `params`."""
    return nnx.merge(_structure(build, *config), params)
