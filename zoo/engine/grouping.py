"""Which of the waiting prompts are prefilled together, and what they share that is computed before them."""

import collections
import dataclasses
from collections.abc import Sequence

import numpy as np

from zoo.engine import room as shapes
from zoo.engine.batch import Batch
from zoo.engine.pools import Pools
from zoo.engine.prefixes import Hit, Prefixes, common_length
from zoo.engine.request import Request
from zoo.engine.room import Room
from zoo.engine.runner import Runner
from zoo.inputs.buckets import capacity_bucket, chunk_sizes, default_chunk, power_of_two
from zoo.models.cache import reversible_length

# How far into the queue a request's companions are looked for.
_LOOKAHEAD = 256
_GROUPS_BEFORE_COMPILING = 16


@dataclasses.dataclass(frozen=True)
class Grouping:
    """A `hit` is that of the first request in the queue."""

    runner: Runner
    room: Room
    pools: Pools
    prefixes: Prefixes
    remembering: bool
    # The lengths that have been used, and how many groups of each other length have been padded to one of them.
    used: set[int] = dataclasses.field(default_factory=set)
    groups: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)

    def hit_for(self, waiting: Sequence[Request]) -> Hit:
        """A group goes on from one place. In a server, a few tokens that only some prompts share would split it."""
        first = waiting[0]
        hit = Hit() if first.gang else self.prefixes.find(lambda: first.contents)
        if not self.pools.serving or hit.prefix is None or not hit.prefix.reversible:
            return hit
        shared = (common_length(other.prompt.contents, first.contents) for other in waiting[1:_LOOKAHEAD])
        length = min([hit.length, *(length for length in shared if length > hit.length - shapes.shortest_stem())])
        return hit._replace(length=length) if length else Hit(common=hit.common)

    def stem_length(self, waiting: Sequence[Request], hit: Hit) -> int:
        """How much of the first prompt to compute by itself and keep, because others will go on from there, or 0."""
        first, others = waiting[0], [other for other in waiting[1:_LOOKAHEAD] if not other.gang]
        if first.gang or first.token_ids or not (others or self.remembering):
            return 0
        contents, least = first.contents, hit.length + shapes.shortest_stem()
        shared = sorted((common_length(other.prompt.contents, contents) for other in others), reverse=True)
        # The fork that saves the most. Replies to one prompt share it however short it is.
        forks = [
            (count * (length - hit.length), length)
            for count, length in enumerate(shared, 1)
            if length >= least or hit.length < length == len(contents)
        ]
        lengths = [max(forks)[1]] if forks else []
        if self.remembering and len(contents) + first.budget > reversible_length(self.runner.config.decoder):
            lengths += [hit.common] if hit.common >= least else []
            lengths += [] if others else _marks(first, hit.length)
        length = min((length for length in lengths if length > max(first.stem_length, hit.length)), default=0)
        shape = 1, shapes.lone_capacity(self.runner, length)
        fits = self.room.spare([*self.pools.shapes, shape, shape], power_of_two(first.pixels)) >= 0
        return length if fits and self.room.cache_bytes(shape) < self.room.for_prefixes else 0

    def companions(
        self, waiting: Sequence[Request], hit: Hit, home: Batch, expected: int
    ) -> tuple[list[Request], shapes.Shape, list[int]]:
        """Those that are prefilled with the first, the shape of their cache, and the sizes of their chunks."""
        first = waiting[0]
        alike = [other for other in waiting[:_LOOKAHEAD] if other.lane is first.lane]
        if first.gang and len(home.rows) > 1:
            alike = [other for other in waiting if other.gang is first.gang]
            longest = max(other.length for other in alike)
            return alike, home.shape, chunk_sizes(longest, default_chunk(len(home.rows)))
        is_alone = len(alike) == 1 and not expected and (first.watched or not self.pools.requests)
        if self.pools.serving:
            is_alone = not any(self._goes_on_from(hit, other) for other in alike[1:])
        if len(home.rows) == 1 or is_alone:
            lone = home.capacity if len(home.rows) == 1 else shapes.lone_capacity(self.runner, first.length)
            return [first], (1, lone), shapes.lone_chunks(first.length - hit.length)

        def length_of(request: Request) -> int:
            return shapes.group_length(max(request.length - hit.length, 0))

        # The shapes follow from the first alone, so that a job compiles the same programs however it unfolds.
        length, longest = length_of(first), max(map(length_of, alike))
        all_fit = not expected and longest * power_of_two(len(alike)) <= default_chunk(1)
        if length and (all_fit or (not self.used and longest <= min(2 * length, default_chunk(1)))):
            length = longest
        length = self._length_in_use(length)
        size, capacity = shapes.group_size(length, len(home.rows)), capacity_bucket(hit.length + length)
        size = min(size, shapes.served_group_size(len(home.rows))) if self.pools.serving else size
        while size > 1 and self.room.spare([*self.pools.shapes, (size, capacity)], power_of_two(first.pixels)) < 0:
            size //= 2
        chosen = [first]
        for other in sorted(alike[1:], key=length_of, reverse=True):
            if len(chosen) < size and (0 < length_of(other) <= length or length_of(other) == length):
                chosen += [other] if self._goes_on_from(hit, other) else []
        length = length if length <= default_chunk(1) else first.length - hit.length
        return chosen, (size, capacity), chunk_sizes(length, default_chunk(size))

    def _length_in_use(self, length: int) -> int:
        """Another length is another program, so a somewhat longer one that has been used serves for a while."""
        longer = [other for other in self.used if length < other <= min(2 * length, default_chunk(1))]
        if longer and length not in self.used and self.groups[length] < _GROUPS_BEFORE_COMPILING:
            self.groups[length] += 1
            return min(longer)
        self.used.add(length)
        return length

    def _goes_on_from(self, hit: Hit, request: Request) -> bool:
        """Whether it can, and has no much better place to go on from."""
        best = self.prefixes.find(lambda: request.contents)
        if hit.prefix is None:
            return best.length < shapes.shortest_stem()
        reaches = common_length(hit.prefix.contents[: hit.length], request.contents) == hit.length <= best.length
        snapshot = hit.prefix.snapshots.get(hit.length)
        has_logits = request.length > hit.length or (snapshot is not None and snapshot.logits is not None)
        return reaches and has_logits and best.length < hit.length + shapes.shortest_stem()


def _marks(request: Request, known: int) -> Sequence[int]:
    """Where the next prompt is likely to leave this one: after one of its last turns, or at its end."""
    if request.marks is not None:
        return request.marks
    turns = np.flatnonzero(np.isin(request.prompt.token_ids, request.settings.eos_token_ids)) + 1
    ends = (common_length(request.contents[:end], request.contents) for end in turns[-2:].tolist())
    return [*(end for end in ends if end >= known + shapes.shortest_stem()), len(request.prompt)]
