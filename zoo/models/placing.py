"""Putting weights on a mesh, and getting them back."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from zoo.layers.mesh import AnyMesh, weight_split
from zoo.layers.quantized import Stacked
from zoo.layers.weights import Params, Path, Weight


def mesh_of_params(params: Params) -> Mesh | None:
    """The devices that concrete `params` lie on, if there are several."""
    sharding = getattr(jax.tree.leaves(params)[0], "sharding", None)
    return sharding.mesh if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh) else None


def split_axis(path: Path, weight: Weight) -> str | None:
    """The logical axis by which a weight is split. The tower is small, and every device holds it whole."""
    return weight.axes[0] if weight.quantizable and path[0] == "decoder" else None


def place(mesh: Mesh, axis: str | None, read: Callable[[range], Any], rows: range) -> Any:
    """A leaf on the mesh, of which this process reads only the rows that its devices hold."""
    axes, size = weight_split(mesh, axis, len(rows))
    sharding = NamedSharding(mesh, P(axes))
    holders: dict[range, list[Any]] = {}
    for device, (share,) in sharding.addressable_devices_indices_map((size,)).items():  # type: ignore[misc]
        holders.setdefault(range(size)[share], []).append(device)
    pieces = []
    for share, devices in holders.items():
        real = rows[share.start : share.stop]
        # A share of nothing but padding takes its shapes from any row.
        piece = jax.tree.map(functools.partial(_padded, len(real), len(share)), read(real or rows[:1]))
        pieces += jax.block_until_ready([jax.device_put(piece, device) for device in devices])

    def join(*parts: jax.Array) -> jax.Array:
        return jax.make_array_from_single_device_arrays((size, *parts[0].shape[1:]), sharding, parts)

    return jax.tree.map(join, *pieces)


def distribute(mesh: Mesh, axis: str | None, leaf: Any) -> Any:
    """`place`, for a leaf that this process has whole."""
    return place(mesh, axis, lambda rows: leaf[rows.start : rows.stop], range(leaf.shape[0]))


def on_mesh(mesh: AnyMesh, axis: str | None, described: Any) -> Any:
    """The description of a leaf as `place` would make it."""
    if isinstance(described, Stacked):
        return Stacked(tuple(on_mesh(mesh, axis, part) for part in described.parts))
    axes, size = weight_split(mesh, axis, described.shape[0])
    sharding = NamedSharding(mesh, P(axes))
    return jax.tree.map(
        lambda part: jax.ShapeDtypeStruct((size, *part.shape[1:]), part.dtype, sharding=sharding), described
    )


def onto_mesh(params: Params, mesh: Mesh | None) -> Params:
    """Arrays that are not on the mesh yet, as those of a new layer, become whole on each of its devices."""

    def placed(leaf: Any) -> Any:
        is_placed = isinstance(leaf, jax.core.Tracer) or isinstance(leaf.sharding, NamedSharding)
        return leaf if is_placed else jax.device_put(leaf, NamedSharding(mesh, P()))  # type: ignore[arg-type]

    return params if mesh is None else jax.tree.map(placed, params)


def replicated(tree: Any, mesh: Mesh | None) -> Any:
    """Concrete arrays whole on every device, which is what lets each process read them."""
    return tree if mesh is None else _replicate(mesh)(tree)


@functools.cache
def _replicate(mesh: Mesh) -> Callable[[Any], Any]:
    return jax.jit(lambda tree: tree, out_shardings=NamedSharding(mesh, P()))


def _padded(real: int, size: int, part: Any) -> Any:
    if real == size:
        return part
    return np.concatenate([np.asarray(part)[:real], np.zeros((size - real, *part.shape[1:]), part.dtype)])


def describe_devices(model: Any) -> str:
    if model.mesh is not None:
        axes = ",".join(f"{axis}={size}" for axis, size in model.mesh.shape.items())
        return f"{model.mesh.size} x {model.mesh.devices.flat[0].device_kind}, as {axes}"
    held = (leaf for leaf in jax.tree.leaves(model.params) if isinstance(leaf, jax.Array))
    return ", ".join(sorted({device.device_kind for leaf in held for device in leaf.devices()}))
