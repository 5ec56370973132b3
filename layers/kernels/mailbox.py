"""A running program asks the host a question, on Hopper, through pinned memory that both sides watch.

Leaving a loop and starting it again takes longer than two decode steps. A callback takes the loop out of its CUDA
graph, and keeps the program out of the compilation cache.
"""

import contextlib
import ctypes
import math
import os
import platform
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from zoo.layers.kernels import mosaic
from zoo.layers.kernels.threads import kernel
from zoo.layers.kernels.threads.kernel import WARP, Place, Thread

# The device never waits longer, so a host that has been interrupted cannot hang it.
PATIENCE_SECONDS = 0.05
# A word of a question holds its turn above these bits, so that one write makes it whole.
_BITS = 22
_WARPS, _LOADS_IN_FLIGHT = 16, 4
_PASS = 4 * _WARPS * WARP * _LOADS_IN_FLIGHT


def available(dtype: DTypeLike) -> bool:
    """NumPy has no fence, and only x86 keeps writes in order without one."""
    return mosaic.available(dtype) and platform.machine() == "x86_64"


def ask(address: jax.Array, turn: jax.Array, question: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """The answer, int32 [size], and whether it came in time. Turns count from 1 to 511, and numbers lie below 2**22."""
    count, padded = len(question), _padded(size)

    def ask_host(thread: Thread, inputs: Any, _: Any, results: Any, __: Any) -> None:
        (address, turn, question), (answer, answered) = inputs, results
        start, turn = thread.address_of(*address.load(2)), turn.get()
        # The answer, the turn that it is for, and the question.
        box = Place(thread, "volatile.global", start, (padded + 1 + count,), jnp.dtype(jnp.int32))  # type: ignore[arg-type]
        for first in range(0, count, _WARPS * WARP):
            index = thread.least(first + thread.index, count - 1)
            (box + (padded + 1) + index).store([question[index].get() | turn << _BITS])
        seen = thread.wait_for(start, 4 * padded, turn, int(PATIENCE_SECONDS * 1e9))
        answered[thread.index].store([seen])

        def copy(index: Any, nothing: Any) -> Any:
            firsts = [index * _PASS + (load * _WARPS * WARP + thread.index) * 4 for load in range(_LOADS_IN_FLIGHT)]
            for first, words in [(first, box[first].words()) for first in firsts]:
                answer[first].store_words(words)
            return nothing

        thread.loop(padded // _PASS, copy)

    inputs = address, *(jnp.asarray(part, jnp.int32).ravel() for part in (turn, question))
    outputs = [jax.ShapeDtypeStruct((length,), jnp.int32) for length in (padded, _WARPS * WARP)]
    (answer, answered), _ = kernel.launch(ask_host, blocks=1, warps=_WARPS, inputs=inputs, outputs=outputs)
    return answer[:size], jnp.all(answered == turn)


class Mailbox:
    """For questions of `count` numbers and answers of `size`. A program reaches it by `address`, int32 [2]."""

    def __init__(self, count: int, size: int) -> None:
        length = _padded(size) + 1 + count
        pinned = jnp.zeros(()).sharding.with_memory_kind("pinned_host")
        self._owner = jax.block_until_ready(jax.device_put(np.zeros(length, np.int32), pinned, may_alias=False))
        pointer = self._owner.unsafe_buffer_pointer()
        words = np.ctypeslib.as_array((ctypes.c_int32 * length).from_address(pointer))
        self._answer, self._turn, self._question = words[:size], words[-count - 1 : -count], words[-count:]
        self.address = np.array([pointer], np.uint64).view(np.int32)

    @contextlib.contextmanager
    def answering(self, answer: Callable[[np.ndarray], np.ndarray]) -> Iterator[None]:
        """While one program runs. Its results must be fetched inside."""
        self._turn[:], self._question[:], ended = 0, 0, threading.Event()

        def serve() -> None:
            while not ended.is_set():
                question = self._question.copy()
                if (question >> _BITS == self._turn + 1).all():
                    self._answer[:] = answer(question & 2**_BITS - 1)
                    self._turn += 1
                os.sched_yield()

        with ThreadPoolExecutor(1, "zoo-mailbox") as thread:
            serving = thread.submit(serve)
            try:
                yield
            finally:
                ended.set()
        serving.result()


def _padded(size: int) -> int:
    return math.ceil(size / _PASS) * _PASS
