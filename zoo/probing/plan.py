"""From a caller's records and edits to the probe that runs on the device, and from its results back."""

import contextlib
import dataclasses
import inspect
import numbers
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from zoo.configs.model import ModelConfig
from zoo.errors import InputError
from zoo.inputs.batch import is_traced
from zoo.inputs.buckets import length_bucket, power_of_two
from zoo.layers.experts import NO_EXPERT
from zoo.layers.weights import Params
from zoo.models import decoder
from zoo.models.computation import Computation, trace
from zoo.models.probe import TOWER_VALUES, Change, Probe, Site
from zoo.probing.requests import Edit, Extent, Place, Record
from zoo.probing.values import PATTERN, SOURCES, Value, values_of

# By name: an array, or one for each layer.
Values = dict[str, Any]


class Plan:
    """Checks the requests against a model and a batch, and traces the edits."""

    def __init__(
        self,
        config: ModelConfig,
        dtype: DTypeLike,
        extent: Extent,
        records: Sequence[Record],
        edits: Sequence[Edit],
        *,
        has_pictures: bool,
        in_one_pass: bool = False,
    ) -> None:
        self._config, self._values = config, values_of(config, dtype, extent.longest if in_one_pass else None)
        self.layers = {record.name: self._layers(record) for record in records}
        if not has_pictures and (unseen := [name for name in self.layers if name in TOWER_VALUES]):
            raise InputError(f"{unseen[0]} cannot be recorded, because the input has no image or video")
        self._changes: dict[tuple[str, int], tuple[Change, ...]] = {}
        for edit in edits:
            where = jax.device_put((extent.rows.astype(np.int32), *extent.ranges(edit.name, edit.positions)))
            for layer in self._layers(edit):
                change = Change(*self._traced(edit, layer), *where)
                self._changes[edit.name, layer] = (*self._changes.get((edit.name, layer), ()), change)
        with_pattern = {*self.layers.get(PATTERN, ()), *(layer for name, layer in self._changes if name == PATTERN)}
        if both := sorted(layer for layer in with_pattern if ("state", layer) in self._changes):
            raise InputError(f"layer {both[0]}'s state is edited, so its outputs follow from no {PATTERN} pattern")

    def probe(self, wanted: Mapping[str, Any]) -> Probe:
        """With every edit, and recording each name in `wanted` at its positions [batch, n], padded to a bucket."""
        probe = {key: Site(changes, {}) for key, changes in self._changes.items()}
        for name, positions in wanted.items():
            count, xp = positions.shape[1], jnp if is_traced(positions) else np
            spare = min(power_of_two(count), length_bucket(count)) - count
            padded = jax.device_put(xp.pad(positions, ((0, 0), (0, spare)), constant_values=-1))
            for layer in self.layers[name]:
                probe.setdefault((SOURCES.get(name, name), layer), Site((), {})).wanted[name] = padded
        return probe

    def zeros(self, name: str, layer: int, count: int) -> np.ndarray:
        """Room on the host for what the probe records of `count` tokens."""
        value = self._values[SOURCES.get(name, name)]
        return np.zeros((count, *value.shapes[layer]), value.dtype)

    def results(self, params: Params, recorded: Mapping[tuple[str, int], Any], real: Mapping[str, Any]) -> Values:
        """From arrays [..., n or more, ...], of which `real[name]` [..., n] marks the entries that hold a token."""
        results: Values = {}
        for name, layers in self.layers.items():
            value, asked = self._values[name], tuple(slice(size) for size in real[name].shape)
            arrays = {layer: recorded[name, layer][asked] for layer in layers}
            if name == PATTERN:
                arrays = {layer: array[..., : value.shapes[layer][1]] for layer, array in arrays.items()}
            elif name == "logits":
                arrays = {0: decoder.head(self._config.decoder, params["decoder"], arrays[0])}
            elif name == "expert_load":
                arrays = {layer: _load(ids, real[name], *value.shapes[layer]) for layer, ids in arrays.items()}
            results[name] = arrays if value.layered else arrays[0]
        return results

    def _layers(self, request: Record | Edit) -> tuple[int, ...]:
        name, given = request.name, request.layers
        if name == PATTERN and name not in self._values and "queries" in self._values:
            raise InputError(f"{PATTERN} patterns need a whole text in one pass; probe the prompt and its reply")
        if name not in self._values:
            raise InputError(f"this {self._config.family} model has no {name}; it has {', '.join(self._values)}")
        value = self._values[name]
        if given is None:
            return tuple(value.shapes)
        if not value.layered:
            raise InputError(f"{name} belongs to no layer, so leave layers out")
        depth = len(value.shapes if name == "tower_hidden" else self._config.decoder.blocks)
        layers = _layer_numbers(value, given, depth)
        if not layers or not set(layers) <= set(value.layers):
            raise InputError(f"layers={given!r} does not fit {name}, which is in layers {list(value.layers)}")
        return layers

    def _traced(self, edit: Edit, layer: int) -> tuple[Computation, list[jax.Array]]:
        value, what = self._values[edit.name], f"the edit of {edit.name}"
        shape, takes_place = value.shapes[layer], _needs_two_arguments(edit)

        def function(old: jax.Array, row: jax.Array, position: jax.Array) -> jax.Array:
            place = Place(row, position, layer if value.layered else None)
            own = old[..., : shape[-1]] if edit.name == PATTERN else old
            new = edit.function(own, place) if takes_place else edit.function(own)
            if not isinstance(new, numbers.Real) and getattr(new, "shape", None) not in (shape, ()):
                found = list(new.shape) if hasattr(new, "shape") else type(new).__name__
                raise InputError(f"{what} sees one token, and must return a number or {list(shape)}, not {found}")
            new = jnp.broadcast_to(jnp.asarray(new).astype(value.dtype), shape)
            if edit.name == PATTERN:
                return old.at[..., : shape[-1]].set(new)
            if edit.name != "expert_ids":
                return new
            (experts,) = self._values["router_logits"].shapes[layer]
            return jnp.where((new >= 0) & (new < experts), new, NO_EXPERT)

        index = jax.ShapeDtypeStruct((), jnp.int32)
        in_pass = (shape[0], length_bucket(shape[1])) if edit.name == PATTERN else shape
        computation, arrays = trace(what, function, jax.ShapeDtypeStruct(in_pass, value.dtype), index, index)
        if "custom_vjp" in str(computation.jaxpr):
            # Its backward rule is no part of the digest, so another's program must never serve it.
            computation = dataclasses.replace(computation, digest=uuid.uuid4().bytes)
        return computation, arrays


def _layer_numbers(value: Value, given: Any, depth: int) -> tuple[int, ...]:
    """A slice picks among the layers that have the value. Negative numbers count back from `depth`."""
    if isinstance(given, slice):
        # Any other slice is refused below.
        with contextlib.suppress(TypeError, ValueError):
            return tuple(layer for layer in range(depth)[given] if layer in value.shapes)
    given = given.tolist() if hasattr(given, "tolist") and not is_traced(given) else given
    listed = list(given) if isinstance(given, Iterable) and not is_traced(given) else [given]
    if not all(isinstance(layer, numbers.Integral) and not isinstance(layer, bool) for layer in listed):
        raise InputError(f"the layers of {value.name} must be plain whole numbers, or a slice of such, not {given!r}")
    return tuple(dict.fromkeys(int(layer) + depth * int(layer < 0) for layer in listed))


def _needs_two_arguments(edit: Edit) -> bool:
    try:
        signature = inspect.signature(edit.function)
    except ValueError:
        return False
    for arguments in ([None], [None, None]):
        try:
            signature.bind(*arguments)
        except TypeError:
            continue
        return len(arguments) == 2
    raise InputError(f"the edit of {edit.name} must take (value) or (value, place), not {signature}")


def _load(ids: Any, real: Any, experts: int) -> jax.Array:
    """Ids [..., n, k] -> counts [..., experts]."""
    return jnp.sum((jnp.asarray(ids)[..., None] == jnp.arange(experts)) & real[..., None, None], axis=(-3, -2))
