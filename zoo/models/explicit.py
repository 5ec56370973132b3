"""Calls from code that uses a mesh with Explicit axes. Our own arrays are always typed Auto."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from zoo.models.cache import Cache

Function = TypeVar("Function", bound=Callable[..., Any])


def as_auto(mesh: Any) -> Any:
    return mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def with_auto_axes(function: Function) -> Function:
    """Runs `function` with Auto axes. Its arrays come back whole, in the caller's types; a cache stays as it is."""

    @functools.wraps(function)
    def wrapped(*args: Any, **options: Any) -> Any:
        leaves = [leaf for leaf in (*args, *options.values()) if isinstance(leaf, jax.Array)]
        meshes = jax.sharding.get_abstract_mesh(), *(jax.typeof(leaf).sharding.mesh for leaf in leaves)
        if (mesh := next((mesh for mesh in meshes if mesh.explicit_axes), None)) is None:
            return function(*args, **options)
        with jax.sharding.use_abstract_mesh(as_auto(mesh)):
            args = tuple(_retyped(arg, as_auto(mesh)) for arg in args)
            result = function(*args, **{name: _retyped(value, as_auto(mesh)) for name, value in options.items()})
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.tree.map(lambda x: _retyped(x, mesh), result, is_leaf=lambda node: isinstance(node, Cache))

    return cast(Function, wrapped)


def _retyped(x: Any, mesh: Any) -> Any:
    if not isinstance(x, jax.Array) or (own := jax.typeof(x).sharding.mesh).empty or own == mesh:
        return x
    if not isinstance(x, jax.core.Tracer):
        return jax.device_put(x, NamedSharding(x.sharding.mesh.update(axis_types=mesh.axis_types), PartitionSpec()))  # type: ignore[attr-defined]
    return jax.sharding.reshard(x, NamedSharding(mesh, PartitionSpec()))
