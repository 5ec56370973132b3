"""`Inputs`: a batch of prompts as arrays, which is what the steps take."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from zoo.errors import InputError
from zoo.inputs.prompt import Piece, Prompt


class PlacedPicture(NamedTuple):
    """Its features take the place of as many `tokens` of one row, from `start`."""

    patches: Piece
    row: Any
    start: Any
    tokens: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Inputs:
    """A pytree of NumPy or JAX arrays. Positions count from wherever the cache has got to, and move it by `advance`."""

    token_ids: Any  # [batch, length]
    valid: Any  # [batch, length]; padding may lie anywhere
    positions: Any  # [3, batch, length]: time, height, width
    advance: Any  # [batch]
    pictures: tuple[PlacedPicture, ...] = ()

    @classmethod
    def from_token_ids(cls, token_ids: Any, valid: Any = None) -> "Inputs":
        """Text from ids [batch, length] or [length], with an optional mask of the real ones."""
        token_ids = as_token_ids(token_ids)
        if token_ids.ndim not in (1, 2) or not token_ids.size:
            raise InputError(f"token ids must be [batch, length] and not empty, but are {list(token_ids.shape)}")
        xp = jnp if is_traced(token_ids, valid) else np
        valid = xp.ones(token_ids.shape, bool) if valid is None else xp.asarray(valid).astype(bool)
        if valid.shape != token_ids.shape:
            raise InputError(f"the mask is {list(valid.shape)}, but the token ids are {list(token_ids.shape)}")
        token_ids, valid = xp.atleast_2d(token_ids), xp.atleast_2d(valid)
        counted = xp.cumsum(valid, axis=1, dtype=np.int32)
        return cls(token_ids, valid, xp.stack([counted - 1] * 3), counted[:, -1])

    @classmethod
    def from_prompts(cls, prompts: Sequence[Prompt | None]) -> "Inputs":
        """Padded on the right. None makes a row of padding."""
        shape = (len(prompts), max(len(prompt) for prompt in prompts if prompt is not None))
        token_ids, valid = np.zeros(shape, np.int32), np.zeros(shape, bool)
        positions, advance = np.zeros((3, *shape), np.int32), np.zeros(len(prompts), np.int32)
        pictures = []
        for row, prompt in enumerate(prompts):
            if prompt is not None:
                real = slice(len(prompt))
                token_ids[row, real], valid[row, real] = prompt.token_ids, True
                positions[:, row, real], advance[row] = prompt.positions, prompt.advance
                pictures += [PlacedPicture(p.patches, row, p.start, p.tokens) for p in prompt.pictures]
        return cls(token_ids, valid, positions, advance, tuple(pictures))

    def columns(self, start: int, size: int) -> tuple[Any, Any, Any]:
        """`size` columns of the ids, the mask and the positions, padded where they run out."""

        def cut(array: Any) -> Any:
            xp = jnp if is_traced(array) else np
            part = xp.asarray(array)[..., start : start + size]
            padding = xp.zeros((*part.shape[:-1], size - part.shape[-1]), part.dtype)
            return xp.concatenate([part, padding], axis=-1)

        return cut(self.token_ids), cut(self.valid), cut(self.positions)

    def __repr__(self) -> str:
        return f"Inputs(token_ids={list(np.shape(self.token_ids))}, pictures={len(self.pictures)})"


def is_traced(*trees: Any) -> bool:
    """Whether any value is inside a caller's `jit`, `scan`, `vmap` or `grad`, where it cannot be looked at."""
    return any(issubclass(kind, jax.core.Tracer) for kind in set(map(type, jax.tree.leaves(trees))))


def as_token_ids(values: Any) -> Any:
    """An integer array, on the host unless it is traced."""
    try:
        try:
            array = np.asarray(values)
        except jax.errors.TracerArrayConversionError:
            array = jnp.asarray(values)  # type: ignore[assignment]
    except (ValueError, TypeError):
        raise InputError("token ids must form a rectangular array; pad the rows and pass a mask") from None
    if array.size and not jnp.issubdtype(array.dtype, jnp.integer):
        raise InputError(f"token ids must be integers, not {array.dtype} values")
    return array


def check_token_ids(token_ids: Any, vocab_size: int, valid: Any = True) -> None:
    if is_traced(token_ids, valid):
        return
    token_ids = np.asarray(token_ids)
    outside = token_ids[((token_ids < 0) | (token_ids >= vocab_size)) & np.asarray(valid)]
    if outside.size:
        raise InputError(f"token id {outside[0]} is outside the vocabulary, 0 to {vocab_size - 1}")
