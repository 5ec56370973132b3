"""What earlier prompts left on the device: caches to go on from, and the features of their pictures.

A store belongs to one engine, and so to one set of weights. Requests that record or edit values pass it by.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from zoo.engine.runner import Runner
from zoo.inputs.prompt import Prompt
from zoo.memory.footprint import device_bytes
from zoo.models.cache import Cache, gather_rows, reversible_length

_MOST_SNAPSHOTS, _PICTURES_PER_PREFIX = 4, 8


class Snapshot(NamedTuple):
    """A cache's `irreversible` arrays after some token, and that token's logits [1, vocab] if they were kept."""

    arrays: list[jax.Array]
    logits: jax.Array | None


@dataclasses.dataclass(eq=False)
class Prefix:
    """A cache of one row, with the `contents` of its leading tokens, and snapshots by their length.

    If it is `reversible`, it can be taken back to any token without a snapshot.
    """

    contents: np.ndarray
    cache: Cache
    reversible: bool
    snapshots: dict[int, Snapshot]

    @functools.cached_property
    def sizes(self) -> dict[int, int]:
        """The bytes of each of its parts, by the id of the part's first array, since prefixes share snapshots."""
        irreversible = self.cache.irreversible
        apart = set(map(id, irreversible))
        shared = [irreversible, *(jax.tree.leaves(part) for snapshot in self.snapshots.values() for part in snapshot)]
        own = device_bytes([array for array in jax.tree.leaves(self.cache) if id(array) not in apart])
        return {id(self): own} | {id(arrays[0]): device_bytes(arrays) for arrays in shared if arrays}


class Hit(NamedTuple):
    """`length` tokens of a prompt can come from `prefix`. Some prefix has `common` tokens in common with it."""

    prefix: Prefix | None = None
    length: int = 0
    common: int = 0


def common_length(known: np.ndarray, contents: np.ndarray) -> int:
    """How many leading tokens the two share, short of any picture that `contents` would be left in."""
    size = min(len(known), len(contents))
    first_unlike = (known[:size] != contents[:size]).tobytes().find(1)
    length = size if first_unlike < 0 else first_unlike // contents.shape[1]
    while 0 < length < len(contents) and contents[length, 0] < 0:
        length -= 1
    return length


class Prefixes:
    """At most `most` of them. The one that was used last comes last.

    A store of one gives its cache up to the next prompt, which will take its place anyway.
    """

    def __init__(self, runner: Runner, most: int, feature_bytes: int = 0) -> None:
        self._runner, self._most = runner, most
        self._held: list[Prefix] = []
        # What is left of a prefix that was given up: its contents and its snapshots.
        self._given_up: list[tuple[np.ndarray, dict[int, Snapshot]]] = []
        self._features: collections.OrderedDict[int, jax.Array] = collections.OrderedDict()
        self._sizes: dict[int, int] = {}
        self.feature_bytes = feature_bytes

    @property
    def bytes(self) -> int:
        return _bytes_of(self._held) + sum(self._sizes.values())

    @property
    def newest(self) -> Prefix:
        return self._held[-1]

    @property
    def newest_bytes(self) -> int:
        return _bytes_of(self._held[-1:])

    def find(self, contents_of: Callable[[], np.ndarray]) -> Hit:
        """The longest beginning that can be skipped. The contents are asked for only if there is anything to find."""
        best, contents = Hit(), contents_of() if self._held else np.zeros(0)
        for prefix in reversed(self._held):
            common = common_length(prefix.contents, contents)
            # The last token has to run unless its logits are known.
            cut = common if common < len(contents) else common_length(contents[:-1], contents)
            usable = [
                length
                for length, snapshot in prefix.snapshots.items()
                if length <= cut or (length == common and snapshot.logits is not None)
            ]
            if (length := max([cut * prefix.reversible, *usable])) > best.length:
                best = Hit(prefix, length, best.common)
            best = best._replace(common=max(best.common, common))
        return best

    def resume(self, hit: Hit, prompt: Prompt, batch: int, capacity: int) -> tuple[Cache, jax.Array | None]:
        """A new cache in which every row holds the hit, and the logits that follow it if they are known."""
        if self._most == 1 and self._held:
            self._given_up, self._held = [(held.contents, held.snapshots) for held in self._held], []
        if (prefix := hit.prefix) is None:
            return self._runner.empty_cache(batch, capacity), None
        self._held.sort(key=lambda held: held is prefix)
        cache, snapshot = prefix.cache, prefix.snapshots.get(hit.length)
        cache = cache.with_irreversible(snapshot.arrays) if snapshot else cache
        lengths, offsets = np.array([[hit.length], [prompt.position_at(hit.length) - hit.length]], np.int32)
        cache = dataclasses.replace(cache, lengths=lengths, position_offsets=offsets)
        kept = set(map(id, cache.irreversible))
        spent = [array for array in jax.tree.leaves(cache.layers) if self._most == 1 and id(array) not in kept]
        config, mesh = self._runner.config.decoder, self._runner.mesh
        forks = gather_rows(config, cache, np.zeros(batch, np.int32), capacity, mesh, spent)
        return forks, snapshot and snapshot.logits

    def add(self, contents: np.ndarray, cache: Cache, logits: jax.Array | None = None) -> None:
        """Keeps a cache of one row, which began with `contents`. It takes the place of those that it goes on from."""
        held = int(np.asarray(cache.lengths)[0])
        contents, snapshots = contents[:held], {}
        # The device may have run past a stop string, through tokens that the host dropped.
        if held == len(contents):
            snapshots[held] = Snapshot(cache.irreversible, logits)
        for known, earlier in [*((prefix.contents, prefix.snapshots) for prefix in self._held), *self._given_up]:
            common = common_length(known, contents)
            snapshots |= {
                length: snapshot
                for length, snapshot in earlier.items()
                if length <= common and (length not in snapshots or snapshots[length].logits is None)
            }
        others = [prefix for prefix in self._held if common_length(prefix.contents, contents) < len(prefix.contents)]
        # The first is likely to be where many prompts part, and the last few are where the next turn will.
        lengths = sorted(snapshots)
        kept = {length: snapshots[length] for length in lengths[:1] + lengths[1 - _MOST_SNAPSHOTS :]}
        reversible = held <= reversible_length(self._runner.config.decoder)
        self._held, self._given_up = [*others, Prefix(contents, cache, reversible, kept)][-self._most :], []

    def features(self, content: int, encode: Callable[[], jax.Array]) -> jax.Array:
        """Those of the picture with this content, which is encoded unless they are kept."""
        if content in self._features:
            self._features.move_to_end(content)
            return self._features[content]
        self._features[content] = features = encode()
        self._sizes[content] = device_bytes(features)
        self._drop_features(self.feature_bytes)
        return features

    def trim(self, limit: float) -> None:
        """Drops what was used longest ago, until at most `limit` bytes are left."""
        self._drop_features(max(limit - self.newest_bytes, 0))
        while self._held and self.bytes > limit:
            del self._held[0]

    def _drop_features(self, limit: float) -> None:
        while sum(self._sizes.values()) > limit or len(self._sizes) > _PICTURES_PER_PREFIX * self._most:
            del self._sizes[self._features.popitem(last=False)[0]]


def _bytes_of(prefixes: list[Prefix]) -> int:
    """Snapshots are shared, and count once."""
    return sum({part: size for prefix in prefixes for part, size in prefix.sizes.items()}.values())
