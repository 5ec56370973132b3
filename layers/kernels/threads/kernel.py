"""What a kernel is written with: places in memory, arithmetic that takes several instructions, and `launch`."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from zoo.layers.kernels import mosaic
from zoo.layers.kernels.threads import call, machine

WARP, MULTIPROCESSORS = call.WARP, call.MULTIPROCESSORS
# Up to this many tokens of a row, as in a round of drafts, go through the kernels for a step.
FEW_TOKENS = 8


def available(x: jax.Array, *operands: Any) -> bool:
    """For activations `x`. XLA cannot split a kernel among devices, so the arrays must be one device's own."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves((x, operands)))
    return mosaic.available(x.dtype) and x.size > 0 and all(mesh.empty or mesh.are_all_axes_manual for mesh in meshes)


@dataclasses.dataclass(frozen=True)
class Place:
    """An array in memory, or a part of one. Indexing takes leading axes away, and `+` moves on by elements."""

    machine: machine.Machine
    space: str
    address: Any
    shape: tuple[int, ...]
    dtype: jnp.dtype
    offset: int = 0

    def __getitem__(self, indices: Any) -> "Place":
        place = self
        for index in indices if isinstance(indices, tuple) else (indices,):
            place = dataclasses.replace(place._moved(index, math.prod(place.shape[1:])), shape=place.shape[1:])
        return place

    def __add__(self, elements: Any) -> "Place":
        return self._moved(elements, 1)

    def words(self, size: int = 16, *, once: bool = False) -> list[Any]:
        """The next bytes."""
        return self.machine.read(self.space, self.address, self.offset, size, once)

    def load(self, count: int, *, once: bool = False) -> list[Any]:
        """The next elements, in at most 16 bytes, as float32 or int32."""
        words = self.machine.read(self.space, self.address, self.offset, count * self.dtype.itemsize, once)
        if self.dtype.itemsize == 2:
            return [number for word in words for number in self.machine.unpair(word, self.dtype)][:count]
        return words if self.dtype == jnp.int32 else [self.machine.as_float(word) for word in words]

    def get(self) -> Any:
        return self.load(1)[0]

    def store(self, numbers: Sequence[Any], condition: Any = None) -> None:
        if self.dtype.itemsize == 2:
            pairs = zip(numbers[::2], [*numbers[1::2], 0.0], strict=False)
            words = [self.machine.pair(first, second, self.dtype) for first, second in pairs]
        else:
            words = [number if self.dtype == jnp.int32 else self.machine.as_word(number) for number in numbers]
        self.machine.write(self.space, self.address, self.offset, len(numbers) * self.dtype.itemsize, words, condition)

    def store_words(self, words: Sequence[Any], condition: Any = None) -> None:
        self.machine.write(self.space, self.address, self.offset, 4 * len(words), words, condition)

    def fill_from(self, source: "Place", real: Any) -> None:
        """Starts to copy 16 bytes into shared memory, or zeros unless `real`. See `wait_for_copies`."""
        self.machine.copy(self.address, self.offset, source.address, source.offset, real)

    def _moved(self, steps: Any, elements: int) -> "Place":
        stride = elements * self.dtype.itemsize
        if isinstance(steps, int):
            return dataclasses.replace(self, offset=self.offset + steps * stride)
        return dataclasses.replace(self, address=self.machine.advance(self.address, steps, stride))


class Thread:
    """One thread's view. Its machine's instructions are its own too."""

    def __init__(self, machine: machine.Machine) -> None:
        self._machine = machine
        self.index, self.warp, self.lane = machine.thread, machine.thread // WARP, machine.thread % WARP

    def __getattr__(self, name: str) -> Any:
        return getattr(self._machine, name)

    def least(self, first: Any, second: Any) -> Any:
        """A NaN in `first` is kept, here and in `most`."""
        return self.where(first > second, second, first)

    def most(self, first: Any, second: Any) -> Any:
        return self.where(first < second, second, first)

    def exp(self, x: Any) -> Any:
        return self.approximate("ex2", x * math.log2(math.e))

    def sigmoid(self, x: Any) -> Any:
        return self.approximate("rcp", 1.0 + self.exp(0.0 - x))

    def silu(self, x: Any) -> Any:
        return x * self.sigmoid(x)

    def across(self, combine: Callable[[Any, Any], Any], number: Any, lanes: int = WARP) -> Any:
        """Reduces a float over each run of `lanes` neighbouring threads."""
        for bit in range(lanes.bit_length() - 1):
            number = combine(number, self.from_lane(number, self.lane ^ (1 << bit)))
        return number

    def total(self, number: Any, lanes: int = WARP) -> Any:
        return self.across(lambda own, other: own + other, number, lanes)


def added(terms: Any) -> Any:
    """`sum`, without the leading zero that a compiler may not drop from a sum of floats."""
    first, *rest = terms
    return sum(rest, first)


def dot(left: Sequence[Any], right: Sequence[Any]) -> Any:
    return added(one * other for one, other in zip(left, right, strict=True))


def launch(
    body: Callable[..., None],
    *,
    blocks: int,
    warps: int,
    inputs: Any,
    outputs: Any,
    updated: Any = (),
    shared: Any = (),
) -> tuple[Any, Any]:
    """Runs `body(thread, inputs, updated, outputs, shared)` with a `Place` for each leaf of those four trees.

    `outputs` and `shared` (each block's scratch memory) have descriptions for leaves. Returns (outputs, updated).
    """
    assert warps.bit_count() == 1, "Triton launches only a power of two"
    trees = inputs, updated, outputs, shared
    leaves, structure = jax.tree.flatten(trees)
    spaces = ["global"] * len(jax.tree.leaves(trees[:3])) + ["shared"] * len(jax.tree.leaves(shared))

    def program(running: machine.Machine, addresses: Sequence[Any]) -> None:
        places = (
            Place(running, space, address, tuple(leaf.shape), jnp.dtype(leaf.dtype))
            for space, address, leaf in zip(spaces, addresses, leaves, strict=True)
        )
        body(Thread(running), *jax.tree.unflatten(structure, places))

    results = call.run(program, body.__name__, blocks, warps * WARP, *map(jax.tree.leaves, trees))
    return jax.tree.unflatten(jax.tree.structure((outputs, updated)), results)
