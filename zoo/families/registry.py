"""From config.json to a family and its config, and back."""

import dataclasses
import json
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from zoo.checkpoint.origin import Origin
from zoo.configs.fields import Fields
from zoo.configs.model import ModelConfig
from zoo.configs.overrides import SECTIONS, apply_overrides
from zoo.configs.processor_files import settings_files
from zoo.configs.quantization import read_fp8_format
from zoo.errors import ConfigError
from zoo.families import custom, drama3, ling3, llama, qwen2, qwen2_5_vl, qwen3, qwen3_5, qwen3_vl
from zoo.families.family import Family
from zoo.inputs.processor import Sight

FAMILIES: dict[str, Family] = {
    model_type: family
    for family in (
        custom.CUSTOM,
        drama3.DRAMA3,
        ling3.LING3,
        ling3.LING3_VL,
        llama.LLAMA,
        qwen2.QWEN2,
        qwen2_5_vl.QWEN2_5_VL,
        qwen3.QWEN3,
        qwen3.QWEN3_MOE,
        qwen3_vl.QWEN3_VL,
        qwen3_vl.QWEN3_VL_MOE,
        qwen3_5.QWEN3_5,
        qwen3_5.QWEN3_5_MOE,
    )
    for model_type in family.model_types
}

PATCH_SIZES = ("patch_size", "temporal_patch_size", "merge_size")
# Keys that describe training, generation or the tool that saved the file, and leave the model's function alone.
_HARMLESS = re.compile(
    r"_.*|.*_token_ids?|.*dropout.*|.*dtype|.*_version|.*_loss.*|(mtp|output|unsloth)_.*|architectures|auto_map"
    r"|model_type|initializer_range|use_cache|pretraining_tp|is_llama_config|transformers\.js_config|id2label"
    r"|label2id|problem_type|return_dict|is_encoder_decoder|chunk_size_feed_forward|name_or_path"
)


def family_of(config: ModelConfig) -> Family:
    return FAMILIES[Fields({"family": config.family}, "the config").choice("family", FAMILIES)]


def read_config(values: Mapping[str, Any], overrides: Mapping[str, Any] | None = None) -> ModelConfig:
    """Keys of the file that no reader knows get a warning; in `overrides` they are an error."""
    fields = Fields(apply_overrides(values, overrides or {}))
    family = FAMILIES[fields.choice("model_type", FAMILIES)]
    read_fp8_format(fields)
    config = family.read_config(fields)

    read = {key.rpartition(".")[2] for key in fields.consulted}
    if unknown := [key for key, _ in _settings(overrides or {}) if key not in read]:
        raise ConfigError(f"the override {unknown[0]} is no option of a {config.family} model")
    unread = [key for key, value in _settings(values) if value and key not in read and not _HARMLESS.fullmatch(key)]
    if unread:
        warnings.warn(
            f"config.json has keys that a {config.family} model does not use: {', '.join(sorted(set(unread)))}",
            stacklevel=2,
        )
    return config


def write_config(config: ModelConfig) -> dict[str, Any]:
    family = family_of(config)
    values = family.write_config(config)
    if family.read_config(Fields(values)) != config:
        raise ConfigError(f"this config has layers that the config.json of a {config.family} model cannot describe")
    return values


def _settings(values: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The keys of a config and of its sections, with their values."""
    for key, value in values.items():
        if key in SECTIONS and isinstance(value, Mapping):
            yield from value.items()
        else:
            yield key, value


def published_origin(config: ModelConfig, dtype: np.dtype) -> Origin:
    """The files and names under which a model that came from no checkpoint is saved."""
    family = family_of(config)
    files = {"config.json": json.dumps({**write_config(config), "dtype": dtype.name}, indent=2).encode()}
    if (sight := default_sight(config)) is not None:
        files |= settings_files(sight.images, sight.videos)
    return Origin(files, family.name_table(config, {}))


def default_sight(config: ModelConfig) -> Sight | None:
    """The family's media settings, with the tower's own patch sizes."""
    sight, tower = family_of(config).sight, config.vision
    if sight is None or tower is None:
        return None
    sizes = {key: getattr(tower, key) for key in PATCH_SIZES}
    images, videos = dataclasses.replace(sight.images, **sizes), dataclasses.replace(sight.videos, **sizes)
    return dataclasses.replace(sight, images=images, videos=videos)
