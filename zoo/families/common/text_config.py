"""The decoder keys of config.json that Llama introduced and the Qwen families extend."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

from zoo.configs.decoder import (
    MAX_LAYERS,
    AttentionConfig,
    BlockConfig,
    DecoderConfig,
    FeedForwardConfig,
    MixerConfig,
    MlpConfig,
    MoeConfig,
    NormConfig,
)
from zoo.configs.fields import Fields
from zoo.configs.rope import RopeConfig
from zoo.families.common.rope import context_of, write_rope

# Options of related models that would change the result, each with the value that leaves it alone.
_NEUTRAL: dict[str, Any] = {
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "clip_qkv": None,
    "dual_chunk_attention_config": None,
    "attention_chunk_size": None,
    "no_rope_layers": None,
    "per_layer_config": {},
    "is_causal": True,
    "use_bidirectional_attention": False,
    "add_cross_attention": False,
    "rope_interleaved": False,
    "rotary_interleaved": False,
    "embedding_multiplier": 1.0,
    "residual_multiplier": 1.0,
    "logits_scaling": 1.0,
    "logit_scale": 1.0,
}


def text_section(fields: Fields) -> Fields:
    return fields.section("text_config") if "text_config" in fields else fields


def layer_count(text: Fields) -> int:
    return text.integer("num_hidden_layers", maximum=MAX_LAYERS)


def read_layer_types(text: Fields, default: Sequence[str], supported: Sequence[str]) -> tuple[str, ...]:
    types = text.sequence("layer_types", default)
    if len(types) != len(default):
        raise text.error("layer_types", f"lists {len(types)} layers, but num_hidden_layers is {len(default)}")
    for kind in types:
        if kind not in supported:
            raise text.error(
                "layer_types", f"has {kind!r}, which is not implemented; supported: {', '.join(supported)}"
            )
    return types


def read_attention(text: Fields, *, head_dim: int | None = None, **options: bool) -> AttentionConfig:
    """`head_dim` is the family's default, if that is not the width over the heads. `options` are its fixed choices."""
    heads, bias = text.integer("num_attention_heads"), text.flag("attention_bias", False)
    return AttentionConfig(
        heads,
        text.integer("num_key_value_heads", heads),
        text.integer("head_dim", head_dim or text.integer("hidden_size") // heads),
        **{"qkv_bias": bias, "out_bias": bias, **options},  # type: ignore[arg-type]
    )


def read_windowed_layers(
    text: Fields, attention: AttentionConfig, *, first_windowed: int | None = 28
) -> list[AttentionConfig]:
    """Each layer's attention. `first_windowed` is the default of `max_window_layers`; None means no such key."""
    layers = layer_count(text)
    text.ignore("sliding_window", "max_window_layers")
    # An explicit null turns the window off, but a missing key means 4096.
    windowed = text.flag("use_sliding_window", False) and text.values.get("sliding_window", 0) is not None
    first = 0 if first_windowed is None else text.integer("max_window_layers", first_windowed, minimum=0)
    kinds = ("full_attention", "sliding_attention")
    types = read_layer_types(text, [kinds[windowed and i >= first] for i in range(layers)], kinds[: 1 + windowed])
    window = text.integer("sliding_window", 4096) if windowed else None
    return [attention if kind == kinds[0] else dataclasses.replace(attention, window=window) for kind in types]


def read_mlp(text: Fields, *, bias: bool = False) -> MlpConfig:
    return MlpConfig(text.integer("intermediate_size"), bias)


def read_moe(text: Fields, *, normalize: bool, shared: MlpConfig | None = None) -> MoeConfig:
    experts = text.integer("num_local_experts" if "num_local_experts" in text else "num_experts")
    text.expect(num_experts=experts)
    top_k, width = text.integer("num_experts_per_tok"), text.integer("moe_intermediate_size")
    return MoeConfig(experts, top_k, width, normalize, shared)


def read_sparse_layers(text: Fields, moe: MoeConfig) -> list[FeedForwardConfig]:
    """Each layer's feed-forward, where `decoder_sparse_step` and `mlp_only_layers` keep some dense."""
    step, dense = text.integer("decoder_sparse_step", 1), text.integers("mlp_only_layers", ())
    text.ignore("intermediate_size")
    layers = range(layer_count(text))
    return read_expert_counts(text, [read_mlp(text) if i in dense or (i + 1) % step else moe for i in layers])


def read_expert_counts(text: Fields, feed_forwards: Sequence[FeedForwardConfig]) -> list[FeedForwardConfig]:
    """These feed-forwards, pruned to `num_experts_per_layer`. The entry of a dense layer means nothing."""
    key, pruned = "num_experts_per_layer", list(feed_forwards)
    if key not in text:
        return pruned
    counts = text.integers(key)
    if len(counts) != len(pruned):
        raise text.error(key, f"lists {len(counts)} layers, but num_hidden_layers is {len(pruned)}")
    for index, (moe, count) in enumerate(zip(feed_forwards, counts, strict=True)):
        if not isinstance(moe, MoeConfig):
            continue
        if not moe.top_k <= count <= moe.experts:
            bounds = f"num_experts_per_tok, {moe.top_k}, to num_experts, {moe.experts}"
            raise text.error(key, f"gives layer {index} {count} experts, but must be from {bounds}")
        pruned[index] = dataclasses.replace(moe, experts=count)
    return pruned


def read_decoder(
    fields: Fields,
    mixers: Sequence[MixerConfig],
    feed_forwards: Sequence[FeedForwardConfig] | FeedForwardConfig,
    rope: RopeConfig,
    *,
    eps: float = 1e-6,
    zero_centered: bool = False,
    applies: Collection[str] = (),
) -> DecoderConfig:
    """From the top level of config.json, and each layer's parts. The caller `applies` keys that others refuse."""
    text = text_section(fields)
    text.choice("hidden_act", ("silu", "swish"), "silu")
    text.expect(**{key: value for key, value in _NEUTRAL.items() if key not in applies})
    if not isinstance(feed_forwards, Sequence):
        feed_forwards = [feed_forwards] * len(mixers)
    return DecoderConfig(
        vocab_size=text.integer("vocab_size"),
        width=text.integer("hidden_size"),
        blocks=tuple(map(BlockConfig, mixers, feed_forwards)),
        rope=rope,
        context_length=context_of(text, rope),
        norm=NormConfig(text.number("rms_norm_eps", eps), zero_centered),
        tied_head=fields.flag("tie_word_embeddings", text.flag("tie_word_embeddings", False)),
    )


def write_decoder(config: DecoderConfig) -> dict[str, Any]:
    """The keys that the readers above take. Expert counts apart, they describe the last layer of each kind."""
    values: dict[str, Any] = {
        "vocab_size": config.vocab_size,
        "hidden_size": config.width,
        "hidden_act": "silu",
        "num_hidden_layers": len(config.blocks),
        "max_position_embeddings": config.context_length,
        "rms_norm_eps": config.norm.eps,
        "tie_word_embeddings": config.tied_head,
    }
    for block in config.blocks:
        if isinstance(mixer := block.mixer, AttentionConfig):
            values |= {"num_attention_heads": mixer.heads, "num_key_value_heads": mixer.kv_heads}
            values |= {"head_dim": mixer.head_dim, "attention_bias": mixer.out_bias}
            values |= write_rope(config.rope, mixer.head_dim)
            if mixer.window is not None:
                kinds = ["sliding" if getattr(b.mixer, "window", None) else "full" for b in config.blocks]
                values |= {"use_sliding_window": True, "sliding_window": mixer.window}
                values["layer_types"] = [f"{kind}_attention" for kind in kinds]
        if isinstance(feed := block.feed_forward, MlpConfig):
            values |= {"intermediate_size": feed.width} | ({"mlp_bias": True} if feed.bias else {})
        else:
            values |= {"num_experts": feed.experts, "num_experts_per_tok": feed.top_k}
            values |= {"moe_intermediate_size": feed.width, "norm_topk_prob": feed.normalize}
            values["mlp_only_layers"] = [
                i for i, b in enumerate(config.blocks) if isinstance(b.feed_forward, MlpConfig)
            ]
    counts = [b.feed_forward.experts if isinstance(b.feed_forward, MoeConfig) else 0 for b in config.blocks]
    if len(set(counts) - {0}) > 1:
        values |= {"num_experts": max(counts), "num_experts_per_layer": counts}
    return values
