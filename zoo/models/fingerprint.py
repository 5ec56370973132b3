"""Short digests of weights and configs, by which a job or a training run knows that it resumes its own work.

They are stored, so what each function returns for a given value must never change.
"""

import dataclasses
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from zoo.configs.added import is_unused
from zoo.layers.weights import Params, Replacement
from zoo.models.offloaded import OffloadedExperts

# Any large odd numbers would do.
_STRIDE, _SCRAMBLE = 0x9E3779B1, 0x85EBCA6B
_HOST_BYTES_AT_ONCE = 64 * 2**20


def digest(*contents: bytes) -> str:
    whole = hashlib.blake2b(digest_size=8)
    for content in contents:
        whole.update(content)
    return whole.hexdigest()


def fingerprint(value: Any) -> str:
    """Of `params`, a config, or any nest of arrays, dataclasses and plain values.

    It is the same wherever the arrays are held. A field at its default is left out, so a class may gain fields.
    """
    return digest(
        json.dumps(_described(value), sort_keys=True, default=lambda total: np.asarray(total).item()).encode()
    )


def _described(value: Any) -> Any:
    if isinstance(value, OffloadedExperts):
        # Waiting for each bank keeps the next from being read into memory beside it.
        return {name: jax.device_get(_described(value.bank(name))) for name in value.layout}
    if isinstance(value, Replacement):
        return re.sub(r" at 0x\w+", "", repr(value.graph))
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        return _described(jax.random.key_data(value))
    if isinstance(value, jax.Array | np.ndarray):
        return [value.dtype.name, _checksum(value)]
    if isinstance(value, Mapping):
        return {str(key): _described(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return [_described(child) for child in value]
    if dataclasses.is_dataclass(value):
        fields = {field: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {
            field.name: _described(child)
            for field, child in fields.items()
            if field.default is dataclasses.MISSING or _described(child) != _described(field.default)
        }
    if isinstance(value, int | float | np.number):
        return float(value)
    return value if isinstance(value, str | None) else getattr(value, "__name__", None) or str(value)


def _checksum(array: jax.Array | np.ndarray) -> Any:
    if isinstance(array, jax.Array) or array.nbytes <= _HOST_BYTES_AT_ONCE:
        return _scrambled_sum(array, 0)
    rows = max(_HOST_BYTES_AT_ONCE * len(array) // array.nbytes, 1)
    return sum(int(_scrambled_sum(array[row : row + rows], row)) for row in range(0, len(array), rows)) % 2**32


@jax.jit
def _scrambled_sum(array: jax.Array, first_row: int) -> jax.Array:
    """Sums each element's bits, scrambled by its place. Integers add exactly, in any order and on any mesh.

    A zero adds nothing and no size enters a place, so the empty experts that pad a bank change nothing.
    """
    place = jnp.uint32(first_row)
    for axis in range(array.ndim):
        place = (place + lax.broadcasted_iota(jnp.uint32, array.shape, axis)) * jnp.uint32(_STRIDE)
        place ^= place >> 16
    term = _bits(array).astype(jnp.uint32) * (2 * place + 1)
    term = (term ^ term >> 15) * jnp.uint32(_SCRAMBLE)
    return jnp.sum(term ^ term >> 13, dtype=jnp.uint32)


def format_1_repr(config: Any) -> bytes:
    """What jobs and training runs of format 1 knew a config by."""
    return repr(_as_in_format_1(config)).encode()


class _Spelled(str):
    __repr__ = str.__str__


def _as_in_format_1(value: Any) -> Any:
    if not dataclasses.is_dataclass(value):
        return tuple(map(_as_in_format_1, value)) if type(value) is tuple else value
    names = [field.name for field in dataclasses.fields(value) if field.repr and not is_unused(value, field)]
    fields = (f"{name}={_as_in_format_1(getattr(value, name))!r}" for name in names)
    return _Spelled(f"{type(value).__qualname__}({', '.join(fields)})")


def bit_sum_fingerprint(params: Params) -> str:
    """What jobs and training runs of format 1 stored. It misses changes that cancel, as a negation's do."""
    return digest(np.array(jax.device_get(list(_bit_sums(params))), "<u4").tobytes())


def _bit_sums(weights: Any) -> Iterator[Any]:
    for leaf in jax.tree.leaves(weights, is_leaf=lambda node: isinstance(node, OffloadedExperts)):
        if isinstance(leaf, OffloadedExperts):
            for name in sorted(leaf.layout):
                yield from jax.device_get(list(_bit_sums(leaf.bank(name))))
        else:
            yield _bits(leaf).sum(dtype=np.uint32) if isinstance(leaf, np.ndarray) else _bit_sum(leaf)


@jax.jit
def _bit_sum(array: jax.Array) -> jax.Array:
    return _bits(array).sum(dtype=jnp.uint32)


def _bits(array: Any) -> Any:
    return array.view(f"uint{8 * array.itemsize}")
