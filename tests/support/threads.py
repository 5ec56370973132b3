"""The thread kernels' machine in numpy, a block at a time, with every thread in step.

It refuses what a GPU would get wrong silently: an access outside its array or off its alignment, threads that
disagree on a loop, and shared memory passed between warps without a barrier.
"""

import ctypes
import dataclasses
import functools
import operator
import time

import jax
import jax.numpy as jnp
import numpy as np

from zoo.layers.kernels.threads.machine import Machine

_FUNCTIONS = {"ex2": np.exp2, "lg2": np.log2, "rcp": np.reciprocal, "rsqrt": lambda x: 1 / np.sqrt(x)}
_NOBODY, _SEVERAL = -1, -2


class Memory:
    def __init__(self, array, writable=True):
        self.bytes, self.writable = np.array(array, order="C").reshape(-1).view(np.uint8), writable
        self.shape, self.dtype = array.shape, array.dtype

    @classmethod
    def of_host(cls, pointer):
        """Not a copy, and of no known size."""
        memory = cls(np.zeros(1))
        memory.bytes = np.frombuffer((ctypes.c_uint8 * 2**24).from_address(pointer), np.uint8)
        return memory

    @classmethod
    def unwritten(cls, like):
        """All bits set, which is NaN in every float type."""
        size = int(np.prod(like.shape)) * like.dtype.itemsize
        return cls(np.full(size, 255, np.uint8).view(like.dtype).reshape(like.shape))


@dataclasses.dataclass(frozen=True, eq=False)
class Address:
    memory: Memory
    offsets: np.ndarray


class Emulator(Machine):
    def __init__(self, block, threads):
        self.thread, self.block = np.arange(threads, dtype=np.int32), np.full(threads, block, np.int32)
        self._readers, self._writers, self._copies = {}, {}, []

    def _each(self, number):
        if isinstance(number, int | float):
            return np.full(len(self.thread), number, np.float32 if isinstance(number, float) else np.int32)
        assert number.dtype in (np.int32, np.float32, bool), number.dtype
        return np.ascontiguousarray(number)

    def _by_warp(self, number):
        return self._each(number).reshape(-1, 32)

    def where(self, condition, chosen, otherwise):
        return self._each(np.where(condition, self._each(chosen), self._each(otherwise)))

    def as_float(self, word):
        return self._each(word).view(np.float32)

    def as_word(self, number):
        return self._each(number).view(np.int32)

    def approximate(self, function, x):
        return _FUNCTIONS[function](self._each(x))

    def pick_bytes(self, first, second, selector):
        both = np.stack([self._each(first), self._each(second)], axis=1).view(np.uint8)
        return np.ascontiguousarray(both[:, [selector >> 4 * i & 7 for i in range(4)]]).view(np.int32)[:, 0]

    def pair(self, first, second, dtype):
        return np.stack([self._each(first), self._each(second)], axis=1).astype(dtype).view(np.int32)[:, 0]

    def unpair(self, pair, dtype):
        return list(self._each(pair).view(dtype).astype(np.float32).reshape(-1, 2).T)

    def on_pairs(self, operation, first, second, dtype):
        return self.pair(
            *getattr(operator, operation)(*(np.array(self.unpair(x, dtype)) for x in (first, second))), dtype
        )

    def widen_fp8(self, word):
        wide = self._each(word).view(jnp.float8_e4m3fn).astype(np.float16)
        return list(wide.view(np.int32).reshape(-1, 2).T)

    def from_lane(self, number, lane):
        return np.take_along_axis(self._by_warp(number), self._by_warp(lane), axis=1).ravel()

    def warp_extreme(self, which, integer):
        return getattr(np, which)(self._by_warp(integer), axis=1).repeat(32)

    def votes(self, condition, lanes):
        counted = self._by_warp(lanes)[..., None] >> np.arange(32) & 1
        return (counted * self._by_warp(condition)[:, None]).sum(axis=-1, dtype=np.int32).ravel()

    def multiply(self, left, right, total, dtype):
        def square(pair):
            return self._each(pair).view(dtype).astype(np.float32).reshape(-1, 8, 8)

        a, b = [square(pair) for pair in left], [square(pair).swapaxes(1, 2) for pair in right]
        halves = [(a[half] @ b[0] + a[half + 2] @ b[1]).reshape(-1, 2) for half in range(2)]
        return [self._each(old) + halves[index // 2][:, index % 2] for index, old in enumerate(total)]

    def advance(self, address, steps, stride):
        return Address(address.memory, address.offsets + self._each(steps).view(np.uint32).astype(np.int64) * stride)

    def _bytes(self, address, offset, size, condition=None):
        starts = np.broadcast_to(address.offsets + offset, self.thread.shape)[... if condition is None else condition]
        assert (starts % min(size, 16) == 0).all(), "misaligned"
        assert (starts >= 0).all() and (starts + size <= len(address.memory.bytes)).all(), "out of bounds"
        return starts[:, None] + np.arange(size)

    def _note(self, record, conflicts, memory, where, warps):
        for other in conflicts:
            earlier = other.setdefault(memory, np.full(len(memory.bytes), _NOBODY))[where]
            assert ((earlier == _NOBODY) | (earlier == warps[:, None])).all(), "a barrier is missing"
        seen = record.setdefault(memory, np.full(len(memory.bytes), _NOBODY))
        earlier = seen[where]
        seen[where] = warps[:, None]
        seen[where[(seen[where] != warps[:, None]) | ((earlier != _NOBODY) & (earlier != warps[:, None]))]] = _SEVERAL

    def read(self, space, address, offset, size, once):
        assert size in (1, 2, 4, 8, 16)
        where = self._bytes(address, offset, size)
        if space == "shared":
            self._note(self._readers, [self._writers], address.memory, where, self.thread // 32)
        return list(address.memory.bytes[where].view(f"u{min(size, 4)}").astype(np.int32).T)

    def write(self, space, address, offset, size, words, condition):
        assert address.memory.writable and size in (2, 4, 8, 16)
        where, active = self._bytes(address, offset, size, condition), ... if condition is None else condition
        if space == "shared":
            self._note(self._writers, [self._readers, self._writers], address.memory, where, self.thread[active] // 32)
        address.memory.bytes[where] = np.stack([self._each(w) for w in words], axis=1).view(np.uint8)[active][:, :size]

    def copy(self, target, target_offset, source, source_offset, real):
        words = [self.where(real, word, 0) for word in self.read("global", source, source_offset, 16, False)]
        # Until they arrive, the place holds NaN.
        self.write("shared", target, target_offset, 16, [-1] * 4, None)
        self._copies.append((target, target_offset, 16, words, None))

    def wait_for_copies(self):
        while self._copies:
            self.write("shared", *self._copies.pop())

    def address_of(self, low, high):
        return Address(Memory.of_host(int(low[0].view(np.uint32)) | int(high[0]) << 32), np.int64(0))

    def wait_for(self, address, offset, least, nanoseconds):
        end = time.monotonic_ns() + nanoseconds
        while ((word := self.read("global", address, offset, 4, False)[0]) < least).any() and time.monotonic_ns() < end:
            time.sleep(0)
        return word

    def when(self, condition, action):
        (agreed,) = set(self._each(condition).tolist())
        if agreed:
            action()

    def barrier(self):
        self._readers, self._writers = {}, {}

    def loop(self, count, step, carry=()):
        (count,) = set(self._each(count).tolist())
        carry = jax.tree.map(self._each, carry)
        for index in range(count):
            carry = step(self._each(index), carry)
        return carry


def _run_blocks(program, blocks, threads, updates, outputs, shared, *arrays):
    inputs = len(arrays) - updates
    memories = [Memory(np.asarray(array), index >= inputs) for index, array in enumerate(arrays)]
    results = [Memory.unwritten(output) for output in outputs]
    with np.errstate(all="ignore"):
        for block in range(blocks):
            every = *memories, *results, *map(Memory.unwritten, shared)
            program(Emulator(block, threads), [Address(memory, np.int64(0)) for memory in every])
    return [one.bytes.view(one.dtype).reshape(one.shape) for one in (*results, *memories[inputs:])]


def run(program, name, blocks, threads, inputs, updated, outputs, shared):
    """Takes the place of `call.run`."""
    shapes = [jax.ShapeDtypeStruct(one.shape, one.dtype) for one in (*outputs, *updated)]
    emulate = functools.partial(_run_blocks, program, blocks, threads, len(updated), shapes[: len(outputs)], shared)
    return jax.pure_callback(emulate, shapes, *inputs, *updated)
