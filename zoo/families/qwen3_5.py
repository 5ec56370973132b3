"""Qwen3.5 and 3.6, dense and routed: Gated DeltaNet with a gated attention layer every few, and a vision tower."""

import functools
from typing import Any

from zoo.checkpoint.names import NameTable
from zoo.checkpoint.shards import Listing
from zoo.configs.decoder import DeltaNetConfig, FeedForwardConfig, MlpConfig, MoeConfig
from zoo.configs.fields import Fields
from zoo.configs.media import QWEN3_VL_IMAGES, QWEN3_VL_VIDEOS
from zoo.configs.model import ModelConfig
from zoo.configs.presets import QWEN3_5_TOKENS
from zoo.families.common import text_config, vision
from zoo.families.common.positions import timestamped_rule
from zoo.families.common.rope import read_rope
from zoo.families.common.text_names import decoder_table
from zoo.families.family import Family
from zoo.inputs.processor import Sight

_KINDS = ("linear_attention", "full_attention")
_DELTA_NET_KEYS = {
    "key_heads": "linear_num_key_heads",
    "value_heads": "linear_num_value_heads",
    "key_dim": "linear_key_head_dim",
    "value_dim": "linear_value_head_dim",
    "conv_kernel": "linear_conv_kernel_dim",
}


def read_config(family: str, fields: Fields) -> ModelConfig:
    text = text_config.text_section(fields)
    text.expect(attn_output_gate=True, mlp_only_layers=[], use_sliding_window=False, norm_topk_prob=True)
    text.choice("output_gate_type", ("silu", "swish"), "silu")
    attention = text_config.read_attention(text, head_dim=256, qk_norm=True, gated=True)
    interval = text.integer("full_attention_interval", 4)
    pattern = [_KINDS[(index + 1) % interval == 0] for index in range(text_config.layer_count(text))]
    mixers = [
        attention if kind == "full_attention" else _read_delta_net(text)
        for kind in text_config.read_layer_types(text, pattern, _KINDS)
    ]
    rope = read_rope(text, attention.head_dim, fraction=0.25, sections=(11, 11, 10))
    decoder = text_config.read_decoder(fields, mixers, _read_feed_forward(family, text), rope, zero_centered=True)
    if "vision_config" not in fields:
        return ModelConfig(family, decoder)
    section = fields.section("vision_config")
    section.expect(deepstack_visual_indexes=[])
    return ModelConfig(
        family, decoder, vision.read_qwen3_tower(section), vision.read_media_tokens(fields, QWEN3_5_TOKENS)
    )


def _read_delta_net(text: Fields) -> DeltaNetConfig:
    return DeltaNetConfig(**{ours: text.integer(key) for ours, key in _DELTA_NET_KEYS.items()})


def _read_feed_forward(family: str, text: Fields) -> FeedForwardConfig:
    if family == "qwen3_5":
        return text_config.read_mlp(text)
    text.ignore("intermediate_size")
    return text_config.read_moe(text, normalize=True, shared=MlpConfig(text.integer("shared_expert_intermediate_size")))


def write_config(config: ModelConfig) -> dict[str, Any]:
    blocks = config.decoder.blocks
    text = {"model_type": f"{config.family}_text", **text_config.write_decoder(config.decoder)}
    text["layer_types"] = [_KINDS[not isinstance(block.mixer, DeltaNetConfig)] for block in blocks]
    for block in blocks:
        if isinstance(block.mixer, DeltaNetConfig):
            text |= {key: getattr(block.mixer, ours) for ours, key in _DELTA_NET_KEYS.items()}
        if isinstance(block.feed_forward, MoeConfig) and block.feed_forward.shared:
            text["shared_expert_intermediate_size"] = block.feed_forward.shared.width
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
        Sight(QWEN3_VL_IMAGES, QWEN3_VL_VIDEOS, timestamped_rule),
    )
    for name in ("qwen3_5", "qwen3_5_moe")
)
