"""From config.json to a family and its config, and back."""

import dataclasses
import json
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from zoo.checkpoint.origin import Origin
from zoo.configs import quantization
from zoo.configs.fields import Fields, parse_json
from zoo.configs.model import ModelConfig
from zoo.configs.overrides import SECTIONS, THINKER, apply_overrides
from zoo.encoders.encoder import encoder_class
from zoo.errors import ConfigError
from zoo.families import (
    custom,
    drama3,
    gemma4,
    glm_ocr,
    granite_moe,
    idefics3,
    lfm2,
    lfm2_vl,
    ling3,
    llama,
    minicpm,
    paddleocr_vl,
    qwen2,
    qwen2_5_vl,
    qwen3,
    qwen3_5,
    qwen3_asr,
    qwen3_vl,
)
from zoo.families.family import Family
from zoo.inputs.preprocessor import Preprocessor

FAMILIES: dict[str, Family] = {
    model_type: family
    for family in (
        custom.CUSTOM,
        drama3.DRAMA3,
        gemma4.GEMMA4,
        glm_ocr.GLM_OCR,
        granite_moe.GRANITE_MOE,
        idefics3.IDEFICS3,
        lfm2.LFM2,
        lfm2.LFM2_MOE,
        lfm2_vl.LFM2_VL,
        ling3.LING3,
        ling3.LING3_VL,
        llama.LLAMA,
        llama.MISTRAL,
        minicpm.MINICPM,
        paddleocr_vl.PADDLEOCR_VL,
        qwen2.QWEN2,
        qwen2_5_vl.QWEN2_5_VL,
        qwen3.QWEN3,
        qwen3.QWEN3_MOE,
        qwen3_asr.QWEN3_ASR,
        qwen3_vl.QWEN3_VL,
        qwen3_vl.QWEN3_VL_MOE,
        qwen3_5.QWEN3_5,
        qwen3_5.QWEN3_5_MOE,
    )
    for model_type in family.model_types
}

_NOT_YET = {
    "hunyuan_vl": "HunyuanOCR",
    **dict.fromkeys(("deepseek_vl_v2", "deepseek_ocr2"), "DeepSeek-OCR or DeepSeek-VL2"),
    "glmasr": "GLM-ASR",
    "fun_asr_nano": "Fun-ASR",
    **dict.fromkeys(("voxcpm", "voxcpm2"), "VoxCPM"),
}

# Keys that describe training, generation or the tool that saved the file, and leave the model's function alone.
_HARMLESS = re.compile(
    r"_.*|.*_token_ids?|.*dropout.*|.*dtype|.*_version|.*_loss.*|(mtp|output|unsloth)_.*|architectures|auto_map"
    r"|model_type|initializer_range|use_cache|pretraining_tp|is_llama_config|transformers\.js_config|id2label"
    r"|label2id|problem_type|return_dict|is_encoder_decoder|chunk_size_feed_forward|name_or_path"
    # transformers 4 saved its defaults for generating into every section.
    r"|m(ax|in)_length|(length|repetition)_penalty|num_(beams|beam_groups|return_sequences)|temperature|top_[kp]|typical_p"
)


def family_of(config: ModelConfig) -> Family:
    return FAMILIES[Fields({"family": config.family}, "the config").choice("family", FAMILIES)]


def read_config(values: Mapping[str, Any], overrides: Mapping[str, Any] | None = None) -> ModelConfig:
    """Keys of the file that no reader knows get a warning; in `overrides` they are an error."""
    fields = Fields(apply_overrides(values, overrides or {}))
    kind = str(fields.get("model_type", None) or fields.get("architecture", None))
    if kind in _NOT_YET and kind not in FAMILIES:
        raise ConfigError(f"this is {_NOT_YET[kind]} ({kind}), which is not implemented")
    family = FAMILIES[fields.choice("model_type", FAMILIES)]
    quantization.read_fp8_format(fields)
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
        if key == THINKER and isinstance(value, Mapping):
            yield from _settings(value)
        elif key in SECTIONS and isinstance(value, Mapping):
            yield from value.items()
        else:
            yield key, value


def published_origin(config: ModelConfig, dtype: np.dtype) -> Origin:
    """The files and names under which a model that came from no checkpoint is saved."""
    family = family_of(config)
    files = {"config.json": json.dumps({**write_config(config), "dtype": dtype.name}, indent=2).encode()}
    if (sight := read_sight(config, {})) is not None:
        files |= sight.files()
    return Origin(files, family.name_table(config, {}), config=config)


def origin_with_config(origin: Origin, config: ModelConfig) -> Origin:
    """The origin, with a config.json that describes `config`. Other keys and the tensors' names stay where they can."""
    if origin.config is None or origin.config == config:
        return origin
    family, stored = family_of(config), parse_json(origin.files["config.json"], "config.json")
    values = apply_overrides(
        stored, _changes(family_of(origin.config).write_config(origin.config), family.write_config(config))
    )
    try:
        is_described = FAMILIES[values["model_type"]].read_config(Fields(values)) == config
    except ConfigError:
        is_described = False
    if not is_described:
        kept = {key: value for key, value in stored.items() if _HARMLESS.fullmatch(key) or key == quantization.KEY}
        values = kept | write_config(config)
    files, table = {**origin.files, "config.json": json.dumps(values, indent=2).encode()}, family.name_table(config, {})
    if table.stored_shapes() == family_of(origin.config).name_table(origin.config, {}).stored_shapes():
        return dataclasses.replace(origin, files=files, config=config)
    # These are other weights, so nothing is copied from the old files.
    values.pop(quantization.KEY, None)
    files["config.json"] = json.dumps(values, indent=2).encode()
    return Origin(files, table, head_reduced=origin.head_reduced, config=config)


def _changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """As overrides, which find a key of the text model whether or not it has a section."""
    changes = {key: new.get(key) for key in {**old, **new} if old.get(key) != new.get(key)}
    for key in SECTIONS:
        if isinstance(changes.get(key), Mapping) and isinstance(old.get(key), Mapping):
            changes[key] = _changes(old[key], new[key])
    return (changes.pop("text_config", None) or {}) | changes


def read_sight(config: ModelConfig, files: Mapping[str, bytes]) -> Preprocessor | None:
    """The preprocessor of the family, or else of its encoder, with the settings in these files."""
    if config.vision is None:
        return None
    family = FAMILIES.get(config.family)
    sight = (family and family.sight) or encoder_class(config.vision).preprocessor(config)
    return sight and sight.read(config, files)
