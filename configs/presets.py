"""Published models at full size, for `zoo.random` and the benchmarks. Checkpoints never need these."""

import dataclasses
from collections.abc import Sequence

from zoo.configs.decoder import (
    AttentionConfig,
    BlockConfig,
    DecoderConfig,
    DeltaNetConfig,
    FeedForwardConfig,
    GroupedRouting,
    KdaConfig,
    LatentAttentionConfig,
    MlpConfig,
    MoeConfig,
    NormConfig,
)
from zoo.configs.model import MediaTokens, ModelConfig
from zoo.configs.rope import RopeConfig
from zoo.configs.vision import VisionConfig

QWEN_VL_TOKENS = MediaTokens(image=151_655, video=151_656, start=151_652, end=151_653)
QWEN3_5_TOKENS = MediaTokens(image=248_056, video=248_057, start=248_053, end=248_054)
LING3_TOKENS = MediaTokens(image=157_157, video=156_909, start=157_158, end=157_159)
# The end of speech, and then the 4,096 semantic codes.
DRAMA3_SPEECH_TOKEN_IDS = (248_046, *range(248_099, 252_195))

QWEN2_5_VL_TOWER = VisionConfig(
    depth=32,
    width=1280,
    heads=16,
    mlp_width=3420,
    out_width=3584,
    patch_size=14,
    norm="rms",
    activation="silu",
    gated_mlp=True,
    patch_bias=False,
    position_table=None,
    window=8,
    full_attention_blocks=(7, 15, 23, 31),
    positions_per_second=2.0,
)


def _qwen3_tower(out_width: int, deepstack: tuple[int, ...] = ()) -> VisionConfig:
    return VisionConfig(27, 1152, 16, 4304, out_width, deepstack_blocks=deepstack)


def _qwen3(layers: int, width: int, heads: int, kv_heads: int, feed: FeedForwardConfig, tied: bool) -> DecoderConfig:
    block = BlockConfig(AttentionConfig(heads, kv_heads, 128, qk_norm=True), feed)
    return DecoderConfig(151_936, width, (block,) * layers, RopeConfig(128, 1e6), 40_960, tied_head=tied)


def _qwen3_vl(family: str, decoder: DecoderConfig) -> ModelConfig:
    decoder = dataclasses.replace(decoder, rope=RopeConfig(128, 5e6, sections=(24, 20, 20)), context_length=262_144)
    return ModelConfig(family, decoder, _qwen3_tower(decoder.width, (8, 16, 24)), QWEN_VL_TOKENS)


def _qwen3_5(
    layers: int, heads: int, kv_heads: int, value_heads: int, feed: FeedForwardConfig, tower: VisionConfig, tied: bool
) -> ModelConfig:
    linear = BlockConfig(DeltaNetConfig(16, value_heads, 128, 128), feed)
    full = BlockConfig(AttentionConfig(heads, kv_heads, 256, qk_norm=True, gated=True), feed)
    decoder = DecoderConfig(
        vocab_size=248_320,
        width=tower.out_width,
        blocks=(linear, linear, linear, full) * (layers // 4),
        rope=RopeConfig(64, 1e7, sections=(11, 11, 10)),
        context_length=262_144,
        norm=NormConfig(zero_centered=True),
        tied_head=tied,
    )
    return ModelConfig("qwen3_5_moe" if isinstance(feed, MoeConfig) else "qwen3_5", decoder, tower, QWEN3_5_TOKENS)


def _drama3(expert_counts: Sequence[int], head_token_ids: tuple[int, ...] | None = None) -> ModelConfig:
    linear, full = DeltaNetConfig(16, 32, 128, 128), AttentionConfig(16, 2, 256, qk_norm=True, gated=True)
    decoder = DecoderConfig(
        vocab_size=252_288,
        width=2048,
        blocks=tuple(
            BlockConfig(linear if (index + 1) % 4 else full, MoeConfig(experts, 8, 512, shared=MlpConfig(512)))
            for index, experts in enumerate(expert_counts)
        ),
        rope=RopeConfig(64, 1e7),
        context_length=262_144,
        norm=NormConfig(zero_centered=True),
        head_token_ids=head_token_ids,
    )
    return ModelConfig("fish_omni", decoder)


def _ling3_experts(
    experts: int, width: int, limit: float | None = None, shared_limit: float | None = None
) -> MoeConfig:
    shared, routing = MlpConfig(width, limit=shared_limit), GroupedRouting(8, 4, 2.5)
    return MoeConfig(experts, 8, width, shared=shared, shared_gated=False, grouped=routing, limit=limit)


def _ling3(
    width: int, heads: int, group: int, query_rank: int | None, feeds: Sequence[FeedForwardConfig], rope: RopeConfig
) -> DecoderConfig:
    linear, full = KdaConfig(heads, 128), LatentAttentionConfig(heads, 512, 128, 64, 128, query_rank)
    blocks = tuple(BlockConfig(linear if (index + 1) % group else full, feed) for index, feed in enumerate(feeds))
    return DecoderConfig(157_184, width, blocks, rope, 131_072)


_SMOLLM2 = DecoderConfig(
    vocab_size=49_152,
    width=576,
    blocks=(BlockConfig(AttentionConfig(9, 3, 64), MlpConfig(1536)),) * 30,
    rope=RopeConfig(64, 1e5),
    context_length=8192,
    norm=NormConfig(1e-5),
    tied_head=True,
)
_QWEN2_5_VL_7B = DecoderConfig(
    vocab_size=152_064,
    width=3584,
    blocks=(BlockConfig(AttentionConfig(28, 4, 128, qkv_bias=True), MlpConfig(18_944)),) * 28,
    rope=RopeConfig(128, 1e6, sections=(16, 24, 24), layout="sectioned"),
    context_length=128_000,
)
_QWEN3_30B = _qwen3(48, 2048, 32, 4, MoeConfig(128, 8, 768), tied=False)
_QWEN3_5_EXPERTS = MoeConfig(256, 8, 512, shared=MlpConfig(512))
_LING3_TINY = _ling3(1536, 16, 4, 256, [MlpConfig(4608), *[_ling3_experts(128, 512)] * 23], RopeConfig(64, 6e6))
_LING3_FLASH_FEEDS: list[FeedForwardConfig] = [
    *[MlpConfig(6144)] * 2,
    *[_ling3_experts(512, 768)] * 32,
    _ling3_experts(512, 768, shared_limit=5.0),
    *[_ling3_experts(512, 768, limit=4.0, shared_limit=5.0)] * 5,
    *[_ling3_experts(512, 768, limit=4.0, shared_limit=7.0)] * 2,
]
_LING3_FLASH = _ling3(
    2560, 32, 6, None, _LING3_FLASH_FEEDS, RopeConfig(64, 6e6, sections=(8, 12, 12), layout="spatial_first")
)
_LING3_TOWER = dataclasses.replace(_qwen3_tower(2560), merger_width=2560)

PRESETS: dict[str, ModelConfig] = {
    "smollm2-135m": ModelConfig("llama", _SMOLLM2),
    "qwen2.5-vl-7b": ModelConfig("qwen2_5_vl", _QWEN2_5_VL_7B, QWEN2_5_VL_TOWER, QWEN_VL_TOKENS),
    "qwen3-0.6b": ModelConfig("qwen3", _qwen3(28, 1024, 16, 8, MlpConfig(3072), tied=True)),
    "qwen3-4b": ModelConfig("qwen3", _qwen3(36, 2560, 32, 8, MlpConfig(9728), tied=True)),
    "qwen3-30b-a3b": ModelConfig("qwen3_moe", _QWEN3_30B),
    "qwen3-vl-8b": _qwen3_vl("qwen3_vl", _qwen3(36, 4096, 32, 8, MlpConfig(12_288), tied=False)),
    "qwen3-vl-30b-a3b": _qwen3_vl("qwen3_vl_moe", _QWEN3_30B),
    "qwen3.5-0.8b": _qwen3_5(24, 8, 2, 16, MlpConfig(3584), VisionConfig(12, 768, 12, 3072, 1024), tied=True),
    "qwen3.5-9b": _qwen3_5(32, 16, 4, 32, MlpConfig(12_288), _qwen3_tower(4096), tied=False),
    "qwen3.5-35b-a3b": _qwen3_5(40, 16, 2, 32, _QWEN3_5_EXPERTS, _qwen3_tower(2048), tied=False),
    "drama3": _drama3([256] * 40),
    "drama3-small": _drama3([256 if index in (0, 1, 2, 36) else 100 for index in range(40)], DRAMA3_SPEECH_TOKEN_IDS),
    "ling-3.0-tiny": ModelConfig("bailing_hybrid", _LING3_TINY),
    "ling-3.0-flash-vl": ModelConfig("bailing_moe_v3_vl", _LING3_FLASH, _LING3_TOWER, LING3_TOKENS),
}
