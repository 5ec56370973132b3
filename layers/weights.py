"""Each weight is described once: shape, logical axes and initialiser.

A layer that is built without `rngs` holds descriptions only, so building one is free at any size. `initialize` or a
checkpoint supplies `params`, a nested dict of arrays, and `bind` puts them into the module.
"""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.module import ModuleMeta
from jax.typing import DTypeLike

from zoo.errors import ConfigError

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


class _BuildsOrDescribes(ModuleMeta):
    def __call__(cls, *arguments: Any, rngs: nnx.Rngs | None = None, **options: Any) -> Any:
        build = functools.partial(super().__call__, *arguments, **options)
        takes_rngs = "rngs" in inspect.signature(cls.__init__).parameters  # type: ignore[misc]
        layer = _described(build) if takes_rngs else build()
        if rngs is not None:
            for path, drawn in draw_weights(layer, rngs.params(), jnp.float32):
                child_at(layer, path).set_value(drawn)
        return layer


class Layer(nnx.Module, metaclass=_BuildsOrDescribes):
    """An ordinary Flax module. Built with `rngs=`, it has random float32 weights; without, only their descriptions."""


def _described(build: Callable[..., ModuleT]) -> ModuleT:
    """A layer that holds Flax's own layers, with a description in place of each of their arrays."""
    layer = nnx.eval_shape(lambda: build(rngs=nnx.Rngs(0)))
    for path, variable in nnx.to_flat_state(nnx.state(layer)):
        if not isinstance(variable, nnx.Param):
            where = ".".join(map(str, path))
            raise ConfigError(f"{type(layer).__name__}.{where} is no nnx.Param, and a layer keeps nothing else")
        if not isinstance(variable, Weight):
            shape, init = variable.get_value().shape, functools.partial(_drawn_by, build, path)
            set_child(layer, path, weight(shape, (None,) * len(shape), init))
    return layer


def _drawn_by(build: Callable[..., nnx.Module], path: Any, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return child_at(build(rngs=nnx.Rngs(key)), path)[...]


def child_at(module: Any, path: Any) -> Any:
    return functools.reduce(lambda node, step: node[step] if _is_indexed(node) else getattr(node, step), path, module)


def set_child(module: Any, path: Any, child: Any) -> None:
    parent = child_at(module, path[:-1])
    parent.__setitem__(path[-1], child) if _is_indexed(parent) else setattr(parent, path[-1], nnx.data(child))


def _is_indexed(node: Any) -> bool:
    return isinstance(node, list | dict | nnx.List | nnx.Dict)


def weights_of(module: nnx.Module) -> dict[Path, Weight]:
    return {cast(Path, path): found for path, found in nnx.to_flat_state(nnx.state(module, Weight))}


def shape_of(described: Weight) -> tuple[int, ...]:
    return tuple(described.get_value().shape)


def dtype_of(described: Weight, dtype: DTypeLike) -> jnp.dtype:
    """The type in which this weight is held by a model of type `dtype`."""
    return jnp.dtype(jnp.float32 if described.precise else dtype)


def held_dtype(layer: Params | nnx.Module) -> jnp.dtype:
    """The type in which a projection or an embedding gives its results."""
    held = jax.tree.leaves(layer, is_leaf=lambda node: hasattr(node, "dtype") and not isinstance(node, nnx.Variable))
    return next(leaf.dtype for leaf in held if jnp.issubdtype(leaf.dtype, jnp.floating))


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


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, repr=False)
class Replacement:
    """Lies in `params` beside the arrays of a module that a user put in place of one of ours, and says what it is.

    `fixed` has the paths of its arrays that are no parameters, such as a batch norm's statistics.
    """

    graph: nnx.GraphDef[Any]
    name: str
    fixed: frozenset[Path]

    KEY = "(module)"
    shape = (0,)

    def __repr__(self) -> str:
        return f"Replacement({self.name})"


def replacements_in(params: Params) -> dict[Path, Replacement]:
    return {path[:-1]: leaf for path, leaf in leaves_of(params) if isinstance(leaf, Replacement)}


@functools.lru_cache(maxsize=256)
def _structure(build: Callable[..., ModuleT], *config: Hashable) -> nnx.GraphDef[ModuleT]:
    return nnx.split(build(*config))[0]


def bind(build: Callable[..., ModuleT], *config: Hashable, params: Params) -> ModuleT:
    """The module `build(*config)`, holding `params`."""
    if not (replacements := replacements_in(params)):
        return nnx.merge(_structure(build, *config), params)
    if () in replacements:
        return nnx.merge(replacements[()].graph, {key: params[key] for key in params if key != Replacement.KEY})
    module = build(*config)
    for path, leaf in leaves_of(params):
        if path[:-1] in replacements and isinstance(leaf, Replacement):
            set_child(module, path[:-1], bind(build, params=functools.reduce(dict.__getitem__, path[:-1], params)))
        elif not any(path[:length] in replacements for length in range(len(path))):
            child_at(module, path).set_raw_value(leaf)
    return module
