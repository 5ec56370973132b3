"""Qwen3-VL, dense and routed: the Qwen3 decoder with three position axes, and deepstack features."""

import functools
from typing import Any

from zoo.checkpoint.names import NameTable
from zoo.checkpoint.reader import Listing
from zoo.configs.fields import Fields
from zoo.configs.media import QWEN3_VL_IMAGES, QWEN3_VL_VIDEOS
from zoo.configs.model import ModelConfig
from zoo.configs.presets import QWEN_VL_TOKENS
from zoo.encoders.patches import GridPreprocessor
from zoo.families.common import text_config, vision
from zoo.families.common.rope import read_rope
from zoo.families.common.text_names import decoder_table
from zoo.families.common.vision import timestamped_rule
from zoo.families.family import Family


def read_config(family: str, fields: Fields) -> ModelConfig:
    text, routed = fields.section("text_config"), family == "qwen3_vl_moe"
    text.expect(use_sliding_window=False, norm_topk_prob=True)
    attention = text_config.read_attention(text, head_dim=None if routed else 128, qk_norm=True)
    decoder = text_config.read_decoder(
        fields,
        text_config.read_windowed_layers(text, attention),
        text_config.read_sparse_layers(text, text_config.read_moe(text, normalize=True))
        if routed
        else text_config.read_mlp(text),
        read_rope(text, attention.head_dim, theta=500_000.0, sections=(24, 20, 20)),
    )
    tower = vision.read_qwen3_tower(fields.section("vision_config"), deepstack=(8, 16, 24))
    return ModelConfig(family, decoder, tower, vision.read_media_tokens(fields, QWEN_VL_TOKENS))


def write_config(config: ModelConfig) -> dict[str, Any]:
    name = "Qwen3VLMoe" if config.family == "qwen3_vl_moe" else "Qwen3VL"
    text = text_config.write_decoder(config.decoder)
    return {"architectures": [f"{name}ForConditionalGeneration"], **vision.write_multimodal(config, text)}


def name_table(config: ModelConfig, listing: Listing) -> NameTable:
    table = decoder_table(config, listing, root="model.language_model.", experts="transposed")
    return vision.add_tower(table, config.vision, listing)


QWEN3_VL, QWEN3_VL_MOE = (
    Family(
        (name,),
        functools.partial(read_config, name),
        write_config,
        name_table,
        GridPreprocessor(QWEN3_VL_IMAGES, QWEN3_VL_VIDEOS, timestamped_rule),
    )
    for name in ("qwen3_vl", "qwen3_vl_moe")
)
