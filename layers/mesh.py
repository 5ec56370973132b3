"""How arrays lie on a mesh of devices. A layer finds the mesh in the types of its operands, so nothing passes it on.

`data` splits rows. Weights split along their first axis, over `expert` and `tensor` together. Between projections a
mixer splits its heads over `tensor`, and its rows over `expert` too. An axis that does not divide a size is left out.

`fsdp` splits rows as `data` does, and stored weights too, which are gathered along it where they are used.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax import lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

DATA, FSDP, EXPERT, TENSOR = AXES = "data", "fsdp", "expert", "tensor"
ROW_AXES, WEIGHT_AXES = (DATA, FSDP), (EXPERT, TENSOR)
_STORAGE_AXES = *WEIGHT_AXES, FSDP

Axes = tuple[str, ...]
AnyMesh = Mesh | AbstractMesh
Tree = TypeVar("Tree")


def mesh_of(tree: Any) -> AbstractMesh | None:
    """The mesh of the first array, unless this code already runs on one device's share."""
    mesh = jax.typeof(jax.tree.leaves(tree)[0]).sharding.mesh
    return mesh if mesh.are_all_axes_auto and set(mesh.axis_names) & set(AXES) else None


def ways(mesh: AnyMesh, axes: Axes) -> int:
    return math.prod(mesh.shape.get(axis, 1) for axis in axes)


def dividing(mesh: AnyMesh, size: int, axes: Sequence[str]) -> Axes:
    """The choice of these axes that cuts `size` into the most equal parts."""
    choices = (chosen for count in range(len(axes) + 1) for chosen in itertools.combinations(axes, count))
    return max((chosen for chosen in choices if size % ways(mesh, chosen) == 0), key=lambda chosen: ways(mesh, chosen))


def weight_split(mesh: AnyMesh, logical_axis: str | None, size: int) -> tuple[Axes, int]:
    """The axes that split a matrix's first axis, and its size on the mesh. Experts are padded, never replicated."""
    if logical_axis == "expert":
        size += -size % ways(mesh, _STORAGE_AXES)
    return () if logical_axis is None else dividing(mesh, size, _STORAGE_AXES), size


def mixer_split(mesh: AnyMesh, batch: int, heads: int) -> tuple[Axes, Axes]:
    """The axes for a mixer's rows and for its heads."""
    rows = dividing(mesh, batch, [axis for axis in AXES if axis not in dividing(mesh, heads, [TENSOR])])
    return rows, dividing(mesh, heads, [axis for axis in WEIGHT_AXES if axis not in rows])


def laid_out(tree: Tree, mesh: AnyMesh | None, *axes: Axes) -> Tree:
    """Under a trace: these arrays with their leading axes split like this, and otherwise whole on every device."""
    return tree if mesh is None else lax.with_sharding_constraint(tree, NamedSharding(mesh, P(*axes)))


def by_rows(x: jax.Array, mesh: AnyMesh | None, *, split_last: bool = False) -> jax.Array:
    """[batch, ..., width] split by rows, and with `split_last` as the rows of the matrix that made it."""
    if mesh is None or x.ndim < 2:
        return x
    last = dividing(mesh, x.shape[-1], WEIGHT_AXES) if split_last else ()
    return laid_out(x, mesh, dividing(mesh, len(x), ROW_AXES), *[()] * (x.ndim - 2), last)


def per_head_share(
    function: Callable[..., Any], operands: Sequence[Any], heads: int, head_axes: Sequence[int | None], out_axes: Any
) -> Any:
    """`function(*operands)` on each device's rows and heads, since a kernel cannot be partitioned from outside.

    Every array begins with the batch. `head_axes` and `out_axes` say where the heads are, if anywhere.
    """
    if (mesh := mesh_of(operands)) is None:
        return function(*operands)
    rows, split = mixer_split(mesh, len(operands[0]), heads)

    def spec(axis: int | None) -> P:
        return P(rows) if axis is None else P(rows, *[()] * (axis - 1), split)

    specs: Any = {"in_specs": tuple(map(spec, head_axes)), "out_specs": jax.tree.map(spec, out_axes)}
    return jax.shard_map(function, mesh=mesh, check_vma=False, **specs)(*operands)
