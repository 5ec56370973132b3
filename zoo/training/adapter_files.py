"""LoRA adapters in PEFT's format."""

import itertools
import json
import math
import os
import re
import statistics
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save

from zoo.checkpoint.source import TEMPLATE_FILES, Source, open_source
from zoo.checkpoint.tensors import FORMAT_KEY, FORMAT_VERSION, StoredTensor, read_header
from zoo.configs.fields import Fields
from zoo.errors import CheckpointError, ConfigError
from zoo.files import remove_leftovers, write_whole
from zoo.layers.adapted import LowRank
from zoo.training.lora import Site, tail_of

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
_ROOT = "base_model.model."
_FACTOR = re.compile(r"(.+?)(?:\.base_layer)?\.lora_A\.weight")
# With any of these an adapter is more than a sum of low-rank updates.
_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "layer_replication", "trainable_token_indices"),
    *("alora_invocation_tokens", "arrow_config", "kasa_config"),
)
# The other ways to start an adapter change the base model's weights too.
_PLAIN_STARTS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
_READ = ("peft_type", "peft_version", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora")
# These describe the training, or say which tensors there are. PEFT overrules fan_in_fan_out for a linear layer.
_CARRIED = re.compile(
    r"task_type|auto_mapping|base_model_name_or_path|revision|inference_mode|init_lora_weights|lora_dropout|bias"
    r"|(target|exclude)_modules|target_parameters|modules_to_save|layers_(to_transform|pattern)|fan_in_fan_out"
    r"|(loftq|eva|corda|astra|lora_ga|velora|monteclora|megatron|runtime)_config|megatron_core|qalora_group_size"
    r"|ensure_weight_tying"
)
_TRAINING_ONLY = re.compile(r"\.lora_(velora|monteclora)")
# From this version PEFT stores experts' factors as we do. Before, they made the transpose of the update.
_PEFT_VERSION = 0, 19


def write_adapter(
    folder: str | os.PathLike[str],
    sites: Mapping[str, Site],
    updates: Mapping[str, LowRank],
    *,
    base_model: str | None,
    overwrite: bool,
) -> None:
    target = Path(folder).expanduser()
    if not overwrite and any((target / name).exists() for name in (CONFIG_FILE, WEIGHTS_FILE)):
        raise CheckpointError(f"{folder} holds an adapter already; choose another folder, or pass overwrite=True")
    tensors = {}
    for name, update in updates.items():
        module, a, b = name, update.a, update.b
        if sites[name].experts:
            # PEFT wraps the experts' module once for each of its two banks, and gate_up's wrapper is the inner one.
            module, _, bank = name.rpartition(".")
            module += ".base_layer" if bank == "gate_up_proj" and f"{module}.down_proj" in updates else ""
            a, b = a.reshape(-1, a.shape[-1]), b.transpose(1, 2, 0).reshape(b.shape[1], -1)
        for letter, factor in (("A", a), ("B", b)):
            tensors[f"{_ROOT}{module}.lora_{letter}.weight"] = np.ascontiguousarray(factor)
    content = save(tensors, metadata={"format": "pt", FORMAT_KEY: str(FORMAT_VERSION)})
    try:
        remove_leftovers(target)
        write_whole(target / WEIGHTS_FILE, [content])
        write_whole(target / CONFIG_FILE, [json.dumps(_config(sites, updates, base_model), indent=2).encode()])
    except OSError as error:
        raise CheckpointError(f"cannot save to {folder}: {error}") from None


def open_adapter(
    adapter: str | os.PathLike[str], *, revision: str | None = None, subfolder: str | None = None
) -> Source:
    """From a folder or the hub."""
    files = [CONFIG_FILE, TEMPLATE_FILES[0]]
    return open_source(adapter, revision=revision, subfolder=subfolder, files=files, marker=CONFIG_FILE)


def read_adapter(
    source: Source, sites: Mapping[str, Site], is_base_weight: Callable[[StoredTensor], bool]
) -> dict[str, LowRank]:
    """Every tensor must find its place, or be a copy of one of the base model's, as trainers store the embeddings."""
    values = source.read_json(CONFIG_FILE)
    _check_plain_lora(values, source.name)
    source.fetch([WEIGHTS_FILE])
    if not (source.folder / WEIGHTS_FILE).is_file():
        raise CheckpointError(f"{source.name} has no {WEIGHTS_FILE}; a pickled .bin could run code, and is not read")
    unused, updates = read_header(source.folder / WEIGHTS_FILE), {}
    by_tail = {tail_of(name): name for name in sites}
    transposed = _predates_our_layout(values, source.folder / WEIGHTS_FILE)
    for key in list(unused):
        if (match := _FACTOR.fullmatch(key)) and (partner := key.replace(".lora_A.", ".lora_B.")) in unused:
            module = match[1].removeprefix(_ROOT)
            candidates = [by_tail.get(tail_of(module) + bank) for bank in ("", ".gate_up_proj", ".down_proj")]
            if names := [name for name in candidates if name and (sites[name].experts or name == candidates[0])]:
                factors = unused.pop(key), unused.pop(partner)
                name, a, b = _fitted({name: sites[name] for name in names}, *factors, transposed)
                own_name = f"{module}.{name.rpartition('.')[2]}" if sites[name].experts else module
                if experts := sites[name].experts:
                    _check_expert_count(values, own_name, experts, b.shape[-1])
                updates[name] = LowRank(a, b, sites[name].rows.start, _scale(values, own_name, b.shape[-1]))
    others = [key for key, tensor in unused.items() if not _TRAINING_ONLY.search(key) and not is_base_weight(tensor)]
    if others:
        raise CheckpointError(
            f"the adapter {source.name} has {len(others)} tensors that are no LoRA factors of this model's "
            f"projections, nor equal to its own weights, such as {min(others)}"
        )
    if not updates:
        raise CheckpointError(f"the adapter {source.name} has no LoRA factors")
    return updates


def _config(sites: Mapping[str, Site], updates: Mapping[str, LowRank], base_model: str | None) -> dict[str, Any]:
    ranks = {name: update.b.shape[-1] for name, update in updates.items()}
    alphas = {name: _tidy(update.scale * ranks[name]) for name, update in updates.items()}
    rank, alpha = statistics.mode(ranks.values()), statistics.mode(alphas.values())
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {name: own for name, own in ranks.items() if own != rank},
        "alpha_pattern": {name: own for name, own in alphas.items() if own != alpha},
        "target_modules": [name for name in updates if not sites[name].experts],
    }
    banks = [name for name in updates if sites[name].experts]
    # Without a version, a copy that lost the file's metadata would be read in the older layout.
    return config | {"target_parameters": banks, "peft_version": "{}.{}.0".format(*_PEFT_VERSION)} if banks else config


def _tidy(number: float) -> float:
    return round(number) if math.isclose(number, round(number)) else number


def _check_plain_lora(values: Mapping[str, Any], name: str) -> None:
    odd = [key for key in _VARIANTS if values.get(key)]
    odd += ["peft_type"] if values.get("peft_type", "LORA") != "LORA" else []
    odd += ["init_lora_weights"] if str(values.get("init_lora_weights", True)).lower() not in _PLAIN_STARTS else []
    if odd:
        raise ConfigError(f"the adapter {name} has {odd[0]}={values[odd[0]]!r}, and only plain LoRA is implemented")
    if unknown := [key for key, value in values.items() if value and key not in _READ and not _CARRIED.fullmatch(key)]:
        warnings.warn(f"the adapter {name} has settings that zoo does not know: {', '.join(unknown)}", stacklevel=4)


def _predates_our_layout(values: Mapping[str, Any], weights: Path) -> bool:
    """PEFT has stated its version since 0.18. Our own adapters of format 1 do not."""
    if version := re.match(r"(\d+)\.(\d+)", str(values.get("peft_version"))):
        return (int(version[1]), int(version[2])) < _PEFT_VERSION
    with safe_open(weights, "np") as file:
        return FORMAT_KEY not in (file.metadata() or {})


def _fitted(
    sites: Mapping[str, Site], a: StoredTensor, b: StoredTensor, transposed: bool
) -> tuple[str, np.ndarray, np.ndarray]:
    """The site that has these factors' shapes, which tell the experts' two banks apart, and the factors for it.

    `transposed` is the likelier layout of experts' factors, and decides where both would fit.
    """
    ranks = a.shape[0] if a.shape else 0
    for swapped, (name, (_, rows, columns, experts)) in itertools.product((transposed, not transposed), sites.items()):
        ins, outs = (len(rows), columns) if swapped and experts else (columns, len(rows))
        if ranks and not ranks % (experts or 1) and (a.shape, b.shape) == ((ranks, ins), (outs, ranks)):
            first, second = a.read().astype(np.float32), b.read().astype(np.float32)
            if not (np.isfinite(first).all() and np.isfinite(second).all()):
                raise CheckpointError(f"tensor {a.name} or its lora_B holds NaN or infinity")
            if not experts:
                return name, first, second
            first, second = first.reshape(experts, -1, ins), second.reshape(outs, -1, experts).transpose(2, 0, 1)
            return (name, second.mT, first.mT) if swapped else (name, first, second)
    wanted = " or ".join(f"[{len(site.rows)}, {site.columns}]" for site in sites.values())
    raise CheckpointError(
        f"tensor {a.name} is {list(a.shape)} and its lora_B {list(b.shape)}, which make no update of {wanted}; "
        "was the adapter trained on another model?"
    )


def _check_expert_count(values: Mapping[str, Any], module: str, experts: int, rank: int) -> None:
    """The experts' factors are stored end to end, so those of 8 at rank 2 have the shape of those of 4 at rank 4."""
    if (declared := _setting(values, "r", "rank_pattern", module)) != rank:
        raise CheckpointError(
            f"the adapter's {module} has {experts * rank} factors, and not {declared:g} for each of this model's "
            f"{experts} experts; load it on the model that it was trained on, and prune afterwards"
        )


def _scale(values: Mapping[str, Any], module: str, rank: int) -> float:
    alpha = _setting(values, "lora_alpha", "alpha_pattern", module)
    return alpha / (math.sqrt(rank) if values.get("use_rslora") else rank)


def _setting(values: Mapping[str, Any], key: str, exceptions: str, module: str) -> float:
    """A module's rank or alpha. PEFT's default for both is 8."""
    fields = Fields(values, CONFIG_FILE)
    patterns = fields.section(exceptions, {})
    try:
        own = next((pattern for pattern in patterns.values if re.fullmatch(rf"(.*\.)?({pattern})", module)), None)
    except re.error as error:
        raise ConfigError(f"{CONFIG_FILE}: a key of {exceptions} is no regular expression: {error}") from None
    return fields.number(key, 8) if own is None else patterns.number(own)
