"""Codes of a few bits with a scale for each group: the one layout that GGUF, AWQ, GPTQ and FP4 weights are held in.

    weight = (level of the code - zero) * scale * factor + minimum * its factor

Each kind has some of these terms. A `Format`'s group of values shares the floats, scale and minimum. Within it, each
run may have factors of one byte. A row's `values` are its codes in bit planes, and then those bytes.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from zoo.layers.quantized import WEIGHT_FORMATS, Quantized, WeightFormat

_PLANES = {2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
IQ3_MAGNITUDES = (1, 3, 5, 7, 9, 11, 13, 15.5)


class Terms(NamedTuple):
    """Each is [..., rows, n], with one n for each value, run or group."""

    codes: Any
    scales: Any
    minimums: Any = None
    factors: Any = None
    minimum_factors: Any = None
    zeros: Any = None


class Parts(NamedTuple):
    """A value is (its level - zero) * step + minimum. Planes are [..., runs, bytes], and the rest [..., runs, 1]."""

    planes: list[jax.Array]
    zeros: Any
    steps: jax.Array
    minimums: jax.Array | None


@dataclasses.dataclass(frozen=True)
class Packed(WeightFormat):
    """A code's level is itself, or its entry in `table`. A `zero` of None is stored with each group."""

    bits: int
    zero: int | None = 0
    table: tuple[float, ...] | None = None
    run: int | None = None
    has_minimums: bool = False
    scale_type: Any = jnp.float16
    factor_type: Any = jnp.int8

    def row_layout(self, columns: int, group: int | None) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
        count, size = self.runs(columns, group)
        values = count * (size * self.bits // 8 + len(self.byte_terms))
        scales = math.ceil(columns / (group or columns)), *([2] if self.has_minimums else [])
        return jax.ShapeDtypeStruct((values,), jnp.uint8), jax.ShapeDtypeStruct(scales, self.scale_type)

    def pack(self, terms: Terms, group: int | None) -> tuple[Any, Any]:
        """The values and scales, in NumPy if the terms are."""
        xp, (*rows, columns) = terms.codes.__array_namespace__(), terms.codes.shape
        count, size = self.runs(columns, group)
        codes = xp.pad(terms.codes, [(0, 0)] * len(rows) + [(0, count * size - columns)]).astype(np.uint8)
        parts: list[Any] = []
        for width in self.planes:
            fields = (codes & (2**width - 1)).reshape(*rows, count, 8 // width, -1)
            parts.append(sum(fields[..., place, :] << place * width for place in range(8 // width)))
            codes = codes >> width
        parts += [getattr(terms, name).astype(kind).view(np.uint8) for name, kind in self.byte_terms.items()]
        scales = xp.stack([terms.scales, terms.minimums], axis=-1) if self.has_minimums else terms.scales
        return xp.concatenate([part.reshape(*rows, -1) for part in parts], axis=-1), scales.astype(self.scale_type)

    def widen(self, matrix: Quantized) -> jax.Array:
        planes, zeros, steps, minimums = self.parts(matrix)
        widths = self.planes
        codes = sum(_fields(planes[index], width) << sum(widths[:index]) for index, width in enumerate(widths))
        wide = (self.levels(codes) - zeros) * steps
        return (wide if minimums is None else wide + minimums).reshape(*matrix.shape[:-1], -1)

    def parts(self, matrix: Quantized) -> Parts:
        rows, group = matrix.shape[:-1], matrix.format.group
        (count, size), planes = self.runs(matrix.columns, group), len(self.planes)
        sizes = [count * size * width // 8 for width in self.planes] + [count] * len(self.byte_terms)
        parts = [part.reshape(*rows, count, -1) for part in jnp.split(matrix.values, np.cumsum(sizes)[:-1], axis=-1)]
        small = {
            name: lax.bitcast_convert_type(part, kind).astype(jnp.float32)
            for (name, kind), part in zip(self.byte_terms.items(), parts[planes:], strict=True)
        }
        floats = matrix.scales.astype(jnp.float32).reshape(*rows, -1, 1 + self.has_minimums)

        def for_each_run(index: int, factors: str) -> jax.Array:
            repeated = jnp.repeat(floats[..., index], group // size if group else count, axis=-1)
            return repeated[..., :count, None] * small.get(factors, 1)

        minimums = for_each_run(1, "minimum_factors") if self.has_minimums else None
        return Parts(parts[:planes], small.get("zeros", self.zero or 0), for_each_run(0, "factors"), minimums)

    def levels(self, codes: Any) -> jax.Array:
        return jnp.asarray(codes, jnp.float32) if self.table is None else _looked_up(self.table, codes)

    def runs(self, columns: int, group: int | None) -> tuple[int, int]:
        """How many a row has, and their length. A kind with no factors has one in each group."""
        size = self.run or group or columns + -columns % 8
        return math.ceil(columns / size), size

    @property
    def planes(self) -> tuple[int, ...]:
        """The bits of a code in each, from the lowest."""
        return _PLANES[self.bits]

    @property
    def byte_terms(self) -> dict[str, Any]:
        factors = ("factors", "minimum_factors")[: 1 + self.has_minimums] if self.run else ()
        return dict.fromkeys(factors, self.factor_type) | ({"zeros": jnp.uint8} if self.zero is None else {})


def is_packed(kind: str) -> bool:
    return isinstance(WEIGHT_FORMATS.get(kind), Packed)


def _fields(plane: jax.Array, width: int) -> jax.Array:
    """[..., bytes] -> [..., codes]: every byte's lowest field, then every byte's next."""
    shifts = jnp.arange(0, 8, width, dtype=jnp.uint8)[:, None]
    return (plane[..., None, :] >> shifts & (2**width - 1)).reshape(*plane.shape[:-1], -1)


def _looked_up(table: tuple[float, ...], codes: Any) -> jax.Array:
    """By selects, which fuse into the product where a gather would not."""
    if len(table) == 1:
        return jnp.float32(table[0])
    half = len(table) // 2
    return jnp.where(codes & half, _looked_up(table[half:], codes), _looked_up(table[:half], codes))


def _signed(magnitudes: tuple[float, ...]) -> tuple[float, ...]:
    return (*magnitudes, *(-magnitude for magnitude in magnitudes))


WEIGHT_FORMATS.update(
    q4_0=Packed(4, zero=8),
    q5_0=Packed(5, zero=16),
    q8_0=Packed(8, zero=128),
    q4_1=Packed(4, has_minimums=True),
    q5_1=Packed(5, has_minimums=True),
    q2_k=Packed(2, run=16, has_minimums=True),
    q3_k=Packed(3, zero=4, run=16),
    q4_k=Packed(4, run=32, has_minimums=True),
    q5_k=Packed(5, run=32, has_minimums=True),
    q6_k=Packed(6, zero=32, run=16),
    iq4_nl=Packed(4, table=_IQ4),
    iq4_xs=Packed(4, table=_IQ4, run=32),
    iq3_xxs=Packed(4, table=_signed(IQ3_MAGNITUDES), run=32),
    mxfp4=Packed(4, table=_signed(_E2M1), scale_type=jnp.bfloat16),
    nvfp4=Packed(4, table=_signed(_E2M1), run=16, scale_type=jnp.float32, factor_type=jnp.float8_e4m3fn),
    # Publishers' scales are float16 or bfloat16, and only float32 holds both.
    **{f"sint{bits}": Packed(bits, zero=2 ** (bits - 1), scale_type=jnp.float32) for bits in (2, 4, 8)},
    **{f"uint{bits}": Packed(bits, zero=None, scale_type=jnp.float32) for bits in (2, 4, 8)},
)
