"""Where a model takes low-rank updates, and adding, finding and merging them."""

import dataclasses
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from zoo.checkpoint.origin import Origin
from zoo.checkpoint.tensors import StoredTensor
from zoo.configs.model import ModelConfig
from zoo.errors import InputError
from zoo.families.registry import family_of
from zoo.layers.adapted import Adapted, LowRank, as_array
from zoo.layers.quantized import Quantized, Stacked
from zoo.layers.weights import Params, Path, leaves_of, nest, replacements_in, shape_of
from zoo.models.offloaded import offloaded_experts
from zoo.models.placing import distribute, mesh_of_params, replicated
from zoo.training.trainable import as_patterns, matching

ALL_LINEAR = "all-linear"


class Site(NamedTuple):
    """A projection that transformers has as one module: these `rows` of the matrix at `path`, for each expert."""

    path: Path
    rows: range
    columns: int
    experts: int | None = None


def sites_of(config: ModelConfig, params: Params) -> dict[str, Site]:
    """By the names that transformers gives them in memory, which are PEFT's."""
    table, sites = family_of(config).name_table(config, {}), {}
    # What a user's module does with a matrix of that name is not known.
    replaced = replacements_in(params)
    held = {
        path for path in table.entries if path[0] in params and not any(path[:n] in replaced for n in range(len(path)))
    }
    for path, entries in table.entries.items():
        if path not in held or not table.weights[path].quantizable or "vocab" in table.weights[path].axes:
            continue
        *experts, rows, columns = shape_of(table.weights[path])
        if experts:
            router = table.entries[(*path[:-2], "router", "weight")][0].name
            steps = zip(entries[0].name.split("."), router.split("."), strict=False)
            module = ".".join(step for step, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], steps))
            sites[f"{module}.experts.{path[-1]}_proj"] = Site(path, range(rows), columns, *experts)
        else:
            plain = [entry for entry in entries if entry.shape == (len(entry.rows), columns)]
            sites |= {entry.name.removesuffix(".weight"): Site(path, entry.rows, columns) for entry in plain}
    layers = "model.language_model.layers." if config.vision else "model.layers."
    return {
        re.sub(
            r"^(model\.)?visual\.", "model.visual.", re.sub(r"^model\.(language_model\.)?layers\.", layers, name)
        ): site
        for name, site in sites.items()
    }


def tail_of(name: str) -> str:
    """Without the start, which differs between versions of transformers and between a model's classes."""
    return re.sub(r"^((base_model|model|language_model)\.)*", "", name)


def is_base_weight(config: ModelConfig, params: Params, origin: Origin | None, tensor: StoredTensor) -> bool:
    """Whether an adapter's tensor is one of this model's weights, as far as the coarser of their types can tell."""
    table = origin.table if origin else family_of(config).name_table(config, {})
    name, leaves = (
        re.sub(r"\.(base_layer|modules_to_save|original_module)\.", ".", tail_of(tensor.name)),
        dict(leaves_of(params)),
    )
    places = {tail_of(entry.name): (path, entry) for path, entries in table.entries.items() for entry in entries}
    if name == "lm_head.weight" and name not in places:
        name = tail_of(table.entries["decoder", "embedding", "weight"][0].name)
    if name not in places or (entry := places[name][1]).shape != tensor.shape:
        return False
    leaf, theirs = leaves.get(places[name][0]), tensor.read()
    if isinstance(leaf, jax.Array) and not (origin and origin.head_reduced):
        ours = entry.from_region(np.asarray(replicated(leaf, mesh_of_params(params)))[entry.region])
    elif origin and entry.name in origin.tensors and entry.format is None:
        ours = origin.tensors[entry.name].read()
    else:
        return False
    return np.array_equal(theirs.astype(ours.dtype), ours) or np.array_equal(ours.astype(theirs.dtype), theirs)


def new_updates(
    sites: Mapping[str, Site], targets: str | Sequence[str], rank: int, alpha: float, seed: int
) -> dict[str, LowRank]:
    """They change nothing yet, since each `b` is zero. Routed experts match only patterns that say "experts"."""
    chosen: set[str] = set()
    for pattern in as_patterns(targets, "targets"):
        names = [name for name, site in sites.items() if site.experts is None or "experts" in pattern]
        if pattern == ALL_LINEAR:
            chosen |= {name for name in names if sites[name].path[0] == "decoder"}
        else:
            chosen |= matching(names, [pattern], "projection")
    if not chosen:
        raise InputError(f"the targets {targets!r} name no projection of this model")
    rng, updates = np.random.default_rng(seed), {}
    for name in sorted(chosen):
        _, rows, columns, experts = sites[name]
        each = () if experts is None else (experts,)
        a = (2 * rng.random((*each, rank, columns), np.float32) - 1) * np.float32(columns**-0.5)
        updates[name] = LowRank(a, np.zeros((*each, len(rows), rank), np.float32), rows.start, alpha / rank)
    return updates


def attach(params: Params, sites: Mapping[str, Site], updates: Mapping[str, LowRank]) -> Params:
    """`params` with these updates, which are on the host, beside their matrices."""
    if has_adapter(params):
        raise InputError("this model has an adapter already; start from the base model, or from model.merged()")
    if offloaded_experts(params.get("decoder", {})) and any(sites[name].experts for name in updates):
        raise InputError("offloaded experts take no adapter; merge it and save, then offload the result")
    leaves, mesh = dict(leaves_of(params)), mesh_of_params(params)

    def placed(update: LowRank, axis: str | None) -> LowRank:
        return jax.tree.map(lambda part: jnp.asarray(part) if mesh is None else distribute(mesh, axis, part), update)

    for name in sorted(updates, key=lambda name: updates[name].start):
        leaf = leaves[sites[name].path]
        held = leaf if isinstance(leaf, Adapted) else Adapted(leaf, ())
        update = placed(updates[name], "expert" if sites[name].experts else None)
        leaves[sites[name].path] = Adapted(held.base, (*held.updates, update))
    return nest(leaves)


def updates_in(params: Params, sites: Mapping[str, Site]) -> dict[str, LowRank]:
    """What `attach` was given, as it is now."""
    leaves, mesh, found = dict(leaves_of(params)), mesh_of_params(params), {}
    for name, site in sites.items():
        for update in getattr(leaves.get(site.path), "updates", ()):
            if update.start == site.rows.start:
                a, b = jax.device_get(replicated((update.a, update.b), mesh))
                # A mesh may have padded the experts.
                found[name] = dataclasses.replace(update, a=a[: site.experts], b=b[: site.experts])
    return found


def has_adapter(params: Params) -> bool:
    return any(isinstance(leaf, Adapted) for _, leaf in leaves_of(params))


def changes_anything(params: Params) -> bool:
    """Whether there is an adapter that is not new."""
    return any(update.b.any() for _, leaf in leaves_of(params) for update in getattr(leaf, "updates", ()))


def without_adapter(params: Params) -> Params:
    return nest({path: leaf.base if isinstance(leaf, Adapted) else leaf for path, leaf in leaves_of(params)})


def merge(params: Params) -> Params:
    """Plain arrays throughout. Quantised matrices are widened, since rounding again would lose most of an update."""

    def plain(leaf: Any) -> Any:
        if not isinstance(leaf, Adapted | Quantized | Stacked):
            return leaf
        return jax.device_put(jax.jit(as_array)(leaf), jax.tree.leaves(leaf)[0].sharding)

    return nest({path: plain(leaf) for path, leaf in leaves_of(params)})
