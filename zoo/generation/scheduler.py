"""Continuous batching. Waiting rows are prefilled in groups ahead of need, and move into slots as these come free."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Generator, Iterable
from typing import Generic, NamedTuple

from zoo.errors import CapacityError
from zoo.generation.engine import RESERVED_TOKENS
from zoo.generation.feed import Feed, Task
from zoo.generation.row import Row, RowMaker
from zoo.generation.slots import Slots
from zoo.inputs.buckets import capacity_bucket, default_chunk, length_bucket, power_of_two
from zoo.layers.kernels.dispatch import on_cpu

# More rows than these make a step longer in proportion, and so gain nothing.
_MOST_CPU_SLOTS, _MOST_ACCELERATOR_SLOTS = 16, 256
_LARGEST_GROUP = 16
# Leaving the loop costs every row a moment, so it is left once one slot in this many is free.
_SLOTS_PER_VACANCY = 64
# The room that one long row needed is given up after this many shorter rows for each slot.
_REMEMBERED_ROUNDS = 8
TOO_LARGE = "do not fit the device's memory"


class Need(NamedTuple):
    """A row's tokens, as the cache to start with and the cache it may come to, and the area of its largest picture."""

    capacity: int
    context: int
    pixels: int


class Scheduler(Generic[Task]):
    """Iterate over it for lists of (task, its ended row or the reason it has none). Each burst gives a list.

    `rows_that_fit(context, pixels)` sets the number of slots unless `slots` does. Several threads may call it.
    """

    def __init__(
        self,
        maker: RowMaker,
        tasks: Iterable[Task],
        prepare: Callable[[Task], Row],
        rows_that_fit: Callable[[int, int], int],
        slots: int | None = None,
    ) -> None:
        self._maker, self._feed = maker, Feed(tasks, functools.partial(self._prepare, prepare))
        self._rows_that_fit = None if slots else rows_that_fit
        self._most_slots = slots or (_MOST_CPU_SLOTS if on_cpu() else _MOST_ACCELERATOR_SLOTS)
        self._pool: Slots | None = None
        self._group: Slots | None = None
        self._tasks: dict[Row, Task] = {}
        self._ended: list[tuple[Task, Row | Exception]] = []
        self._started = 0
        self._last_seen: dict[Need, int] = {}

    def __iter__(self) -> Generator[list[tuple[Task, Row | Exception]], None, None]:
        with contextlib.closing(self._feed) as feed:
            feed.fill()
            if feed.all_prepared:
                self._most_slots = min(self._most_slots, power_of_two(max(len(feed.waiting), 1)))
            while self._tasks or feed.waiting or feed.failed or not feed.all_prepared:
                self._move_in()
                if not self._start_group():
                    self._decode()
                ended, self._ended, feed.failed = [*self._ended, *feed.failed], [], []
                yield ended
            self._pool = self._group = None
            if feed.error is not None:
                raise feed.error

    def _prepare(self, prepare: Callable[[Task], Row], task: Task) -> Row:
        row = prepare(task)
        if not self._slot_count(_need(row)):
            raise CapacityError(
                f"{len(row.prompt)} tokens and a reply of up to {row.budget} {TOO_LARGE}; "
                "lower max_new_tokens or the pixel budgets, or set slots to overrule the memory plan"
            )
        return row

    def _move_in(self) -> None:
        if self._pool is None or self._group is None:
            return
        free = (slot for slot, row in enumerate(self._pool.rows) if row is None)
        ready = [slot for slot, row in enumerate(self._group.rows) if row is not None]
        for slot, source_slot in zip(free, ready, strict=False):
            self._pool.adopt(slot, self._group, source_slot)
        if not self._group.running:
            self._group = None

    def _start_group(self) -> bool:
        """Prefills the oldest waiting row, and others like it, if a slot is free and no started row wants it."""
        if self._group is not None or (self._pool is not None and None not in self._pool.rows):
            return False
        feed = self._feed
        feed.top_up(idle=not self._tasks)
        if not feed.waiting or not self._fit_pool():
            return False
        assert self._pool is not None
        # The shapes follow from the oldest row alone, so that a job compiles the same programs however it unfolds.
        length, _ = kind = _kind(feed.waiting[0][1])
        size = _power_of_two_within(min(default_chunk(1) // length, largest_group(len(self._pool.rows))))
        chosen = {row: task for task, row in [pair for pair in feed.waiting if _kind(pair[1]) == kind][:size]}
        feed.waiting = [(task, row) for task, row in feed.waiting if row not in chosen]
        self._tasks |= chosen
        self._started += len(chosen)
        self._group = Slots(self._maker, self._maker.engine.empty_cache(size, capacity_bucket(length)), list(chosen))
        self._group.start()
        for row in chosen:
            row.prompt = dataclasses.replace(row.prompt, pictures=())  # Their pixels are no longer needed.
        self._release(self._group)
        return True

    def _fit_pool(self) -> bool:
        """Sizes the slots for the recent, running and waiting rows. False while running rows must end first."""
        rows = [*self._tasks, *(row for _, row in self._feed.waiting)]
        self._last_seen |= {_need(row): self._started for row in rows}
        since = self._started - _REMEMBERED_ROUNDS * self._most_slots
        self._last_seen = {need: seen for need, seen in self._last_seen.items() if seen >= since}
        need = Need(*map(max, zip(*self._last_seen, strict=True)))
        # One row's context and another's picture may not fit together, although each of the rows does.
        slots = max(self._slot_count(need), 1)
        if self._pool is not None and (len(self._pool.rows) != slots or self._pool.cache.capacity > need.context):
            if self._pool.running:
                return False
            self._pool = None
        if self._pool is None:
            self._pool = Slots(self._maker, self._maker.engine.empty_cache(slots, need.capacity))
        elif self._pool.cache.capacity < need.capacity:
            self._pool.grow(need.capacity)
        return True

    def _slot_count(self, need: Need) -> int:
        if self._rows_that_fit is None:
            return self._most_slots
        return min(self._rows_that_fit(need.context, need.pixels), self._most_slots)

    def _decode(self) -> None:
        pool, feed = self._pool, self._feed
        if pool is None or not pool.running:
            return
        wanted = self._group is not None or bool(feed.waiting) or not feed.all_prepared
        starved = None in pool.rows and not feed.waiting and not feed.all_prepared
        pool.advance(until_ended=-(-len(pool.rows) // _SLOTS_PER_VACANCY) if wanted else None, briefly=starved)
        self._release(pool)

    def _release(self, slots: Slots) -> None:
        for slot, row in enumerate(slots.rows):
            if row is not None and not row.running:
                self._ended.append((self._tasks.pop(row), row.error or row))
                slots.rows[slot] = None


def _need(row: Row) -> Need:
    capacity, context = (capacity_bucket(len(row.prompt) + n) for n in (min(row.budget, RESERVED_TOKENS), row.budget))
    pixels = max((media.width * media.height for media in row.prompt.media), default=1)
    return Need(capacity, context, power_of_two(pixels))


def _kind(row: Row) -> tuple[int, bool]:
    return length_bucket(len(row.prompt)), bool(row.prompt.pictures)


def largest_group(slots: int) -> int:
    return min(max(slots // 2, 1), _LARGEST_GROUP)


def _power_of_two_within(count: int) -> int:
    return 1 << max(count.bit_length() - 1, 0)
