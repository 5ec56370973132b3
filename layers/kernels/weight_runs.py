"""Reading a matrix of any format in runs of about 16 bytes, and widening them in registers."""

import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp

from zoo.layers.kernels.threads import kernel
from zoo.layers.kernels.threads.kernel import WARP, Place, Thread
from zoo.layers.packed import Packed, is_packed
from zoo.layers.quantized import WEIGHT_FORMATS, Quantized

_COLUMNS, _PACKED_COLUMNS = {"int8": 16, "fp8": 16, "int4": 32}, 32
_WARPS = 8


def run_columns(matrix: Any) -> int:
    """How many columns a run holds."""
    return _COLUMNS.get(matrix.format.kind, _PACKED_COLUMNS) if isinstance(matrix, Quantized) else 8


def readable(matrix: Any) -> bool:
    """Whether these kernels know its format, and each run has one scale."""
    if not isinstance(matrix, Quantized):
        return isinstance(matrix, jax.Array)
    kind, group = matrix.format.kind, matrix.format.group
    if (packed := _packing(matrix)) is None:
        return kind in _COLUMNS and (group is None or (group == 32 if kind == "int4" else group % 16 == 0))
    count, size = packed.runs(matrix.columns, group)
    whole = count * size == matrix.columns and (group or size) % _PACKED_COLUMNS == 0
    in_words = size * min(packed.planes) % 32 == 0 and matrix.values.shape[-1] % 4 == 0
    is_linear = packed.table is None and packed.factor_type == jnp.int8 and type(packed).widen is Packed.widen
    return is_linear and whole and in_words and (size <= _PACKED_COLUMNS or len(packed.planes) == 1)


def place_in(dense_row: Place, matrix: Any, run: Any, further: int, eight: Any) -> Place:
    """Where the numbers from `8 * eight` on of run `run + further` belong in a row of all the columns."""
    columns, packed = run_columns(matrix), _packing(matrix)
    size = packed.runs(matrix.columns, matrix.format.group)[1] if packed else columns
    if size <= columns:
        return dense_row + run * columns + further * columns + eight * 8
    # The fields of a byte lie far apart in a long group.
    span, per_group, run = 4 * packed.bits, size // columns, run + further
    first = dense_row + (run // per_group * size + run % per_group * span)
    return first + (eight * 8 // span * span * per_group + eight * 8 % span)


class Row:
    """Row `index` of a matrix whose leaves are places."""

    def __init__(self, thread: Thread, matrix: Any, index: tuple[Any, ...]) -> None:
        self._thread, self._matrix, self._packed = thread, matrix, _packing(matrix)
        self._format = matrix.format if isinstance(matrix, Quantized) else None
        self._values: Place = (matrix.values if self._format else matrix)[index]
        self._scales: Any = matrix.scales[index] if self._format else None

    def common_scale(self) -> Any:
        """The factor that `widen` leaves out, if any. int8 levels are exact in 16 bits, so their scale comes last."""
        return self._scales.get() if self._format and self._format.group is None and not self._packed else None

    def fetch(self, run: Any, further: int = 0) -> tuple[Any, Any]:
        """The words and the scale of run `run + further`."""
        if self._packed:
            return self._fetch_packed(self._packed, run, further)
        per_run = 16 // self._values.dtype.itemsize
        words = (self._values + run * per_run + further * per_run).words(once=True)
        if self._format is None or self._format.group is None:
            return words, None
        return words, self._scales[(run + further) // (self._format.group // _COLUMNS[self._format.kind])].get()

    def widen(self, words: Any, scale: Any, factor: Any = None) -> list[Any]:
        """What `fetch` gave, as pairs in the model's type. `factor` is the row's `common_scale`."""
        if self._format is None:
            return words
        if self._format.kind == "int4":
            return _int4(self._thread, words, scale, self._matrix.dtype)
        if self._packed:
            numbers = _unpacked(self._thread, self._packed, words, *scale)
        else:
            numbers = {"int8": _int8, "fp8": _fp8}[self._format.kind](self._thread, words, scale)
        numbers = numbers if factor is None else [number * factor for number in numbers]
        return [self._thread.pair(*numbers[at : at + 2], self._matrix.dtype) for at in range(0, len(numbers), 2)]

    def _fetch_packed(self, packed: Packed, run: Any, further: int) -> tuple[Any, Any]:
        """The words of each plane, and then the floats and a word for each term of one byte."""
        columns, group = self._matrix.columns, self._matrix.format.group
        (count, size), planes, start = packed.runs(columns, group), [], 0
        for width in packed.planes:
            length, aligned = 4 * width, math.gcd(4 * width, 16, start, self._values.shape[0])
            place = self._values + run * length + (start + further * length)
            pieces = ((place + at).words(aligned, once=aligned == length) for at in range(0, length, aligned))
            planes.append(list(itertools.chain(*pieces)))
            start += columns * width // 8
        column = (run + further) * _PACKED_COLUMNS
        small = {
            name: (self._values + column // size + (start + index * count)).words(max(_PACKED_COLUMNS // size, 1))[0]
            for index, name in enumerate(packed.byte_terms)
        }
        return planes, (self._scales[column // (group or columns)].load(1 + packed.has_minimums), small)


def can_widen(x: jax.Array, matrix: Any) -> bool:
    """For a product with activations `x`."""
    suits = isinstance(matrix, Quantized) and matrix.dtype == x.dtype and readable(matrix)
    return suits and matrix.columns % run_columns(matrix) == 0 and kernel.available(x, matrix)


@jax.jit
def widened(matrix: Quantized) -> jax.Array:
    """As `dense`. With many tokens, storing the wide matrix costs less than widening it for each tile of them."""
    rows, runs = math.prod(matrix.shape[:-1]), matrix.columns // run_columns(matrix)
    flat = jax.tree.map(lambda leaf: leaf.reshape(rows, *leaf.shape[len(matrix.shape) - 1 :]), matrix)
    threads, eights = _WARPS * WARP, run_columns(matrix) // 8

    def widen_matrix(thread: Thread, matrix: Any, _: Any, wide: Any, staged: Any) -> None:
        def run_of(member: Any) -> tuple[Any, Any]:
            index = thread.least(thread.block * threads + member, rows * runs - 1)
            return index // runs, index % runs

        index, run = run_of(thread.index)
        row = Row(thread, matrix, (index,))
        pairs = row.widen(*row.fetch(run), row.common_scale())
        for eight in range(eights):
            staged[thread.index, eight].store_words(pairs[4 * eight : 4 * eight + 4])
        # By way of shared memory, so that neighbouring threads write neighbouring bytes.
        thread.barrier()
        for start in range(0, threads, threads // eights):
            member, part = start + thread.index // eights, thread.index % eights
            index, run = run_of(member)
            place_in(wide[index], matrix, run, 0, part).store_words(staged[member, part].words())

    wide, _ = kernel.launch(
        widen_matrix,
        blocks=math.ceil(rows * runs / threads),
        warps=_WARPS,
        inputs=flat,
        outputs=jax.ShapeDtypeStruct(flat.shape, matrix.dtype),
        # A spare place sends neighbours' stores to different banks.
        shared=jax.ShapeDtypeStruct((threads, eights + 1, 8), matrix.dtype),
    )
    return wide.reshape(matrix.shape)


def _packing(matrix: Any) -> Any:
    kind = matrix.format.kind if isinstance(matrix, Quantized) else ""
    return WEIGHT_FORMATS[kind] if is_packed(kind) else None


def _int8(thread: Thread, words: list[Any], _: None) -> list[Any]:
    # A GPU converts integers slowly, so each byte is written into the mantissa of 2**23.
    unsigned = [word ^ ~0x7F7F7F7F for word in words]
    return [_raised(thread, word, byte, 23) - (2.0**23 + 128) for word in unsigned for byte in range(4)]


def _int4(thread: Thread, words: list[Any], scale: Any, dtype: jnp.dtype) -> list[Any]:
    """As pairs, which saves a third of the instructions. Each code is written into the mantissa of a power of two.

    A scale has 8 bits, so only the result is rounded. In float16, a scale below 2**-17 is rounded too.
    """
    power = 2.0 ** jnp.finfo(dtype).nmant
    base, origin, scales = (thread.pair(number, number, dtype) for number in (power, power + 8, scale))
    halves = [word >> shift & 0x0F0F0F0F for shift in (0, 4) for word in words]
    raised = [thread.pick_bytes(word, base, selector) for word in halves for selector in (0x5150, 0x5352)]
    return [thread.on_pairs("mul", thread.on_pairs("sub", pair, origin, dtype), scales, dtype) for pair in raised]


def _fp8(thread: Thread, words: list[Any], scale: Any) -> list[Any]:
    pairs = [pair for word in words for pair in thread.widen_fp8(word)]
    return [number * scale for pair in pairs for number in thread.unpair(pair, jnp.dtype(jnp.float16))]


def _unpacked(thread: Thread, packed: Packed, planes: list[Any], floats: list[Any], small: dict[str, Any]) -> list[Any]:
    size, power, numbers = min(packed.run or _PACKED_COLUMNS, _PACKED_COLUMNS), 7 if packed.bits < 8 else 15, []

    def term(name: str, part: int) -> Any:
        flip = 0 if name == "zeros" else 0x8080
        return _raised(thread, small[name] ^ flip, part, 23) - (2.0**23 + (flip & 0x80))

    for part in range(_PACKED_COLUMNS // size):
        factored = (one * term(name, part) for one, name in zip(floats, packed.byte_terms, strict=False))
        step, *minimum = factored if packed.run else floats
        zero = term("zeros", part) if packed.zero is None else float(packed.zero)
        origin = kernel.added([step * (0.0 - zero - 2.0**power), *minimum])
        for column in range(0, size, 4):
            codes = _four_codes(packed.planes, planes, size, part, column)
            numbers += [_raised(thread, codes, byte, power) * step + origin for byte in range(4)]
    return numbers


def _four_codes(widths: tuple[int, ...], planes: list[Any], size: int, part: int, column: int) -> Any:
    """A byte for each, from `column` on in this `part` of the words, which holds `size` codes."""
    fields = []
    for index, (width, words) in enumerate(zip(widths, planes, strict=True)):
        length, place = size * width // 8, sum(widths[:index])
        word, shift = words[(part * length + column % length) // 4], column // length * width - place
        moved = word >> shift if shift >= 0 else word << -shift
        fields.append(word if width == 8 else moved & 0x01010101 * (2**width - 1 << place))
    return functools.reduce(lambda low, high: low | high, fields)


def _raised(thread: Thread, word: Any, byte: int, power: int) -> Any:
    """The float 2**power plus one of the word's bytes, for a power of 7, 15 or 23."""
    selector = {7: 0x7044 | byte << 8, 15: 0x7404 | byte << 4, 23: 0x7440 | byte}[power]
    return thread.as_float(thread.pick_bytes(word, 127 + power << 23, selector))
