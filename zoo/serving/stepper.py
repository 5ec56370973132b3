"""The one thread that uses the device, and the tickets by which the event loop follows it."""

import asyncio
import contextlib
import queue
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from zoo.engine.engine import Engine
from zoo.engine.request import Request
from zoo.serving.errors import RequestError, log

Result = TypeVar("Result")

# Writing to many clients would take the interpreter from this thread just as it starts the next burst, while the
# device stands idle. So with more than a few, the writing begins when that burst should be under way.
_FEW_READERS, _HEAD_START_SECONDS = 8, 0.008


class Stepper:
    """It holds at most `places` replies, running or waiting. Everything but `_work` is for the event loop."""

    def __init__(self, engine: Engine, places: int) -> None:
        engine.scheduler.pools.serving = True
        self.engine, self.places, self.taken = engine, places, 0
        self._errands: queue.SimpleQueue[Callable[[], Any] | None] = queue.SimpleQueue()
        # These belong to the thread.
        self._tickets: dict[Request, Ticket] = {}

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        thread = threading.Thread(target=self._work, args=[asyncio.get_running_loop()], name="zoo-steps", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._errands.put(None)
            await asyncio.to_thread(thread.join)

    @contextlib.contextmanager
    def ticket(self) -> Iterator["Ticket"]:
        """However the block is left, its replies end and their places are free."""
        ticket = Ticket(self)
        ticket.reserve(1)
        try:
            yield ticket
        finally:
            self.taken -= ticket.places
            for request in ticket.requests:
                self.engine.cancel(request)

    async def run(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Between two steps, since programs that two threads start can deadlock on a mesh."""
        future: Future[Result] = Future()

        def errand() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*arguments))
                except Exception as error:
                    future.set_exception(error)

        self._errands.put(errand)
        return await asyncio.wrap_future(future)

    def enqueue(self, ticket: "Ticket") -> None:
        """All before one step, so that replies to one prompt share its prefill."""
        self._errands.put(
            lambda: self._tickets.update(dict.fromkeys(map(self.engine.enqueue, ticket.requests), ticket))
        )

    def _work(self, loop: asyncio.AbstractEventLoop) -> None:
        while True:
            for _ in range(self._errands.qsize() or int(not self.engine.busy)):
                if (errand := self._errands.get()) is None:
                    return
                errand()
            if self.engine.busy and (tickets := self._step()):
                delay = _HEAD_START_SECONDS if len(tickets) > _FEW_READERS else 0
                # After a forced exit, the loop is closed.
                with contextlib.suppress(RuntimeError):
                    loop.call_soon_threadsafe(loop.call_later, delay, _wake, tickets)

    def _step(self) -> set["Ticket"]:
        """Returns those that have news."""
        news = set()
        try:
            news = set(map(self._tickets.pop, self.engine.step()))
            for request, ticket in self._tickets.items():
                if ticket.streaming and request.token_ids:
                    request.catch_up()
                    news.add(ticket)
        except Exception:  # The requests that it concerns have the error, and the next step returns them.
            log.exception("a step failed")
        return news


class Ticket:
    """One client's claim on the engine."""

    def __init__(self, stepper: Stepper) -> None:
        self.places, self.streaming, self.news = 0, False, asyncio.Event()
        self.requests: Sequence[Request] = ()
        self._stepper = stepper

    def reserve(self, places: int) -> None:
        """This many in all."""
        stepper = self._stepper
        if places > stepper.places:
            raise RequestError(f"this asks for {places} replies, and the server holds at most {stepper.places}", "n")
        if stepper.taken - self.places + places > stepper.places:
            message = f"the queue is full: the server holds at most {stepper.places} replies; try again shortly"
            raise RequestError(message, status=429, code="rate_limit_exceeded")
        stepper.taken += places - self.places
        self.places = places

    async def progress(self, requests: Sequence[Request], *, streaming: bool) -> AsyncIterator[list[bool]]:
        """Runs them, and yields which have ended whenever there is news. The first error of any is raised."""
        self.requests, self.streaming, ended = requests, streaming, [False]
        self._stepper.enqueue(self)
        while not all(ended):
            await self.news.wait()
            self.news.clear()
            ended = [request.done for request in requests]
            if error := next((request.error for request in requests if request.error), None):
                raise error
            yield ended

    async def complete(self, requests: Sequence[Request]) -> None:
        async for _ in self.progress(requests, streaming=False):
            pass


def _wake(tickets: set[Ticket]) -> None:
    for ticket in tickets:
        ticket.news.set()
