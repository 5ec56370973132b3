"""Where running requests live. Memory and work follow them: a pool grows, shrinks, and leaves out a much longer row."""

from collections.abc import Sequence

from zoo.engine.batch import Batch
from zoo.engine.request import Gang, Request
from zoo.engine.room import Room, Shape, lone_capacity, served_slots, tail_slots
from zoo.engine.runner import Runner
from zoo.inputs.buckets import default_chunk, power_of_two

# Two pools read the weights twice, so rows whose caches hold fewer tokens than this many chunks always share one.
_CHUNKS_ALWAYS_SHARED = 16
# A smaller pool is another program, so it must have some steps to take.
_STEPS_WORTH_SHRINKING = 32


class Pools:
    """Batches that decode, with at most `most_slots` each. A server sets `serving`: its requests come one by one."""

    def __init__(self, runner: Runner, room: Room, most_slots: int) -> None:
        self.batches: list[Batch] = []
        self.serving = False
        self._runner, self._room, self._most_slots = runner, room, most_slots

    @property
    def requests(self) -> list[Request]:
        return [request for pool in self.batches for request in pool.requests]

    @property
    def shapes(self) -> list[Shape]:
        return [pool.shape for pool in self.batches]

    def home_for(self, request: Request, everyone: Sequence[Request], expected: int, set_aside: int) -> Batch | None:
        """A pool that has the request or a slot for it, and the capacity that it needs. None while memory is short.

        `everyone` is running or waiting, `expected` more are to come, and `set_aside` bytes must stay free.
        """
        own = sorted((pool for pool in self.batches if pool.lane is request.lane), key=lambda pool: pool.capacity)
        largest = max(own, key=lambda pool: len(pool.rows), default=None)
        for pool in own:
            # Short rows would keep a long row's pool alive.
            suits = pool is largest or pool.capacity <= 2 * request.capacity
            if suits and pool.capacity >= request.capacity and None in pool.rows:
                return pool
        kin, usual = _kin(request, [other for other in everyone if other.lane is request.lane])
        capacity = max(other.capacity for other in kin)
        slots = min(
            served_slots(len(kin)) if self.serving else power_of_two(len(kin) + expected * usual), self._most_slots
        )

        def serves(pool: Batch) -> bool:
            others = [other for other in pool.requests if other is not request]
            is_theirs = usual or any(other in kin for other in others) or pool.requests == [request]
            return is_theirs and all(other.capacity <= capacity for other in others)

        self.drop_empty()
        old = max((pool for pool in own if pool.requests and serves(pool)), key=lambda p: len(p.rows), default=None)
        if isinstance(gang := request.lane, Gang):
            return self._made(old, gang, power_of_two(gang.size), capacity)
        fewest = len({request, *old.requests}) if old else 1
        shapes = [pool.shape for pool in self.batches if pool is not old]
        pixels = power_of_two(max(other.pixels for other in everyone))
        while slots >= fewest:
            shape = slots, capacity if slots > 1 else lone_capacity(self._runner, capacity)
            if self._room.spare_beside_prefill(shapes, shape, pixels, self.serving) >= set_aside:
                return self._made(old, request.lane, *shape)
            slots = power_of_two(slots) // 2
        # The plan's work space is an estimate from above, and with nobody to wait for it is worth a try.
        if all(other is request for other in self.requests):
            return self._made(next(iter(self.batches), None), request.lane, 1, request.capacity, exactly=True)
        return None

    def shrink(self) -> None:
        """For when nobody waits for a slot."""
        self.drop_empty()
        for pool in self.batches:
            requests = pool.requests
            slots = next((slots for slots in tail_slots() if slots >= len(requests)), len(pool.rows))
            left = max(request.budget - len(request.token_ids) for request in requests)
            if slots < len(pool.rows) and left >= _STEPS_WORTH_SHRINKING and not isinstance(pool.lane, Gang):
                capacity = max(request.capacity for request in requests)
                lone = lone_capacity(self._runner, capacity)
                pool.resize(slots, lone if slots == 1 and lone <= len(pool.rows) * pool.capacity else pool.capacity)

    def drop_empty(self) -> None:
        self.batches = [pool for pool in self.batches if pool.requests]

    def _made(self, old: Batch | None, lane: object, slots: int, capacity: int, *, exactly: bool = False) -> Batch:
        capacity = lone_capacity(self._runner, capacity) if slots == 1 and not exactly else capacity
        if old is None:
            self.batches.append(old := Batch(self._runner, lane, slots, capacity))
        elif old.shape != (slots, capacity):
            old.resize(slots, capacity)
        return old


def _kin(request: Request, peers: Sequence[Request]) -> tuple[list[Request], bool]:
    """Those that should share the request's pool, and whether they are the usual rows rather than the long ones."""
    needs = sorted(other.capacity for other in peers)
    few = len(needs) * needs[-1] <= _CHUNKS_ALWAYS_SHARED * default_chunk(1)
    usual = needs[-1] if few or isinstance(request.lane, Gang) else 2 * needs[3 * (len(needs) - 1) // 4]
    if request.capacity <= usual:
        return [other for other in peers if other.capacity <= usual], True
    return [other for other in peers if usual < other.capacity <= 2 * request.capacity], False
