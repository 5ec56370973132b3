"""The one cache: every layer's state, and each row's own length and position."""

import dataclasses
import functools
import itertools
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Layout, with_layout_constraint
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike, DTypeLike

from zoo.configs.decoder import DecoderConfig, MixerConfig
from zoo.display import byte_size, card
from zoo.errors import CapacityError, ConfigError, InputError
from zoo.layers.kernels.dispatch import cuda_generation
from zoo.layers.mesh import AnyMesh, laid_out, mesh_of, mixer_split
from zoo.layers.mixers.mixer import State, declared, mixer_class
from zoo.layers.quantized import bytes_of

_LARGEST_COPIED_STATES = 2**30
_UNLIMITED = 2**24


class TokenAxis(NamedTuple):
    """An array has a slot for each token on this `axis`. Past `most` tokens, new ones take the slots of the oldest."""

    axis: int
    most: int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Cache:
    """A pytree whose leaves all begin with the batch axis.

    Row b holds `lengths[b]` tokens, and its next token has position `lengths[b] + position_offsets[b]`: pictures
    take fewer positions than tokens. `overflowed[b]` is set once a token was dropped for lack of room.
    For each array in `layers`, `token_axes` says how it grows with the tokens, or has None if it is recurrent.
    """

    layers: tuple[State, ...]
    lengths: jax.Array
    position_offsets: jax.Array
    overflowed: jax.Array
    capacity: int = dataclasses.field(metadata={"static": True})
    token_axes: tuple[TokenAxis | None, ...] = dataclasses.field(metadata={"static": True})

    @property
    def batch(self) -> int:
        return len(self.lengths)

    @property
    def dtype(self) -> jnp.dtype | None:
        """The type of the stored keys and values, or None if every layer is recurrent."""
        return next((array.dtype for array in self.arrays(recurrent=False)), None)

    @property
    def next_positions(self) -> jax.Array:
        return self.lengths + self.position_offsets

    def arrays(self, *, recurrent: bool) -> list[jax.Array]:
        """The recurrent ones, or else those with a slot for each token."""
        pairs = zip(jax.tree.leaves(self.layers), self.token_axes, strict=True)
        return [array for array, axis in pairs if (axis is None) == recurrent]

    def with_arrays(self, arrays: Iterable[jax.Array], *, recurrent: bool) -> "Cache":
        """With others in place of those that `arrays` gives."""
        return self._replaced(arrays, [(axis is None) == recurrent for axis in self.token_axes])

    @property
    def irreversible(self) -> list[jax.Array]:
        """The arrays that may forget: recurrent states, and windows. The others can be taken back to any token."""
        return list(itertools.compress(jax.tree.leaves(self.layers), map(_forgets, self.token_axes)))

    def with_irreversible(self, arrays: Iterable[jax.Array]) -> "Cache":
        return self._replaced(arrays, map(_forgets, self.token_axes))

    def take_rows(self, rows: Sequence[int] | ArrayLike) -> "Cache":
        """A cache of these rows. Naming one twice forks it."""
        index = self._row_index(rows)
        return jax.tree.map(lambda leaf: leaf[index], self)

    def put_rows(self, rows: Sequence[int] | ArrayLike, source: "Cache") -> "Cache":
        """This cache with these rows replaced by those of `source`, whose capacity may be smaller."""
        index = self._row_index(rows)
        if len(index) != source.batch:
            raise InputError(f"{len(index)} rows were named for a cache of {source.batch}")
        return jax.tree.map(lambda leaf, new: leaf.at[index].set(new), self, source.grown(self.capacity))

    def grown(self, capacity: int) -> "Cache":
        """The same contents with room for `capacity` tokens."""
        if capacity < self.capacity:
            raise CapacityError(f"a cache of capacity {self.capacity} does not fit in one of capacity {capacity}")
        if capacity == self.capacity:
            return self
        pairs = zip(self.arrays(recurrent=False), (axis for axis in self.token_axes if axis), strict=True)
        longer = [_fitted(array, axis, capacity) for array, axis in pairs]
        return dataclasses.replace(self.with_arrays(longer, recurrent=False), capacity=capacity)

    def _replaced(self, arrays: Iterable[jax.Array], chosen: Iterable[bool]) -> "Cache":
        (leaves, structure), new = jax.tree.flatten(self.layers), iter(arrays)
        leaves = [next(new) if is_chosen else leaf for leaf, is_chosen in zip(leaves, chosen, strict=True)]
        return dataclasses.replace(self, layers=jax.tree.unflatten(structure, leaves))

    def _row_index(self, rows: Sequence[int] | ArrayLike) -> jax.Array:
        index = jnp.atleast_1d(jnp.asarray(rows))
        if not isinstance(index, jax.core.Tracer) and np.any((index < -self.batch) | (index >= self.batch)):
            raise InputError(f"rows {index.tolist()} are not all in a cache of {self.batch} rows")
        return index

    def __repr__(self) -> str:
        leaves = jax.tree.leaves(self)
        if not all(isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            return f"Cache(capacity={self.capacity})"
        if any(leaf.is_deleted() for leaf in leaves):
            return f"Cache(capacity={self.capacity}, donated)"
        megabytes = sum(leaf.nbytes for leaf in leaves) / 1e6
        return f"Cache(lengths={self.lengths.tolist()}, capacity={self.capacity}, {megabytes:.1f} MB)"

    def _repr_html_(self) -> str | None:
        if not isinstance(self.lengths, jax.Array) or any(leaf.is_deleted() for leaf in jax.tree.leaves(self)):
            return None
        facts = {"tokens in each row": textwrap.shorten(", ".join(map(str, self.lengths.tolist())), 80)}
        axes = iter(self.token_axes)
        by_layer = [{next(axes) is None for _ in jax.tree.leaves(layer)} for layer in self.layers]
        for name, recurrent in (("keys and values", False), ("recurrent states", True)):
            if count := sum(recurrent in kinds for kinds in by_layer):
                size = byte_size(bytes_of(self.arrays(recurrent=recurrent)))
                facts[name] = f"{size} in {count} of {len(self.layers)} layers"
        facts["overflowed rows"] = ", ".join(map(str, np.flatnonzero(self.overflowed)))
        return card(f"Cache with room for {self.batch} x {self.capacity:,} tokens", facts)


def kept_in_place(cache: Cache) -> Cache:
    """For a loop's carry. On a GPU, XLA loops over a transposed copy of the cache, and needs the memory for it.

    That saves attention a transpose in every step, but does nothing for recurrent states, which are large in a batch.
    """
    if not cuda_generation() or not _has_large_states(cache):
        return cache

    def pinned(array: jax.Array) -> jax.Array:
        return with_layout_constraint(array, Layout(tuple(range(array.ndim)))) if array.ndim > 3 else array

    return cache.with_arrays(map(pinned, cache.arrays(recurrent=True)), recurrent=True)


def copied_by_loop(cache: Cache) -> list[jax.Array]:
    """The arrays that `kept_in_place` leaves free to be copied."""
    recurrent = [] if _has_large_states(cache) else cache.arrays(recurrent=True)
    return [*cache.arrays(recurrent=False), *recurrent] if cuda_generation() else []


def _has_large_states(cache: Cache) -> bool:
    return bytes_of(cache.arrays(recurrent=True)) > _LARGEST_COPIED_STATES


def _forgets(axis: TokenAxis | None) -> bool:
    return axis is None or axis.most < _UNLIMITED


@functools.partial(jax.jit, static_argnums=(1, 2))
def _fitted(array: jax.Array, along: TokenAxis | None, capacity: int) -> jax.Array:
    """Padded or cut to the size that it has in a cache of this capacity."""
    if along is None:
        return array
    extra = min(capacity, along.most) - array.shape[along.axis]
    widths = [(0, extra * (axis == along.axis), 0) for axis in range(array.ndim)]
    return jax.lax.pad(array, jnp.zeros((), array.dtype), widths)


@functools.lru_cache(maxsize=256)
def _token_axes(mixer: MixerConfig) -> tuple[TokenAxis | None, ...]:
    """Found by comparing states of several capacities, so that no mixer can state them wrongly."""
    module, capacities, axes = mixer_class(mixer), (1, 5, _UNLIMITED), []
    states = [jax.eval_shape(functools.partial(module.empty_state, mixer, 3, size, "float32")) for size in capacities]
    for arrays in zip(*map(jax.tree.leaves, states), strict=True):
        sizes = list(zip(*(array.shape for array in arrays), strict=True))
        growing = [TokenAxis(axis, along[-1]) for axis, along in enumerate(sizes) if len(set(along)) > 1]
        regular = all(sizes[axis] == tuple(min(size, most) for size in capacities) for axis, most in growing)
        if sizes[:1] != [(3, 3, 3)] or len(growing) > 1 or not regular:
            raise ConfigError(
                f"each array in the state of {module.__name__} must begin with the batch axis, and either have one "
                f"axis as long as the capacity or not depend on it; for 3 rows of 5 tokens, one is {arrays[1].shape}"
            )
        axes.append(growing[0] if growing else None)
    return tuple(axes)


def reversible_tokens(mixer: MixerConfig) -> int:
    """How many tokens its state can hold, and still be taken back to any of them."""
    return min((axis.most if axis else 0 for axis in _token_axes(mixer)), default=_UNLIMITED)


@functools.lru_cache(maxsize=64)
def reversible_length(config: DecoderConfig) -> int:
    """The same of a whole cache."""
    return min(map(reversible_tokens, config.mixers))


def state_layout(mixer: MixerConfig, state: State, mesh: AnyMesh) -> Any:
    """The sharding of each of a layer's arrays, which is the one that its mixer works in."""
    heads, axes = declared(mixer_class(mixer), "head_axes")(mixer)

    def sharding(axis: int | None, array: jax.Array) -> NamedSharding:
        rows, split = mixer_split(mesh, array.shape[0], heads)
        return NamedSharding(mesh, P(rows) if axis is None else P(rows, *[None] * (axis - 1), split))

    def of_part(axis: int | None, part: Any) -> Any:
        return jax.tree.map(functools.partial(sharding, axis), part)

    return jax.tree.map(of_part, axes, state, is_leaf=lambda node: node is None)


def laid_out_state(mixer: MixerConfig, state: Any, mesh: AnyMesh | None) -> Any:
    if mesh is None or state is None:
        return state
    return jax.lax.with_sharding_constraint(state, state_layout(mixer, state, mesh))


def laid_out_cache(config: DecoderConfig, cache: Cache, mesh: AnyMesh | None) -> Cache:
    """Under a trace. The counts are whole on every device, because each process checks them."""
    layers = (laid_out_state(mixer, state, mesh) for mixer, state in zip(config.mixers, cache.layers, strict=True))
    return dataclasses.replace(laid_out(dataclasses.replace(cache, layers=()), mesh), layers=tuple(layers))


@functools.partial(jax.jit, static_argnums=range(6))
def empty_cache(
    config: DecoderConfig,
    batch: int,
    capacity: int,
    dtype: DTypeLike,
    key_value_dtype: DTypeLike | None = None,
    mesh: AnyMesh | None = None,
) -> Cache:
    """For a model of type `dtype`. `key_value_dtype` applies only to the states that grow with the sequence."""
    mixers = config.mixers
    layers = tuple(mixer_class(mixer).empty_state(mixer, batch, capacity, dtype) for mixer in mixers)
    counts, axes = jnp.zeros((2, batch), jnp.int32), tuple(axis for mixer in mixers for axis in _token_axes(mixer))
    cache = Cache(layers, counts[0], counts[1], jnp.zeros(batch, bool), capacity, axes)
    if key_value_dtype is not None:
        retyped = (x.astype(key_value_dtype) if x.dtype == dtype else x for x in cache.arrays(recurrent=False))
        cache = cache.with_arrays(retyped, recurrent=False)
    return laid_out_cache(config, cache, mesh)


def gather_rows(
    config: DecoderConfig,
    cache: Cache,
    rows: np.ndarray,
    capacity: int,
    mesh: AnyMesh | None,
    spent: Iterable[jax.Array] = (),
) -> Cache:
    """A new cache of these `rows` [n], whose tokens must fit its capacity.

    The old one's `spent` arrays are deleted a layer at a time, so that the device never holds both caches whole.
    """
    layers, doomed = [], set(map(id, spent))
    for mixer, state in zip(config.mixers, cache.layers, strict=True):
        layers.append(_rows_of_state(mixer, capacity, mesh, state, rows))
        for array in jax.tree.leaves(state):
            if id(array) in doomed:
                array.delete()
    counts = _rows_of_counts(mesh, (cache.lengths, cache.position_offsets, cache.overflowed), rows)
    return Cache(tuple(layers), *counts, capacity, cache.token_axes)  # type: ignore[call-arg]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _rows_of_state(mixer: MixerConfig, capacity: int, mesh: AnyMesh | None, state: State, rows: jax.Array) -> State:
    leaves, structure = jax.tree.flatten(state)
    leaves = [_fitted(leaf[rows], axis, capacity) for leaf, axis in zip(leaves, _token_axes(mixer), strict=True)]
    return laid_out_state(mixer, jax.tree.unflatten(structure, leaves), mesh)


@functools.partial(jax.jit, static_argnums=0)
def _rows_of_counts(mesh: AnyMesh | None, counts: Any, rows: jax.Array) -> Any:
    return laid_out(jax.tree.map(lambda leaf: leaf[rows], counts), mesh)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def copy_rows(config: DecoderConfig, target: Cache, source: Cache, slots: jax.Array) -> Cache:
    """`target`, which is consumed, with row i of `source` in `slots[i]`, unless that lies past the end.

    The whole slot is overwritten: a NaN left in it would survive any mask.
    """
    axes = [*target.token_axes, None, None, None]
    (many, structure), few = jax.tree.flatten(target), jax.tree.leaves(source)
    leaves = [
        old.at[slots].set(_fitted(new, axis, target.capacity), mode="drop")
        for old, new, axis in zip(many, few, axes, strict=True)
    ]
    return laid_out_cache(config, jax.tree.unflatten(structure, leaves), mesh_of(target))
