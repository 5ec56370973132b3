"""The compiler's time: keeping programs between processes, compiling side by side, and showing a wait as one."""

import contextlib
import functools
import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from zoo.display import progress_bar

SWITCH = "ZOO_COMPILATION_CACHE"
# A model is many small programs, and JAX by default keeps only those that took a second.
_JAX_DEFAULTS_AND_OURS = {
    "jax_persistent_cache_min_compile_time_secs": (1.0, 0.1),
    "jax_compilation_cache_max_size": (-1, 2**32),
}
_COMPILE_EVENTS = "/jax/core/compile/"
_thread = threading.local()

# Returns once a program is compiled.
Wait = Callable[[], None]


def keep_programs() -> None:
    """Turns JAX's persistent cache on, unless the user has said anything about it or there is nowhere to write."""
    settings = jax.config.values
    if os.environ.get(SWITCH) == "0" or not settings["jax_enable_compilation_cache"]:
        return
    # GPU processes tune their kernels together, and would wait for one that found its program and did not come.
    if settings["jax_compilation_cache_dir"] is not None or (
        jax.process_count() > 1 and jax.default_backend() == "gpu"
    ):
        return
    folder = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "zoo", "compiled")
    with contextlib.suppress(OSError):
        # Whoever can write a program there can run code as this user.
        os.makedirs(folder, mode=0o700, exist_ok=True)
    if os.access(folder, os.W_OK):
        for name, (default, ours) in _JAX_DEFAULTS_AND_OURS.items():
            jax.config.update(name, ours if settings[name] == default else settings[name])
        keep_programs_in(folder)


def keep_programs_in(folder: str) -> None:
    jax.config.update("jax_compilation_cache_dir", folder)
    compilation_cache.reset_cache()


def compile_ahead(jitted: Any, *arguments: Any) -> Wait:
    """Compiles a call on another thread, and returns what waits for that. The call itself then finds its program."""
    # Traced here, because the choice of kernels and the caller's mesh belong to this thread.
    return functools.partial(_wait, _compilers().submit(jitted.lower(*arguments).compile))


def compile_all(lowered: Iterable[Any]) -> list[Callable[[], Any]]:
    """Compiles programs side by side, each as soon as it is lowered. Calling a result waits, and gives the program."""

    def awaited(compiled: Future[Any]) -> Any:
        _wait(compiled)
        return compiled.result()

    futures = [_compilers().submit(one.compile) for one in lowered]
    return [functools.cache(functools.partial(awaited, future)) for future in futures]


class Watch:
    """The time for which this thread traced, compiled or read compiled programs."""

    def __init__(self, shown: bool | None) -> None:
        self._shown, self._spans, self._bar = shown, list[tuple[float, float]](), None

    @property
    def seconds(self) -> float:
        # One trace lies inside another.
        total, reached = 0.0, -math.inf
        for start, end in sorted(self._spans):
            total, reached = total + max(end - max(start, reached), 0), max(reached, end)
        return total

    def show(self) -> None:
        if self._bar is None:
            self._bar = progress_bar("Compiling for a new shape", self._shown, bar_format="{desc}...")

    def add(self, start: float, end: float) -> None:
        self._spans.append((start, end))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


@contextlib.contextmanager
def watch_compiling(shown: bool | None = None) -> Iterator[Watch]:
    """`shown=None` says so on terminals and in notebooks while it lasts."""
    _listen()
    outer, _thread.watch = getattr(_thread, "watch", None), Watch(shown)
    try:
        with contextlib.closing(_thread.watch) as watch:
            yield watch
    finally:
        _thread.watch = outer


def _wait(compiled: Future[Any]) -> None:
    began, watch = time.time(), getattr(_thread, "watch", None)
    if watch is not None and not compiled.done():
        watch.show()
    # If it failed, so will the call, with the caller's traceback.
    compiled.exception()
    if watch is not None:
        watch.add(began, time.time())


@functools.cache
def _compilers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_name_prefix="zoo-compiler")


@functools.cache
def _listen() -> None:
    def began(event: str, *_: Any, **__: Any) -> None:
        if event == f"{_COMPILE_EVENTS}backend_compile_duration" and getattr(_thread, "watch", None):
            _thread.watch.show()

    def ended(event: str, start_time: float, end_time: float, **_: Any) -> None:
        if event.startswith(_COMPILE_EVENTS) and getattr(_thread, "watch", None):
            _thread.watch.add(start_time, end_time)

    jax.monitoring.register_scalar_listener(began)
    jax.monitoring.register_event_time_span_listener(ended)
