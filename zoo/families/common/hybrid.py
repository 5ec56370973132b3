"""The config.json keys of a decoder that has Gated DeltaNet layers, and a gated attention layer every few."""

from typing import Any

from zoo.configs.decoder import DecoderConfig, DeltaNetConfig, FeedForwardConfig, MlpConfig, MoeConfig
from zoo.configs.fields import Fields
from zoo.families.common import text_config
from zoo.families.common.rope import read_rope

_KINDS = ("linear_attention", "full_attention")
_DELTA_NET_KEYS = {
    "key_heads": "linear_num_key_heads",
    "value_heads": "linear_num_value_heads",
    "key_dim": "linear_key_head_dim",
    "value_dim": "linear_value_head_dim",
    "conv_kernel": "linear_conv_kernel_dim",
}


def read_decoder(fields: Fields, *, routed: bool, theta: float, sections: tuple[int, ...] | None) -> DecoderConfig:
    """From the top level of config.json. `theta` and `sections` are the family's rotary defaults."""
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
    rope = read_rope(text, attention.head_dim, theta=theta, fraction=0.25, sections=sections)
    feed_forwards = _read_experts(text) if routed else text_config.read_mlp(text)
    return text_config.read_decoder(fields, mixers, feed_forwards, rope, zero_centered=True)


def _read_delta_net(text: Fields) -> DeltaNetConfig:
    return DeltaNetConfig(**{ours: text.integer(key) for ours, key in _DELTA_NET_KEYS.items()})


def _read_experts(text: Fields) -> list[FeedForwardConfig]:
    text.ignore("intermediate_size")
    moe = text_config.read_moe(text, normalize=True, shared=MlpConfig(text.integer("shared_expert_intermediate_size")))
    return text_config.read_expert_counts(text, [moe] * text_config.layer_count(text))


def write_decoder(config: DecoderConfig) -> dict[str, Any]:
    text = text_config.write_decoder(config)
    text["layer_types"] = [_KINDS[not isinstance(block.mixer, DeltaNetConfig)] for block in config.blocks]
    for block in config.blocks:
        if isinstance(block.mixer, DeltaNetConfig):
            text |= {key: getattr(block.mixer, ours) for ours, key in _DELTA_NET_KEYS.items()}
        if isinstance(block.feed_forward, MoeConfig) and block.feed_forward.shared:
            text["shared_expert_intermediate_size"] = block.feed_forward.shared.width
    return text
