"""The instructions that a thread can run. tests/support/threads.py has a second version, which needs no GPU.

A word is 32 bits in an int32, and a pair is two 16-bit floats in a word, with the first in its low half.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from zoo.layers.kernels.threads.registers import ADDRESS, FLOAT, INT, Assembly

_HALVES = {"bfloat16": "bf16", "float16": "f16"}


def _vector(first: int, count: int) -> str:
    return "{" + ", ".join(f"${first + index}" for index in range(count)) + "}"


def _access(size: int) -> str:
    return f"u{8 * size}" if size < 4 else "b32" if size == 4 else f"v{size // 4}.b32"


class Machine:
    """`thread` counts within a block, and `block` within the grid."""

    def __init__(self, assembly: Assembly) -> None:
        self._assembly, self._ptx = assembly, assembly.emit
        self.thread: Any = self._ptx("mov.u32 $0, %tid.x;", [INT])[0]
        self.block: Any = self._ptx("mov.u32 $0, %ctaid.x;", [INT])[0]

    def where(self, condition: Any, chosen: Any, otherwise: Any) -> Any:
        kind = self._assembly.register(chosen).kind
        return self._ptx(f"selp.{kind} $0, $1, $2, $3;", [kind], chosen, otherwise, condition)[0]

    def as_float(self, word: Any) -> Any:
        return self._ptx("mov.b32 $0, $1;", [FLOAT], word)[0]

    def as_word(self, number: Any) -> Any:
        return self._ptx("mov.b32 $0, $1;", [INT], number)[0]

    def approximate(self, function: str, x: Any) -> Any:
        """ex2, lg2, rcp or rsqrt, to about 22 bits."""
        return self._ptx(f"{function}.approx.ftz.f32 $0, $1;", [FLOAT], x)[0]

    def pick_bytes(self, first: Any, second: Any, selector: int) -> Any:
        """Hexadecimal digit i of the selector says which of the two words' eight bytes becomes byte i."""
        return self._ptx(f"prmt.b32 $0, $1, $2, {selector};", [INT], first, second)[0]

    def pair(self, first: Any, second: Any, dtype: jnp.dtype) -> Any:
        return self._ptx(f"cvt.rn.{_HALVES[dtype.name]}x2.f32 $0, $2, $1;", [INT], first, second)[0]

    def unpair(self, pair: Any, dtype: jnp.dtype) -> list[Any]:
        if dtype == jnp.bfloat16:
            return [self.as_float(pair << 16), self.as_float(pair & ~0xFFFF)]
        return self._ptx(
            "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }", [FLOAT] * 2, pair
        )

    def on_pairs(self, operation: str, first: Any, second: Any, dtype: jnp.dtype) -> Any:
        """The "sub" or "mul" of two pairs."""
        return self._ptx(f"{operation}.rn.{_HALVES[dtype.name]}x2 $0, $1, $2;", [INT], first, second)[0]

    def widen_fp8(self, word: Any) -> list[Any]:
        """Four E4M3 numbers as two float16 pairs."""
        convert = "cvt.rn.f16x2.e4m3x2"
        return self._ptx(
            f"{{ .reg .b16 a, b; mov.b32 {{a, b}}, $2; {convert} $0, a; {convert} $1, b; }}", [INT] * 2, word
        )

    def from_lane(self, number: Any, lane: Any) -> Any:
        """The float that another thread of the warp holds."""
        return self._ptx("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", [FLOAT], number, lane, effects=True)[0]

    def warp_extreme(self, which: str, integer: Any) -> Any:
        """The warp's "min" or "max"."""
        return self._ptx(f"redux.sync.{which}.s32 $0, $1, -1;", [INT], integer, effects=True)[0]

    def votes(self, condition: Any, lanes: Any) -> Any:
        """In how many of the warp's lanes, of those whose bit is set in `lanes`, the condition holds."""
        (ballot,) = self._ptx("vote.sync.ballot.b32 $0, $1, -1;", [INT], condition, effects=True)
        return self._ptx("popc.b32 $0, $1;", [INT], ballot & lanes)[0]

    def multiply(self, left: Sequence[Any], right: Sequence[Any], total: Sequence[Any], dtype: jnp.dtype) -> list[Any]:
        """`total` [16, 8] + `left` [16, 16] @ `right` [16, 8], by a whole warp on its tensor core.

        Lane 4 g + t holds the pairs left[g, 2t:], left[g + 8, 2t:], left[g, 2t + 8:], left[g + 8, 2t + 8:],
        right[2t:, g] and right[2t + 8:, g], and the floats total[g, 2t : 2t + 2] and total[g + 8, 2t : 2t + 2].
        """
        half = _HALVES[dtype.name]
        operands = ", ".join([_vector(0, 4), _vector(4, 4), _vector(8, 2), _vector(10, 4)])
        text = f"mma.sync.aligned.m16n8k16.row.col.f32.{half}.{half}.f32 {operands};"
        return self._ptx(text, [FLOAT] * 4, *left, *right, *total, effects=True)

    def advance(self, address: Any, steps: Any, stride: int) -> Any:
        """The address `steps` times `stride` bytes further on."""
        if stride >= 2**32:
            (wide,) = self._ptx("cvt.u64.u32 $0, $1;", [ADDRESS], steps)
            return address + wide * stride
        return self._ptx(f"mad.wide.u32 $0, $1, {stride}, $2;", [ADDRESS], steps, address)[0]

    def read(self, space: str, address: Any, offset: int, size: int, once: bool) -> list[Any]:
        """The words of 1, 2, 4, 8 or 16 aligned bytes. What is read only `once` displaces nothing from a cache."""
        words, hints = max(size // 4, 1), ".L1::no_allocate.L2::128B" if once else ""
        text = f"ld.{space}{hints}.{_access(size)} {_vector(0, words)}, [${words}+{offset}];"
        return self._ptx(text, [INT] * words, address, effects=True)

    def write(self, space: str, address: Any, offset: int, size: int, words: Sequence[Any], condition: Any) -> None:
        guard, guards = ("", []) if condition is None else (f"@${1 + len(words)} ", [condition])
        text = f"{guard}st.{space}.{_access(size)} [$0+{offset}], {_vector(1, len(words))};"
        self._ptx(text, [], address, *words, *guards, effects=True)

    def copy(self, target: Any, target_offset: int, source: Any, source_offset: int, real: Any) -> None:
        text = f"cp.async.cg.shared.global [$0+{target_offset}], [$1+{source_offset}], 16, $2;"
        self._ptx(text, [], target, source, self.where(real, 16, 0), effects=True)

    def wait_for_copies(self) -> None:
        """For this thread's own."""
        self._assembly.lines.append("cp.async.wait_all;")

    def address_of(self, low: Any, high: Any) -> Any:
        """From its two words."""
        return self._ptx("mov.b64 $0, {$1, $2};", [ADDRESS], low, high)[0]

    def wait_for(self, address: Any, offset: int, least: Any, nanoseconds: int) -> Any:
        """The host's word there, once it is at least `least` or the time is up. The host's earlier writes then show."""
        clock = "mov.u64 now, %globaltimer;"
        look = f"ld.acquire.sys.global.b32 $0, [$1+{offset}]; setp.lt.s32 again, $0, $2;"
        look += " setp.lt.and.u64 again, now, end, again;"
        loop = f"{clock} add.u64 end, now, {nanoseconds}; LOOK: {clock} {look} @again bra LOOK;"
        return self._ptx(f"{{ .reg .pred again; .reg .b64 now, end; {loop} }}", [INT], address, least, effects=True)[0]

    def barrier(self) -> None:
        self._assembly.lines.append("bar.sync 0;")

    def when(self, condition: Any, action: Callable[[], None]) -> None:
        """All threads of a block must agree on the condition."""
        with self._assembly.only_if(condition):
            action()

    def loop(self, count: Any, step: Callable[[Any, Any], Any], carry: Any = ()) -> Any:
        """As `lax.fori_loop` from 0. All threads of a block must have the same count."""
        assembly, (first, structure) = self._assembly, jax.tree.flatten(carry)
        if isinstance(count, int) and count == 1:
            return step(assembly.register(0), jax.tree.map(assembly.register, carry))
        index, *held = changing = [assembly.declare(assembly.register(number).kind) for number in (0, *first)]
        assembly.assign(changing, [0, *first])
        assembly.lines.append(f"{(top := assembly.name('top'))}:")
        with assembly.only_if(index < count):
            assembly.assign(changing, [index + 1, *jax.tree.leaves(step(index, jax.tree.unflatten(structure, held)))])
            assembly.lines.append(f"bra.uni {top};")
        return jax.tree.unflatten(structure, held)
