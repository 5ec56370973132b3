"""A number that each thread has its own of, with Python's operators, and the PTX that using them writes."""

import collections
import contextlib
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

BOOL, INT, ADDRESS, FLOAT = "pred", "s32", "s64", "f32"


class Assembly:
    """A kernel's instructions so far."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._numbers = itertools.count()
        self._known = collections.ChainMap[str, list[Register]]()

    def name(self, stem: str) -> str:
        return f"{stem}_{next(self._numbers)}"

    def declare(self, kind: str) -> "Register":
        register = Register(self, kind, self.name("r"))
        self.lines.append(f".reg .{'b32' if kind == INT else kind} {register};")
        return register

    def emit(self, text: str, kinds: Sequence[str], *operands: Any, effects: bool = False) -> list["Register"]:
        """`$n` in the text counts the results and then the operands. Without `effects`, it is written only once."""
        names = [self.register(operand).name for operand in operands]
        template = text.replace("{", "{{").replace("}", "}}")
        for index in reversed(range(len(kinds) + len(names))):
            template = template.replace(f"${index}", f"{{{index}}}")
        key = template.format(*kinds, *names)
        if effects or key not in self._known:
            self._known[key] = [self.declare(kind) for kind in kinds]
            self.lines.append(template.format(*self._known[key], *names))
        return list(self._known[key])

    def register(self, number: Any) -> "Register":
        """A Python number becomes an int32 or a float32."""
        if isinstance(number, Register):
            return number
        kind = FLOAT if isinstance(number, float) else INT
        return self.emit(f"mov.{kind} $0, {_literal(number, kind)};", [kind])[0]

    def assign(self, targets: Sequence["Register"], numbers: Sequence[Any]) -> None:
        """All at once, since one of the numbers may be another's target."""
        pairs = list(zip(targets, numbers, strict=True))
        copies = [self.emit(f"mov.{to.kind} $0, $1;", [to.kind], number, effects=True)[0] for to, number in pairs]
        self.lines += [f"mov.{to.kind} {to}, {copy};" for to, copy in zip(targets, copies, strict=True)]

    @contextlib.contextmanager
    def only_if(self, condition: "Register") -> Iterator[None]:
        """What is worked out inside is not known afterwards."""
        end, self._known = self.name("end"), self._known.new_child()
        self.lines.append(f"@!{condition} bra.uni {end};")
        yield
        self.lines.append(f"{end}:")
        self._known = self._known.parents


def _literal(number: float, kind: str) -> str:
    return f"0f{struct.pack('>f', number).hex()}" if kind == FLOAT else str(int(number))


def _operator(instruction: str, *, flipped: bool = False, result: str | None = None) -> Callable[..., Any]:
    def apply(self: "Register", other: Any) -> "Register":
        registers = [self, other] if isinstance(other, Register) else [self]
        terms = ["$1", "$2" if isinstance(other, Register) else _literal(other, self.kind)][:: -1 if flipped else 1]
        named = instruction.format(kind=self.kind, bits=BOOL if self.kind == BOOL else "b32", low=self._low)
        return self.assembly.emit(f"{named} $0, {', '.join(terms)};", [result or self.kind], *registers)[0]

    return apply


class Register:
    """A bool, an integer or a float32. `//` and `%` are for integers that are not negative."""

    def __init__(self, assembly: Assembly, kind: str, name: str) -> None:
        self.assembly, self.kind, self.name, self._low = assembly, kind, name, "" if kind == FLOAT else ".lo"

    def __str__(self) -> str:
        return self.name

    def __bool__(self) -> bool:
        raise TypeError("a register has no value until the kernel runs; use `where` or `when`")

    def __floordiv__(self, divisor: int) -> "Register":
        """By shifting or multiplying, since ptxas would divide even by a constant."""
        shift = (divisor - 1).bit_length()
        if divisor == 1 << shift:
            return self >> shift
        factor = -(-(1 << (31 + shift)) // divisor)
        return self.assembly.emit(f"mul.hi.u32 $0, $1, {factor};", [INT], self)[0] >> (shift - 1)

    def __mod__(self, divisor: int) -> "Register":
        return self - self // divisor * divisor if divisor & (divisor - 1) else self & (divisor - 1)

    __add__ = __radd__ = _operator("add.{kind}")
    __mul__ = __rmul__ = _operator("mul{low}.{kind}")
    __sub__, __rsub__ = _operator("sub.{kind}"), _operator("sub.{kind}", flipped=True)
    __and__, __or__, __xor__ = _operator("and.{bits}"), _operator("or.{bits}"), _operator("xor.{bits}")
    __lshift__, __rlshift__, __rshift__ = _operator("shl.b32"), _operator("shl.b32", flipped=True), _operator("shr.s32")
    __lt__, __gt__ = _operator("setp.lt.{kind}", result=BOOL), _operator("setp.gt.{kind}", result=BOOL)
    __ge__, __eq__ = _operator("setp.ge.{kind}", result=BOOL), _operator("setp.eq.{kind}", result=BOOL)
