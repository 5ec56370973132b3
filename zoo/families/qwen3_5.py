"""Qwen3.5 and 3.6, dense and routed: Gated DeltaNet with a gated attention layer every few, and a vision tower."""

import functools
from typing import Any

from zoo.checkpoint.names import NameTable
from zoo.checkpoint.reader import Listing
from zoo.configs.fields import Fields
from zoo.configs.media import QWEN3_VL_IMAGES, QWEN3_VL_VIDEOS
from zoo.configs.model import ModelConfig
from zoo.configs.presets import QWEN3_5_TOKENS
from zoo.encoders.patches import GridPreprocessor
from zoo.families.common import hybrid, vision
from zoo.families.common.text_names import decoder_table, draft_head_table
from zoo.families.common.vision import timestamped_rule
from zoo.families.family import Family


def read_config(family: str, fields: Fields) -> ModelConfig:
    decoder = hybrid.read_decoder(fields, routed=family == "qwen3_5_moe", theta=10_000.0, sections=(11, 11, 10))
    if "vision_config" not in fields:
        return ModelConfig(family, decoder)
    section = fields.section("vision_config")
    section.expect(deepstack_visual_indexes=[])
    return ModelConfig(
        family, decoder, vision.read_qwen3_tower(section), vision.read_media_tokens(fields, QWEN3_5_TOKENS)
    )


def write_config(config: ModelConfig) -> dict[str, Any]:
    text = {"model_type": f"{config.family}_text", **hybrid.write_decoder(config.decoder)}
    name = "Qwen3_5Moe" if config.family == "qwen3_5_moe" else "Qwen3_5"
    if config.vision is None:
        return {"architectures": [f"{name}ForCausalLM"], **text}
    return {"architectures": [f"{name}ForConditionalGeneration"], **vision.write_multimodal(config, text)}


def name_table(config: ModelConfig, listing: Listing) -> NameTable:
    table = decoder_table(config, listing, root="model.language_model.", experts="fused")
    return vision.add_tower(table, config.vision, listing)


QWEN3_5, QWEN3_5_MOE = (
    Family(
        (name, f"{name}_text"),
        functools.partial(read_config, name),
        write_config,
        name_table,
        GridPreprocessor(QWEN3_VL_IMAGES, QWEN3_VL_VIDEOS, timestamped_rule),
        draft_head=draft_head_table,
    )
    for name in ("qwen3_5", "qwen3_5_moe")
)
