"""Choosing experts by their measured use, and the model that has only those."""

import dataclasses
import json
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, get_args

import jax
import numpy as np
from jax.sharding import Mesh

from zoo.arguments import whole_number
from zoo.checkpoint.origin import Origin
from zoo.configs.decoder import MoeConfig
from zoo.configs.fields import Fields, parse_json
from zoo.configs.model import ModelConfig
from zoo.errors import ConfigError, InputError
from zoo.families.common.text_config import text_section
from zoo.families.custom import CUSTOM
from zoo.families.registry import family_of, origin_with_config
from zoo.inputs.batch import Inputs
from zoo.language_model import LanguageModel
from zoo.layers.weights import Params
from zoo.memory.offload.options import Offload
from zoo.models.offloaded import OffloadedExperts
from zoo.models.placing import distribute, replicated
from zoo.models.programs import ProgramCache
from zoo.steps.checks import non_finite, require_decoder

Measure = Literal["weights", "counts", "outputs"]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ExpertUse:
    """For each routed layer, [experts]: how many of the `tokens` chose each, and the sum of the weights they gave it.

    `outputs` sums the square of that weight times the size of what the layer added to the token. It keeps the rare
    experts that write a first token's huge activations, on which attention in later layers depends.
    Where experts are routed in groups, a choice takes equally many from each group.
    """

    tokens: int
    counts: dict[int, np.ndarray]
    weights: dict[int, np.ndarray]
    layers: Mapping[int, MoeConfig]
    outputs: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)

    def top(self, count: int, *, by: Measure = "weights") -> dict[int, list[int]]:
        """The `count` most used experts of each layer, or all in a layer that has no more."""
        count = whole_number("count", count)
        return self._chosen(by, lambda moe, use: count)

    def covering(self, share: float, *, by: Measure = "weights") -> dict[int, list[int]]:
        """The fewest experts that make up this share of each layer's use, and are enough for its router."""
        if not isinstance(share, numbers.Real) or not 0 < float(share) <= 1:
            raise InputError(f"share must be above 0 and at most 1, not {share!r}")

        def enough(moe: MoeConfig, use: np.ndarray) -> int:
            so_far, groups = np.cumsum(use), _groups(moe)
            count = int(np.searchsorted(so_far, share * so_far[-1])) + 1
            fewest = moe.top_k if moe.grouped is None else groups * max(2, -(-moe.top_k // moe.grouped.kept_groups))
            return max(-(-count // groups) * groups, fewest)

        return self._chosen(by, enough)

    def __repr__(self) -> str:
        used = [int(np.count_nonzero(counts)) for counts in self.counts.values()]
        return f"ExpertUse({self.tokens} tokens, {len(used)} layers, {min(used)} to {max(used)} experts used in each)"

    def _chosen(self, by: Measure, count_for: Callable[[MoeConfig, np.ndarray], int]) -> dict[int, list[int]]:
        if by not in get_args(Measure):
            raise InputError(f'by must be "weights", "counts" or "outputs", not {by!r}')
        chosen = {}
        for layer, moe in self.layers.items():
            use = getattr(self, by)[layer]
            by_group = np.arange(moe.experts).reshape(_groups(moe), -1)
            # Each group's best, then each group's second best, and so on.
            ranked = np.take_along_axis(by_group, np.argsort(-use[by_group], kind="stable"), axis=1).T.ravel()
            # One huge output would make up any share of them all.
            shares = self.weights[layer] if by == "outputs" else use
            chosen[layer] = sorted(ranked[: count_for(moe, shares[ranked])].tolist())
        return chosen


def routed_layers(config: ModelConfig) -> dict[int, MoeConfig]:
    if not (routed := config.decoder.routed_layers):
        raise InputError(f"this {config.family} model has no routed experts")
    return routed


def pruned(model: Any, kept: Mapping[int, Any]) -> Any:
    """As `Model.prune_experts`. Offloaded experts that are kept move to the device."""
    require_decoder(model.params)
    layers = routed_layers(model.config)
    if not isinstance(kept, Mapping):
        raise InputError("prune_experts takes {layer: expert ids}, such as model.expert_use(data).top(count)")
    if unknown := [layer for layer in kept if layer not in layers]:
        raise InputError(f"layer {unknown[0]!r} has no routed experts; those that do are {list(layers)}")
    blocks, chosen = list(model.config.decoder.blocks), {}
    for layer, moe in layers.items():
        chosen[layer] = _checked_ids(layer, moe, kept.get(layer, range(moe.experts)))
        try:
            smaller = dataclasses.replace(moe, experts=len(chosen[layer]))
        except ConfigError as error:
            raise InputError(f"layer {layer} keeps too few experts: {error}") from None
        blocks[layer] = dataclasses.replace(blocks[layer], feed_forward=smaller)
    config = dataclasses.replace(model.config, decoder=dataclasses.replace(model.config.decoder, blocks=tuple(blocks)))
    origin = model.origin and pruned_origin(origin_with_config(model.origin, model.config), config)

    weights = dict(model.params["decoder"]["blocks"])
    for layer, ids in chosen.items():
        feed_forward = weights[layer]["feed_forward"]
        if ids.tolist() != list(range(layers[layer].experts)) or not isinstance(feed_forward["experts"], Mapping):
            weights[layer] = {**weights[layer], "feed_forward": _with_experts(feed_forward, ids, model.mesh)}
    params = {**model.params, "decoder": {**model.params["decoder"], "blocks": weights}}
    changes = {"config": config, "params": params, "origin": origin}
    return dataclasses.replace(model, **changes, programs=ProgramCache(model.programs.limit), offload=Offload())


def _groups(moe: MoeConfig) -> int:
    return 1 if moe.grouped is None else moe.grouped.groups


def _checked_ids(layer: int, moe: MoeConfig, given: Any) -> np.ndarray:
    try:
        ids = np.asarray(sorted(given) if isinstance(given, set | frozenset) else given)
    except (TypeError, ValueError):
        ids = np.zeros(0)
    if ids.ndim != 1 or not ids.size or ids.dtype.kind not in "iu":
        raise InputError(f"layer {layer} needs a list of the ids of the experts to keep, not {given!r}")
    if (outside := ids[(ids < 0) | (ids >= moe.experts)]).size:
        raise InputError(f"layer {layer} has experts 0 to {moe.experts - 1}, not {outside[0]}")
    if (times := np.bincount(ids)).max() > 1:
        raise InputError(f"expert {times.argmax()} of layer {layer} is kept twice")
    groups = _groups(moe)
    if not np.array_equal(ids // (moe.experts // groups), np.arange(groups).repeat(len(ids) // groups)):
        raise InputError(f"layer {layer} routes in {groups} groups, so it must keep equally many of each, in order")
    return ids


def _with_experts(feed_forward: Params, ids: np.ndarray, mesh: Mesh | None) -> Params:
    """Every array of a router or a bank, quantised or not, begins with the axis of experts."""

    def kept(weights: Any, axis: str | None) -> Params:
        if isinstance(weights, OffloadedExperts):
            return {name: jax.device_put(jax.device_get(weights.bank(name))[ids]) for name in weights.layout}
        if mesh is None:
            return {name: weight[ids] for name, weight in weights.items()}
        on_host = jax.device_get(replicated(weights, mesh))
        return {name: distribute(mesh, axis, weight[ids]) for name, weight in on_host.items()}

    router, experts = kept(feed_forward["router"], None), kept(feed_forward["experts"], "expert")
    return {**feed_forward, "router": router, "experts": experts}


_PER_LAYER = "num_experts_per_layer"


def pruned_origin(origin: Origin, config: ModelConfig) -> Origin:
    """`config` is that of the origin's model, with fewer experts. Every other key and name stays as it was stored."""
    values = _with_counts(parse_json(origin.files["config.json"], "config.json"), config)
    files = {**origin.files, "config.json": json.dumps(values, indent=2).encode()}
    table = origin.table.shortened(LanguageModel(config))
    # Saving copies the stored tensors that no weight uses, and these must not be among them.
    removed = origin.table.stored_shapes().keys() - table.stored_shapes().keys()
    tensors = {name: tensor for name, tensor in origin.tensors.items() if name not in removed}
    return dataclasses.replace(origin, files=files, table=table, tensors=tensors, config=config)


def _with_counts(values: dict[str, Any], config: ModelConfig) -> dict[str, Any]:
    family = family_of(config)
    if family is CUSTOM:
        return values | family.write_config(config)
    counts = [b.feed_forward.experts if isinstance(b.feed_forward, MoeConfig) else 0 for b in config.decoder.blocks]
    text = {key: value for key, value in text_section(Fields(values)).values.items() if key != _PER_LAYER}
    text |= {key: max(counts) for key in ("num_experts", "num_local_experts") if key in text}
    # Equal counts need no key of ours, so other engines open the checkpoint too.
    text |= {_PER_LAYER: counts} if len(set(counts) - {0}) > 1 else {}
    values = values | {"text_config": text} if values.get("text_config") else text
    if family.read_config(Fields(values)).decoder.blocks != config.decoder.blocks:
        raise ConfigError(
            f"the config.json of a {config.family} model has one count of experts for all layers, and cannot "
            f"describe {[count for count in counts if count]}; keep equally many in each, as ExpertUse.top does"
        )
    return values


def measure_use(model: Any, data: Iterable[Any], options: Mapping[str, Any]) -> ExpertUse:
    """As `Model.expert_use`."""
    layers = routed_layers(model.config)
    if isinstance(data, str | Mapping) or not isinstance(data, Iterable):
        raise InputError("expert_use takes a list of prompts, or of Inputs")
    counts = {layer: np.zeros(moe.experts, np.int64) for layer, moe in layers.items()}
    weights, outputs = ({layer: np.zeros(moe.experts) for layer, moe in layers.items()} for _ in range(2))
    names, tokens = ("expert_ids", "expert_weights", "feed_forward_output"), 0
    for index, item in enumerate(data):
        try:
            inputs = item if isinstance(item, Inputs) else model.prepare(item, **options)
            values = replicated(model.probe(inputs, names), model.mesh)
        except InputError as error:
            raise type(error)(f"item {index}: {error}") from None
        valid = np.asarray(inputs.valid)
        tokens += int(valid.sum())
        for layer, moe in layers.items():
            ids, shares, added = (np.asarray(values[name][layer])[valid] for name in names)
            if not np.isfinite(shares).all():
                raise non_finite(f"router scores of layer {layer}", model.dtype)
            sizes = np.linalg.norm(added.astype(np.float32), axis=-1, keepdims=True)
            for sums, terms in ((weights, shares), (outputs, (shares * sizes) ** 2)):
                sums[layer] += np.bincount(ids.ravel(), terms.ravel(), minlength=moe.experts)
            counts[layer] += np.bincount(ids.ravel(), minlength=moe.experts)
    if not tokens:
        raise InputError("expert_use was given no tokens")
    return ExpertUse(tokens, counts, weights, layers, outputs)
