"""Keeping a cache between turns, and finding how much of it a new prompt can use exactly."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from zoo.inputs.prompt import Prompt
from zoo.models.cache import Cache


@dataclasses.dataclass(frozen=True, eq=False)
class Snapshot:
    """The recurrent layers' states after `length` tokens. Keys and values can be trimmed, but these cannot."""

    length: int
    states: list[jax.Array]


def has_recurrent_state(cache: Cache) -> bool:
    return None in cache.token_axes


def take_snapshot(cache: Cache, length: int) -> Snapshot:
    return Snapshot(length, _copy(cache.arrays(recurrent=True)))


def usable_length(known: np.ndarray, prompt: Prompt) -> int:
    """How many leading tokens of the prompt are among the `known` fingerprints, and may be skipped."""
    fingerprints = prompt.fingerprints()
    # The last token must run to give logits, and the rest must not begin inside a picture.
    size = min(len(known), len(prompt) - 1)
    different = np.flatnonzero((known[:size] != fingerprints[:size]).any(axis=1))
    length = int(different[0]) if len(different) else size
    while length and fingerprints[length, 0] < 0:
        length -= 1
    return length


@dataclasses.dataclass(frozen=True, eq=False)
class KeptCache:
    """A one-row cache, with the fingerprints of its leading tokens."""

    cache: Cache
    fingerprints: np.ndarray
    snapshot: Snapshot | None

    @classmethod
    def after(cls, prompt: Prompt, new_ids: list[int], cache: Cache, snapshot: Snapshot | None) -> "KeptCache":
        positions = prompt.advance + np.arange(len(new_ids))
        known = np.concatenate([prompt.fingerprints(), np.column_stack([new_ids, *[positions] * 3])])
        return cls(cache, known[: int(np.asarray(cache.lengths)[0])], snapshot)

    def rewound_for(self, prompt: Prompt) -> tuple[Cache | None, int]:
        """The cache taken back to the longest usable beginning of `prompt`, and that beginning's length."""
        length = usable_length(self.fingerprints, prompt)
        cache = self.cache
        if has_recurrent_state(self.cache) and length != np.asarray(self.cache.lengths)[0]:
            if self.snapshot is None or self.snapshot.length > length:
                return None, 0
            length = self.snapshot.length
            cache = cache.with_arrays(self.snapshot.states, recurrent=True)
        lengths, offsets = jax.device_put(tuple(np.array([[length], [prompt.position_at(length) - length]], np.int32)))
        return dataclasses.replace(cache, lengths=lengths, position_offsets=offsets), length


_copy = jax.jit(lambda tree: jax.tree.map(jnp.copy, tree))
