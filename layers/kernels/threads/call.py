"""A kernel's PTX as an operation of JAX.

It goes to XLA as a Triton function that has nothing but inline assembly. Before jax 0.12, that is the only custom call
that becomes a node of a CUDA graph with programmatic dependent launch. `jax.export` refuses it, and gets the same
assembly in a Mosaic kernel.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from zoo.layers.kernels.threads.machine import Machine
from zoo.layers.kernels.threads.registers import ADDRESS, Assembly

TARGET = "__gpu$xla.gpu.triton"
WARP, MULTIPROCESSORS = 32, 132
Shapes = tuple[jax.ShapeDtypeStruct, ...]


@dataclasses.dataclass(frozen=True)
class _Kernel:
    """In the text, `$0` is a result that nobody reads. Then come the addresses of inputs, updated and outputs."""

    name: str
    blocks: int
    threads: int
    inputs: Shapes
    updated: Shapes
    outputs: Shapes
    text: str = dataclasses.field(repr=False)

    @property
    def addresses(self) -> int:
        return len(self.inputs + self.updated + self.outputs)

    @property
    def constraints(self) -> str:
        return "=r" + ",l" * self.addresses


def run(
    program: Callable[..., None],
    name: str,
    blocks: int,
    threads: int,
    inputs: Sequence[jax.Array],
    updated: Sequence[jax.Array],
    outputs: Sequence[jax.ShapeDtypeStruct],
    shared: Sequence[jax.ShapeDtypeStruct],
) -> Sequence[jax.Array]:
    """Runs `program(machine, addresses)` in every thread, and returns the outputs and then the updated arrays."""
    assembly, count = Assembly(), len(inputs) + len(updated) + len(outputs)
    addresses = [assembly.declare(ADDRESS) for _ in range(count + len(shared))]
    assembly.lines += [f"mov.u64 {address}, ${1 + index};" for index, address in enumerate(addresses[:count])]
    for address, one in zip(addresses[count:], shared, strict=True):
        size, array = math.prod(one.shape) * one.dtype.itemsize, assembly.name("scratch")
        assembly.lines.append(f".shared .align 16 .b8 {array}[{size}]; mov.u64 {address}, {array};")
    # A kernel may start before the one that it depends on has ended. A small one lets the next take its place at once.
    assembly.lines += ["griddepcontrol.wait;", *["griddepcontrol.launch_dependents;"] * (blocks <= MULTIPROCESSORS)]
    program(Machine(assembly), addresses)
    text = "\n".join(["{", *assembly.lines, "mov.u32 $0, 0;", "}"])
    kernel = _Kernel(name, blocks, threads, _shapes(inputs), _shapes(updated), _shapes(outputs), text)
    return _launch.bind(*inputs, *updated, kernel=kernel)


def _shapes(arrays: Sequence[Any]) -> Shapes:
    return tuple(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays)


def _as_triton(*arrays: jax.Array, kernel: _Kernel) -> Any:
    results, used = kernel.outputs + kernel.updated, range(kernel.addresses)
    buffers = ", ".join(f"%buffer{index}: !tt.ptr<i8>" for index in range(len(arrays) + len(results)))
    casts = "\n".join(f"%at{index} = tt.ptr_to_int %buffer{index} : !tt.ptr<i8> -> i64" for index in used)
    text = kernel.text.replace("\n", r"\n")
    # Without `minctasm`, ptxas saves registers by starting each load only when it is needed.
    function = f"""
        tt.func public @{kernel.name}({buffers}) attributes {{nvvm.minctasm = 1 : i32}} {{
            {casts}
            %unused = tt.elementwise_inline_asm "{text}"
                {{constraints = "{kernel.constraints}", packed_element = 1 : i32, pure = false}}
                {", ".join(f"%at{index}" for index in used)} : {", ".join("i64" for _ in used)} -> i32
            tt.return
        }}"""
    aliases = {len(kernel.inputs) + index: len(kernel.outputs) + index for index in range(len(kernel.updated))}
    sizes = {"grid_x": kernel.blocks, "grid_y": 1, "grid_z": 1, "num_warps": kernel.threads // WARP, "num_stages": 1}
    return jax.ffi.ffi_call(TARGET, results, input_output_aliases=aliases)(
        *arrays, name=kernel.name, ir=function, debug=False, **{key: np.int32(size) for key, size in sizes.items()}
    )


def _as_mosaic(*arrays: jax.Array, kernel: _Kernel) -> Any:
    from jax.experimental.mosaic import gpu as mosaic_gpu
    from jax.experimental.mosaic.gpu.utils import memref_ptr
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import llvm

    def body(_: Any, *references: Any) -> None:
        addresses = [llvm.ptrtoint(ir.Type.parse("i64"), memref_ptr(one)) for one in references[:-1]]
        llvm.inline_asm(ir.Type.parse("i32"), addresses, kernel.text, kernel.constraints, has_side_effects=True)

    mosaic_gpu.dialect.register_dialect(context := mlir.make_ir_context())
    with context, ir.Location.unknown():
        sizes = (kernel.blocks, 1, 1), (kernel.threads, 1, 1)
        launch = mosaic_gpu.as_gpu_kernel(
            body, *sizes, kernel.inputs, kernel.outputs, (), kernel_name=kernel.name, inout_shape=kernel.updated
        )
    return launch(*arrays)


def _lower(context: Any, *operands: Any, kernel: _Kernel) -> Any:
    call = _as_mosaic if context.module_context.lowering_parameters.for_export else _as_triton
    return mlir.lower_fun(call, multiple_results=True)(context, *operands, kernel=kernel)


_launch = Primitive("thread_kernel")
_launch.multiple_results = True
_launch.def_impl(_as_triton)
_launch.def_abstract_eval(
    lambda *_, kernel: [jax.core.ShapedArray(one.shape, one.dtype) for one in kernel.outputs + kernel.updated]
)
mlir.register_lowering(_launch, _lower)
