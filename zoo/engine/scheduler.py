"""What the device does next: a chunk of prefill, then a burst of decoding for each pool.

It goes by the queue and the results, so that processes which share a mesh stay in step, and so that a batch meets the
same shapes in every run. The clock only sets how often the host looks at a request that is alone.
"""

import contextlib
import time
from collections.abc import Iterator

import jax

from zoo.engine import room as shapes
from zoo.engine.batch import Batch
from zoo.engine.grouping import Grouping
from zoo.engine.pools import Pools
from zoo.engine.prefill import Group
from zoo.engine.prefixes import Hit, Prefixes
from zoo.engine.request import Gang, Request
from zoo.engine.room import Room
from zoo.engine.runner import Runner
from zoo.errors import ZooError
from zoo.inputs.prompt import Prompt
from zoo.layers.kernels.dispatch import on_cpu
from zoo.models.cache import Cache
from zoo.models.probe import Probe

# How long the device runs before the host looks: briefly while someone reads along, and else until Ctrl-C should act.
_SECONDS = {True: 0.05, False: 1.0}
_CPU_STEPS, _ACCELERATOR_STEPS = {True: 4, False: 16}, {True: 8, False: 64}
# Leaving the loop costs every row a moment, so it is left once one slot in this many is free.
_SLOTS_PER_VACANCY = 64
# In a server, a prompt waits for company for a step for each two running rows, up to this many steps.
_MOST_STEPS_GATHERING = 32
# Fewer tokens are prefilled again within a group sooner than they are copied, and resumed in a pass of their own.
_SHORTEST_KEPT_IN_A_CROWD = 1024


class Scheduler:
    """For one thread at a time. If it is `remembering`, a request that ends leaves its cache in the store.

    `expected` more requests are known to be on their way. `crash` is the last exception that a program raised.
    """

    def __init__(self, runner: Runner, room: Room, slots: int, prefixes: Prefixes, *, remembering: bool) -> None:
        self.waiting: list[Request] = []
        self.pools = Pools(runner, room, slots)
        self.group: Group | None = None
        self.expected = 0
        self.crash: Exception | None = None
        self._runner, self._room, self._slots, self._prefixes = runner, room, slots, prefixes
        self._remembering, self._grouping = remembering, Grouping(runner, room, self.pools, prefixes, remembering)
        # Those that the group is being computed for, and since when.
        self._served: list[Request] = []
        self._began = 0.0
        self._ended: list[Request] = []
        # For a server: the steps taken while prompts waited, and whether the last call took none.
        self._steps_waited, self._paused = 0, False

    @property
    def started(self) -> list[Request]:
        return [*self.pools.requests, *(self.group.requests if self.group else ())]

    @property
    def everyone(self) -> list[Request]:
        return [*self.started, *self.waiting]

    @property
    def has_vacancy(self) -> bool:
        """Whether the next step would start a request that waited."""
        return self.group is None and len(self.pools.requests) < self._slots

    @property
    def _is_crowded(self) -> bool:
        """Whether this is a server on an accelerator that has enough rows to prefill its prompts in groups."""
        return self.pools.serving and not on_cpu() and len(self.pools.requests) > shapes.SLOTS_PER_ARRIVAL

    def step(self) -> list[Request]:
        """Returns the requests that ended."""
        before = self.everyone
        try:
            self._release()
            self._move_in()
            prefilled = self._prefill()
            # Filling the slots comes first, unless a reader or a prompt of several chunks would be kept waiting by it.
            is_long = self.group is not None and self.group.logits is None
            if self.pools.serving:
                self._decode_served(prefilled and not is_long)
            elif not prefilled or is_long or any(request.watched for request in self.pools.requests):
                self._decode(prefilled)
            self._release()
        except BaseException as error:
            # Programs consume their caches, so no telling what is left of any.
            untouched = set(self.waiting) - set(self._served)
            failure = (
                error if isinstance(error, Exception) else ZooError("the engine was interrupted during this reply")
            )
            for request in before:
                request.error = request.error if request in untouched or not request.running else failure
            self.waiting = [request for request in before if request not in self._ended]
            self.pools.batches, self.group, self._served = [], None, []
            raise
        ended, self._ended = self._ended, []
        return ended

    def prefilled(self, prompt: Prompt, probe: Probe) -> tuple[jax.Array, Cache]:
        """A prompt by itself, at once: its last logits [1, vocab], and a cache that must be left as it is."""
        hit = Hit() if probe else self._prefixes.find(lambda: prompt.contents)
        shape, sizes = (
            (1, shapes.lone_capacity(self._runner, len(prompt))),
            shapes.lone_chunks(len(prompt) - hit.length),
        )
        group = Group(self._runner, self._prefixes, None, shape, [prompt], hit, sizes, probe)
        group.compile_ahead(None)
        while group.logits is None:
            group.advance_prefill()
        assert group.cache is not None
        if self._remembering and not probe:
            self._prefixes.add(prompt.contents, group.cache, group.logits)
            self._trim()
        return group.logits, group.cache

    # Prefill

    def _prefill(self) -> bool:
        """Runs one chunk, if there is one to run."""
        if self.waiting and self.has_vacancy and not self._is_gathering():
            self._began = time.perf_counter()
            self._start_group(self.waiting[0])
        if (group := self.group) is None or group.logits is not None or group.cache is None:
            return False
        with self._failing(group):
            group.advance_prefill()
            if group.logits is not None:
                self._finish_group(group)
        return True

    def _is_gathering(self) -> bool:
        """A pass holds up every running row, and on an accelerator takes little longer for several prompts than one."""
        running, waiting = len(self.pools.requests), len(self.waiting)
        is_few = waiting < min((running + waiting) / shapes.SLOTS_PER_ARRIVAL, self._slots - running)
        return self._is_crowded and is_few and self._steps_waited < min(running // 2, _MOST_STEPS_GATHERING)

    def _start_group(self, first: Request) -> None:
        self._served = [first]
        hit = self._grouping.hit_for(self.waiting)
        if stem := self._grouping.stem_length(self.waiting, hit):
            first.stem_length, shape = stem, (1, shapes.lone_capacity(self._runner, stem))
            prompts, sizes = [first.sequence.part(0, stem)], shapes.lone_chunks(stem - hit.length)
            self.group = Group(self._runner, self._prefixes, None, shape, prompts, hit, sizes)
            self.group.compile_ahead(None)
        elif (home := self._home_for(first)) is not None:
            requests, shape, sizes = self._grouping.companions(self.waiting, hit, home, self.expected)
            self._served, self.waiting = requests, [request for request in self.waiting if request not in requests]
            prompts, recording = [request.sequence for request in requests], first.gang and first.gang.recording
            probe = recording.prefill_probe if recording else None
            self.group = group = Group(self._runner, self._prefixes, first.lane, shape, prompts, hit, sizes, probe)
            group.rows[: len(requests)], self._steps_waited = requests, 0
            with self._failing(group):
                group.compile_ahead(home)
        else:
            self._served = []
        for request in self._served:
            request.cached_tokens = hit.length if request.cached_tokens is None else request.cached_tokens
        self._trim()

    def _finish_group(self, group: Group) -> None:
        assert group.logits is not None and group.cache is not None
        if group.requests:
            group.choose_first()
        else:
            self._prefixes.add(self._served[0].contents[: len(group.prompts[0])], group.cache, group.logits)
            self.group = None
            self._trim()
        for request in self._served:
            request.seconds["prefill_seconds"] += time.perf_counter() - self._began
        self._served = []

    # Decoding

    def _move_in(self) -> None:
        while (group := self.group) is not None and group.logits is not None:
            free = self._slots - len(self.pools.requests)
            if free < 1 or (home := self._home_for(group.requests[0])) is None:
                return
            if isinstance(group.lane, Gang):
                home.resize(*group.shape)
                free = len(group.rows)
            ready = [request for request in group.requests if request.capacity <= home.capacity]
            home.adopt(group, ready[: min(free, home.rows.count(None))])
            self.group = group if group.requests else None

    def _decode_served(self, has_first_tokens: bool) -> None:
        """First tokens go out before the next burst, but prompts that keep coming must not stop the running rows."""
        self._paused = has_first_tokens and not self._paused
        if not self._paused:
            self._release()
            self._move_in()
            self._decode(True)

    def _decode(self, briefly: bool) -> None:
        for pool in list(self.pools.batches):
            for request in pool.requests:
                if request.held >= pool.capacity:
                    self._make_room(pool, request)
        wanted = bool(self.waiting or self.expected or self.group)
        if not wanted:
            self.pools.shrink()
        requests, led = self.pools.requests, 0
        # A server's prompts may be waiting for each other, and not for a slot.
        needs_slot = wanted and not (self.pools.serving and self.has_vacancy)
        starved = bool(self.expected) and not self.waiting and len(requests) < self._slots
        brief = briefly or starved or any(request.watched or request.settings.stop for request in requests)
        steps = (_CPU_STEPS if on_cpu() else _ACCELERATOR_STEPS)[brief]
        for pool in sorted((pool for pool in self.pools.batches if pool.requests), key=lambda p: -len(p.requests)):
            # Starting a burst is dear, so the smaller pools wait until they are owed a few steps.
            pool.owed += led
            if led and pool.owed < steps // 4:
                continue
            if pool.step_seconds and len(pool.rows) == len(requests) == 1 and not wanted:
                steps = steps if self._runner.spans_processes else max(int(_SECONDS[brief] / pool.step_seconds), 1)
            with self._failing(pool):
                vacancies = -(-len(pool.rows) // _SLOTS_PER_VACANCY) if needs_slot and not led else None
                taken, pool.owed = pool.advance(pool.owed if led else steps, vacancies), 0
                led = led or taken
        self._steps_waited = self._steps_waited + led if self.waiting else 0

    def _make_room(self, pool: Batch, request: Request) -> None:
        """For a request that has filled its row. If there is none, it waits, and is prefilled again later."""
        home = self._home_for(request)
        if home is None:
            pool.rows[pool.rows.index(request)] = None
            self.waiting.insert(0, request)
        elif home is not pool:
            # By way of a batch of its own, since `adopt` reads every row of its source.
            lone = Batch(self._runner, pool.lane, 1, home.capacity)
            lone.rows, lone.cache = [request], pool.cache_of(request, home.capacity)
            pool.rows[pool.rows.index(request)] = None
            home.adopt(lone, [request])

    def _home_for(self, request: Request) -> Batch | None:
        home = self.pools.home_for(request, self.everyone, self.expected, self._prefixes.newest_bytes)
        self._trim()
        return home

    # Ending

    def _release(self) -> None:
        self._ended += [request for request in self.waiting if not request.running]
        self.waiting = [request for request in self.waiting if request.running]
        group = self.group
        if group is not None and group.logits is None and not any(request.running for request in self._served):
            self._ended += group.requests
            self.group, self._served = None, []
        for batch in [*self.pools.batches, *([group] if group and group.logits is not None else ())]:
            for slot, request in enumerate(batch.rows):
                if request is not None and not request.running:
                    self._keep(batch, slot, request)
                    batch.rows[slot] = None
                    self._ended.append(request)
        if group is not None and group.logits is not None and not group.requests:
            self.group = None
        # While others wait, an empty pool stays: one of another size would be another program.
        if not (self.waiting or self.expected or self.group):
            self.pools.drop_empty()
        self._trim()

    def _keep(self, batch: Batch, slot: int, request: Request) -> None:
        if request.error is not None:
            return
        if batch.recording:
            request.recorded = batch.recording.results(slot)
        elif self._remembering and self._room.for_prefixes:
            if self._is_crowded and request.length < _SHORTEST_KEPT_IN_A_CROWD:
                return
            if len(batch.rows) == 1:
                cache, batch.cache = batch.cache, None
            else:
                capacity = shapes.lone_capacity(self._runner, min(request.length + 1, batch.capacity))
                if self._room.spare([*self._shapes, (1, capacity)]) < self._prefixes.newest_bytes:
                    return
                cache = batch.cache_of(request, capacity)
            assert cache is not None
            self._prefixes.add(request.contents, cache)

    @property
    def _shapes(self) -> list[shapes.Shape]:
        return [*self.pools.shapes, *([self.group.shape] if self.group else ())]

    def _trim(self) -> None:
        self._prefixes.trim(min(self._room.for_prefixes, self._room.spare(self._shapes)))

    @contextlib.contextmanager
    def _failing(self, batch: Batch) -> Iterator[None]:
        """An error in one batch's program ends its requests, and no others."""
        try:
            yield
        except Exception as error:
            self.crash, batch.cache = error, None
            for request in self._served if batch is self.group else batch.requests:
                request.error = error
