"""Which experts a cache holds. Written for numpy and JAX alike, since the host or the device may be in charge."""

from typing import Any, NamedTuple

import numpy as np

from zoo.layers.experts import NO_EXPERT


class Directory(NamedTuple):
    """`owners` and `last_used` are [slots]. The counts are of experts, once for each time that they are wanted."""

    owners: Any
    last_used: Any
    hits: Any
    misses: Any

    @classmethod
    def empty(cls, slots: int) -> "Directory":
        return cls(np.full(slots, NO_EXPERT, np.int32), np.zeros(slots, np.uint32), np.uint32(0), np.uint32(0))


class Admission(NamedTuple):
    """The first `arrivals` of `oldest` [slots] are to be filled with their new owners.

    `slot_of` [experts] is `NO_EXPERT` for all but those admitted, and `waiting` [experts] marks those left out.
    """

    directory: Directory
    oldest: Any
    arrivals: Any
    slot_of: Any
    waiting: Any

    def slots(self, ids: Any) -> Any:
        xp = self.slot_of.__array_namespace__()
        return xp.where(ids < len(self.slot_of), self.slot_of[xp.minimum(ids, len(self.slot_of) - 1)], NO_EXPERT)


def admit(directory: Directory, wanted: Any) -> Admission:
    """As many of the `wanted` [experts] as fit, those that are there first, in place of the least recently used."""
    xp, (owners, last_used, hits, misses) = wanted.__array_namespace__(), directory
    experts, now = xp.arange(len(wanted)), last_used.max() + 1
    found = (owners[:, None] == experts) & wanted
    present, absent = found.any(axis=0), wanted & ~found.any(axis=0)
    last_used = xp.where(found.any(axis=1), now, last_used)
    oldest, turn = xp.argsort(last_used, stable=True), xp.cumsum(absent) - 1
    arriving = absent & (turn < len(owners) - present.sum())
    slot_of = xp.where(arriving, oldest[turn % len(owners)], xp.where(present, found.argmax(axis=0), NO_EXPERT))
    taken = xp.arange(len(owners))[:, None] == slot_of
    directory = Directory(
        xp.where(taken.any(axis=1), taken.argmax(axis=1), owners).astype(np.int32),
        xp.where(taken.any(axis=1), now, last_used),
        hits + present.sum(dtype=np.uint32),
        misses + arriving.sum(dtype=np.uint32),
    )
    return Admission(directory, oldest, arriving.sum(), slot_of.astype(np.int32), absent & ~arriving)
