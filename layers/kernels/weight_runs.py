"""Reading a matrix of any format in runs of 16 bytes, and widening them in registers."""

from typing import Any

import jax.numpy as jnp

from zoo.layers.kernels.threads.kernel import Place, Thread
from zoo.layers.quantized import Quantized

_COLUMNS = {"int8": 16, "fp8": 16, "int4": 32}


def run_columns(matrix: Any) -> int:
    """How many columns a run holds."""
    return _COLUMNS[matrix.format.kind] if isinstance(matrix, Quantized) else 8


def readable(matrix: Any) -> bool:
    """Whether these kernels know its format, and each run has one scale."""
    if isinstance(matrix, Quantized) and matrix.format.kind not in _COLUMNS:
        return False
    if not isinstance(matrix, Quantized) or matrix.format.group is None:
        return True
    return matrix.format.group == 32 if matrix.format.kind == "int4" else matrix.format.group % 16 == 0


class Row:
    """Row `index` of a matrix whose leaves are places."""

    def __init__(self, thread: Thread, matrix: Any, index: tuple[Any, ...]) -> None:
        self._thread, self._dtype = thread, matrix.dtype
        self._format = matrix.format if isinstance(matrix, Quantized) else None
        self.values: Place = (matrix.values if self._format else matrix)[index]
        self._scales: Any = matrix.scales[index] if self._format else None

    def common_scale(self) -> Any:
        """The factor that `widen` leaves out, if any. int8 levels are exact in 16 bits, so their scale comes last."""
        return self._scales.get() if self._format and self._format.group is None else None

    def fetch(self, run: Any, further: int) -> tuple[list[Any], Any]:
        """The words and the scale of run `run + further`."""
        per_run = 16 // self.values.dtype.itemsize
        words = (self.values + run * per_run + further * per_run).words(once=True)
        if self._format is None or self._format.group is None:
            return words, None
        return words, self._scales[(run + further) // (self._format.group // _COLUMNS[self._format.kind])].get()

    def widen(self, words: list[Any], scale: Any) -> list[Any]:
        """What `fetch` gave, as pairs in the model's type."""
        if self._format is None:
            return words
        numbers = {"int8": _int8, "int4": _int4, "fp8": _fp8}[self._format.kind](self._thread, words, scale)
        return [self._thread.pair(*numbers[start : start + 2], self._dtype) for start in range(0, len(numbers), 2)]


def _int8(thread: Thread, words: list[Any], _: None) -> list[Any]:
    # A GPU converts integers slowly, so each byte is written into the mantissa of 2**23.
    unsigned = [word ^ ~0x7F7F7F7F for word in words]
    raised = (thread.pick_bytes(word, 0x4B000000, 0x7440 | byte) for word in unsigned for byte in range(4))
    return [thread.as_float(word) - (2.0**23 + 128) for word in raised]


def _int4(thread: Thread, words: list[Any], scale: Any) -> list[Any]:
    # Here the mantissa is that of 128. A scale has 8 bits, so both products are exact.
    halves, origin = [word >> shift & 0x0F0F0F0F for shift in (0, 4) for word in words], scale * -136.0
    raised = (thread.pick_bytes(word, 0x43000000, 0x7044 | byte << 8) for word in halves for byte in range(4))
    return [thread.as_float(word) * scale + origin for word in raised]


def _fp8(thread: Thread, words: list[Any], scale: Any) -> list[Any]:
    pairs = [pair for word in words for pair in thread.widen_fp8(word)]
    return [number * scale for pair in pairs for number in thread.unpair(pair, jnp.dtype(jnp.float16))]
