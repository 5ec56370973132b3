"""What the Hopper kernels share. Pallas is imported on first use: it is slow to load and most runs never need it."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.typing import DTypeLike

from zoo.layers.kernels.dispatch import kernel_generation


def available(dtype: DTypeLike) -> bool:
    return kernel_generation(dtype) == 9


def launch(
    body: Callable[..., None], out_type: Any, grid: dict[str, int], *, approximate: bool = False, **options: Any
) -> Callable[..., Any]:
    """A function of arrays that runs `body` on references to them, once for each point of the named grid."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    kernel = plgpu.kernel(
        body,
        out_type=out_type,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Warpgroup, approx_math=approximate
        ),
        **options,
    )

    # A batching rule that does not depend on what Pallas can batch.
    @jax.custom_batching.sequential_vmap
    def run(*arrays: jax.Array) -> Any:
        with jax.enable_x64(False):
            return kernel(*arrays)

    return run


def product(left: Any, right: Any, added_to: jax.Array | None = None) -> jax.Array:
    """Inside a kernel: the float32 product of a matrix in registers or shared memory and one in shared memory."""
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    if added_to is not None:
        return pl.run_state(lambda total: plgpu.wgmma(total, left, right))(plgpu.ACC.init(added_to))

    def multiply(total: Any) -> jax.Array:
        plgpu.wgmma(total, left, right)
        return total[...]

    return pl.run_scoped(multiply, plgpu.ACC((left.shape[0], right.shape[1])))


def spread(vector: Any, axis: int, shape: tuple[int, int]) -> jax.Array:
    """Inside a kernel: a vector in shared memory, laid along one axis of a matrix."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    loaded = plgpu.layout_cast(vector[...], plgpu.Layout.WGMMA.reduce(1 - axis))
    return plgpu.layout_cast(lax.broadcast_in_dim(loaded, shape, (axis,)), plgpu.Layout.WGMMA)


def fetched(matrix: Any) -> jax.Array:
    """Inside a kernel: a matrix in global memory, as `product` lays out its results."""
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    def fetch(buffer: Any, arrived: Any) -> jax.Array:
        plgpu.copy_gmem_to_smem(matrix, buffer, arrived)
        plgpu.barrier_wait(arrived)
        return plgpu.layout_cast(buffer[...], plgpu.Layout.WGMMA)

    result = pl.run_scoped(fetch, plgpu.SMEM(matrix.shape, matrix.dtype), plgpu.Barrier())
    plgpu.commit_smem()  # Later buffers reuse that memory, so every read of it must be over.
    return result
