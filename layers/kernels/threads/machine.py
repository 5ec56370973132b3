"""The instructions that a thread can run. tests/support/threads.py has a second version, which needs no GPU.

A word is 32 bits in an int32, and a pair is two 16-bit floats in a word, with the first in its low half.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from zoo.layers.kernels.threads.registers import Register, arith, lowered, mlir, type_named

_CONSTRAINTS = {"i1": "b", "i32": "r", "i64": "l", "f32": "f"}
_HALVES = {"bfloat16": "bf16", "float16": "f16"}


def _ptx(text: str, results: Sequence[str], *operands: Any, ordered: bool = False) -> list[Any]:
    """`$n` in the text counts the results and then the operands. `ordered` instructions are never moved or merged."""
    llvm, values = mlir("dialects.llvm"), [lowered(operand) for operand in operands]
    constraints = [f"={_CONSTRAINTS[kind]}" for kind in results] + [_CONSTRAINTS[str(v.type)] for v in values]
    whole = f"!llvm.struct<({', '.join(results)})>" if len(results) > 1 else results[0] if results else "!llvm.void"
    made = llvm.inline_asm(type_named(whole), values, text, ",".join(constraints), has_side_effects=ordered)
    if len(results) < 2:
        return [Register(made) for _ in results]
    return [Register(llvm.extractvalue(type_named(kind), made, [index])) for index, kind in enumerate(results)]


def _vector(first: int, count: int) -> str:
    return "{" + ", ".join(f"${first + index}" for index in range(count)) + "}"


def _access(size: int) -> str:
    return f"u{8 * size}" if size < 4 else "b32" if size == 4 else f"v{size // 4}.b32"


class Machine:
    """`thread` counts within a block, and `block` within the grid."""

    def __init__(self) -> None:
        gpu = mlir("dialects.gpu")
        self.thread: Any = Register(arith().index_castui(type_named("i32"), gpu.thread_id(gpu.Dimension.x)))
        self.block: Any = Register(arith().index_castui(type_named("i32"), gpu.block_id(gpu.Dimension.x)))

    def where(self, condition: Any, chosen: Any, otherwise: Any) -> Any:
        return Register(arith().select(condition.value, lowered(chosen), lowered(otherwise)))

    def as_float(self, word: Any) -> Any:
        return Register(arith().bitcast(type_named("f32"), lowered(word)))

    def as_word(self, number: Any) -> Any:
        return Register(arith().bitcast(type_named("i32"), lowered(number)))

    def approximate(self, function: str, x: Any) -> Any:
        """ex2, lg2, rcp or rsqrt, to about 22 bits."""
        return _ptx(f"{function}.approx.ftz.f32 $0, $1;", ["f32"], x)[0]

    def pick_bytes(self, first: Any, second: Any, selector: int) -> Any:
        """Hexadecimal digit i of the selector says which of the two words' eight bytes becomes byte i."""
        return _ptx(f"prmt.b32 $0, $1, $2, {selector};", ["i32"], first, second)[0]

    def pair(self, first: Any, second: Any, dtype: jnp.dtype) -> Any:
        return _ptx(f"cvt.rn.{_HALVES[dtype.name]}x2.f32 $0, $2, $1;", ["i32"], first, second)[0]

    def unpair(self, pair: Any, dtype: jnp.dtype) -> list[Any]:
        if dtype == jnp.bfloat16:
            return [self.as_float(pair << 16), self.as_float(pair & ~0xFFFF)]
        return _ptx("{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }", ["f32"] * 2, pair)

    def widen_fp8(self, word: Any) -> list[Any]:
        """Four E4M3 numbers as two float16 pairs."""
        convert = "cvt.rn.f16x2.e4m3x2"
        return _ptx(f"{{ .reg .b16 a, b; mov.b32 {{a, b}}, $2; {convert} $0, a; {convert} $1, b; }}", ["i32"] * 2, word)

    def from_lane(self, number: Any, lane: Any) -> Any:
        """The float that another thread of the warp holds."""
        return _ptx("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", ["f32"], number, lane, ordered=True)[0]

    def warp_extreme(self, which: str, integer: Any) -> Any:
        """The warp's "min" or "max"."""
        return _ptx(f"redux.sync.{which}.s32 $0, $1, -1;", ["i32"], integer, ordered=True)[0]

    def votes(self, condition: Any, lanes: Any) -> Any:
        """In how many of the warp's lanes, of those whose bit is set in `lanes`, the condition holds."""
        (ballot,) = _ptx("vote.sync.ballot.b32 $0, $1, -1;", ["i32"], condition, ordered=True)
        return _ptx("popc.b32 $0, $1;", ["i32"], ballot & lanes)[0]

    def multiply(self, left: Sequence[Any], right: Sequence[Any], total: Sequence[Any], dtype: jnp.dtype) -> list[Any]:
        """`total` [16, 8] + `left` [16, 16] @ `right` [16, 8], by a whole warp on its tensor core.

        Lane 4 g + t holds the pairs left[g, 2t:], left[g + 8, 2t:], left[g, 2t + 8:], left[g + 8, 2t + 8:],
        right[2t:, g] and right[2t + 8:, g], and the floats total[g, 2t : 2t + 2] and total[g + 8, 2t : 2t + 2].
        """
        half = _HALVES[dtype.name]
        operands = ", ".join([_vector(0, 4), _vector(4, 4), _vector(8, 2), _vector(10, 4)])
        text = f"mma.sync.aligned.m16n8k16.row.col.f32.{half}.{half}.f32 {operands};"
        return _ptx(text, ["f32"] * 4, *left, *right, *total, ordered=True)

    def advance(self, address: Any, steps: Any, stride: int) -> Any:
        """The address `steps` times `stride` bytes further on."""
        return address + Register(arith().extui(type_named("i64"), steps.value)) * stride

    def read(self, space: str, address: Any, offset: int, size: int, once: bool) -> list[Any]:
        """The words of 1, 2, 4, 8 or 16 aligned bytes. What is read only `once` displaces nothing from a cache."""
        words, hints = max(size // 4, 1), ".L1::no_allocate.L2::128B" if once else ""
        text = f"ld.{space}{hints}.{_access(size)} {_vector(0, words)}, [${words}+{offset}];"
        return _ptx(text, ["i32"] * words, address, ordered=True)

    def write(self, space: str, address: Any, offset: int, size: int, words: Sequence[Any], condition: Any) -> None:
        guard, guards = ("", []) if condition is None else (f"@${1 + len(words)} ", [condition])
        text = f"{guard}st.{space}.{_access(size)} [$0+{offset}], {_vector(1, len(words))};"
        _ptx(text, [], address, *words, *guards, ordered=True)

    def address_of(self, low: Any, high: Any) -> Any:
        """From its two words."""
        return _ptx("mov.b64 $0, {$1, $2};", ["i64"], low, high)[0]

    def wait_for(self, address: Any, offset: int, least: Any, nanoseconds: int) -> Any:
        """The host's word there, once it is at least `least` or the time is up. The host's earlier writes then show."""
        clock = "mov.u64 now, %globaltimer;"
        look = f"ld.acquire.sys.global.b32 $0, [$1+{offset}]; setp.lt.s32 again, $0, $2;"
        look += " setp.lt.and.u64 again, now, end, again;"
        loop = f"{clock} add.u64 end, now, {nanoseconds}; LOOK: {clock} {look} @again bra LOOK;"
        return _ptx(f"{{ .reg .pred again; .reg .b64 now, end; {loop} }}", ["i32"], address, least, ordered=True)[0]

    def barrier(self) -> None:
        mlir("dialects.gpu").barrier()

    def loop(self, count: Any, step: Callable[[Any, Any], Any], carry: Any = ()) -> Any:
        """As `lax.fori_loop` from 0. All threads of a block must have the same count."""
        scf, (first, structure) = mlir("dialects.scf"), jax.tree.flatten(carry)
        loop = scf.ForOp(lowered(0), lowered(count), lowered(1), [lowered(number) for number in first])
        with mlir("ir").InsertionPoint(loop.body):
            held = jax.tree.unflatten(structure, [Register(value) for value in loop.inner_iter_args])
            scf.YieldOp([lowered(number) for number in jax.tree.leaves(step(Register(loop.induction_variable), held))])
        return jax.tree.unflatten(structure, [Register(value) for value in loop.results])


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
    from jax.experimental.mosaic import gpu as mosaic_gpu
    from jax.experimental.mosaic.gpu import utils
    from jax.interpreters.mlir import make_ir_context

    def body(_: Any, *references: Any) -> None:
        to_address = functools.partial(mlir("dialects.llvm").ptrtoint, type_named("i64"))
        program(Machine(), [Register(to_address(utils.memref_ptr(one))) for one in (*references[:-1], *references[-1])])

    def described(arrays: Sequence[Any]) -> tuple[jax.ShapeDtypeStruct, ...]:
        return tuple(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays)

    # Whole multiples of 16 bytes keep every buffer aligned.
    padded = [jax.ShapeDtypeStruct((-(-math.prod(one.shape) // 8) * 8,), one.dtype) for one in shared]
    mosaic_gpu.dialect.register_dialect(context := make_ir_context())
    with context, mlir("ir").Location.unknown():
        shapes = described(inputs), described(outputs), padded
        kernel = mosaic_gpu.as_gpu_kernel(
            body, (blocks, 1, 1), (threads, 1, 1), *shapes, kernel_name=name, inout_shape=described(updated)
        )
    return kernel(*inputs, *updated)
