"""Ling-3.0, with and without a tower: KDA with a latent attention layer every few, and experts routed in groups."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from zoo.checkpoint.names import NameTable
from zoo.checkpoint.reader import Listing
from zoo.configs.decoder import (
    DecoderConfig,
    FeedForwardConfig,
    GroupedRouting,
    KdaConfig,
    LatentAttentionConfig,
    MixerConfig,
    MlpConfig,
    MoeConfig,
)
from zoo.configs.fields import Fields
from zoo.configs.media import LING3_VL_IMAGES, LING3_VL_VIDEOS
from zoo.configs.model import ModelConfig
from zoo.configs.presets import LING3_TOKENS
from zoo.configs.rope import RopeConfig, YarnScaling
from zoo.encoders.patches import GridPreprocessor, Patches, token_grid
from zoo.families.common import text_config, vision
from zoo.families.common.rope import read_rope, write_rope
from zoo.families.common.text_names import BLOCK_NORMS, GATED_MLP, add_experts
from zoo.families.common.vision import written_times
from zoo.families.family import Family
from zoo.inputs.preprocessor import Clip
from zoo.inputs.prompt import Item, Visual
from zoo.language_model import LanguageModel

_TEXT_ONLY, _SEEING = "bailing_hybrid", "bailing_moe_v3_vl"
_MIXER_KINDS, _FEED_KINDS = ("linear_attention", "full_attention"), ("dense", "sparse")
_ROPE_SECTIONS = ("rope_scaling", "rope_parameters")
_LIMIT_KEYS = ("expert_swiglu_limit_list", "share_expert_swiglu_limit_list")
_LATENT_KEYS = {
    "heads": "num_attention_heads",
    "latent_dim": "kv_lora_rank",
    "plain_dim": "qk_nope_head_dim",
    "rope_dim": "qk_rope_head_dim",
    "value_dim": "v_head_dim",
}
# Published key -> the one under which transformers saves it.
_RESAVED_KEYS = {
    "max_position_embeddings": "model_max_length",
    "n_group": "num_expert_group",
    "norm_topk_prob": "moe_renormalize",
    "num_experts_per_tok": "num_experts_per_token",
}
# Switches, each with the one setting that is implemented. The publisher's code defaults some the other way.
_STATED = {
    "no_kda_lora": True,
    "kda_safe_gate": True,
    "gated_attention_proj_granularity_type": "head_wise",
    "rope_interleave": True,
    "score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
    "num_shared_experts": 1,
}
_IMPLIED = {
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "linear_silu": True,
    "group_norm_size": 1,
    "use_interleaved_frame_timestamp": True,
    **dict.fromkeys(("use_bias", "use_qkv_bias", "attention_bias", "use_kda_lora", "use_mla_nope"), False),
    **dict.fromkeys(("use_nGPT", "value_norm", "up_proj_norm", "scale_router_input", "norm_query_embeds"), False),
}
# Despite the first three, every rope channel turns and there is no q/k norm beyond KDA's own.
_IGNORED = (
    *("partial_rotary_factor", "rotary_dim", "use_qk_norm", "mrope_section", "max_window_layers"),
    *("num_nextn_predict_layers", "router_dtype", "seq_aux"),
    *("image_patch_token", "video_patch_token", "image_start_token", "video_start_token"),
    *("image_end_token", "video_end_token"),
)

_KDA_NAMES = {
    "q_proj": "inputs:query",
    "k_proj": "inputs:key",
    "v_proj": "inputs:value",
    "f_proj": "inputs:step",
    "g_proj": "inputs:gate",
    "b_proj": "inputs:beta",
    "o_norm": "norm",
}
_LATENT_NAMES = {
    "kv_a_proj_with_mqa": "inputs:latent",
    "g_proj": "inputs:gate",
    "kv_a_layernorm": "latent_norm",
    "kv_b_proj": "key_value",
    "dense": "out",
}
_LOW_RANK_QUERY_NAMES = {"q_a_proj": "inputs:query", "q_a_layernorm": "query_norm", "q_b_proj": "query"}


def read_text_only(fields: Fields) -> ModelConfig:
    return ModelConfig(_TEXT_ONLY, _read_decoder(fields))


def read_seeing(fields: Fields) -> ModelConfig:
    decoder, section = _read_decoder(fields), fields.section("vision_config")
    rope = dataclasses.replace(decoder.rope, sections=_read_sections(fields, decoder.rope.dim), layout="spatial_first")
    section.expect(disable_merger_proj=True)
    # These describe mergers that the checkpoints lack. A projector as wide as the decoder takes their place.
    section.ignore("out_hidden_size", "deepstack_visual_indexes")
    tower = dataclasses.replace(vision.read_qwen3_tower(section), out_width=decoder.width, merger_width=decoder.width)
    tokens = vision.read_media_tokens(fields, LING3_TOKENS)
    return ModelConfig(_SEEING, dataclasses.replace(decoder, rope=rope), tower, tokens)


def _read_decoder(fields: Fields) -> DecoderConfig:
    text = _as_published(fields)
    for level in (fields, text):
        level.expect(**_STATED, **_IMPLIED)
    text.ignore(*_IGNORED)
    rope = read_rope(text, text.integer("qk_rope_head_dim"), theta=6e6)
    return text_config.read_decoder(text, _read_mixers(text, rope), _read_feed_forwards(text), rope)


def _as_published(fields: Fields) -> Fields:
    """The decoder's keys in their published spelling, less those that would mislead the shared readers."""
    stored = text_config.text_section(fields)
    values = {key: stored.get(resaved, None) for key, resaved in _RESAVED_KEYS.items()} | dict(stored.values)
    # transformers overwrites head_dim with the rotary width.
    values["head_dim"] = stored.get("linear_head_dim", stored.get("head_dim", None))
    values["tie_word_embeddings"] = fields.flag("tie_word_embeddings", stored.flag("tie_word_embeddings", False))
    values["partial_rotary_factor"] = None
    for key in _ROPE_SECTIONS:
        rope = stored.section(key, {})
        rope.expect(video_rope=True)
        unwanted = ("partial_rotary_factor", "mrope_section", "video_rope")
        values[key] = {name: value for name, value in rope.values.items() if name not in unwanted}
    text = Fields(values, stored.source, stored.prefix)
    text.consulted = stored.consulted
    return text


def _read_sections(fields: Fields, rope_dim: int) -> tuple[int, ...]:
    text = text_config.text_section(fields)
    places = (fields, text, *(text.section(key, {}) for key in _ROPE_SECTIONS))
    place = next((place for place in places if "mrope_section" in place), fields)
    sections = place.integers("mrope_section")
    if len(sections) != 3 or sum(sections) != rope_dim // 2 or sections[1] != sections[2]:
        raise place.error(
            "mrope_section",
            f"must be 3 numbers that add up to {rope_dim // 2}, the last two equal, not {list(sections)}",
        )
    return sections


def _read_mixers(text: Fields, rope: RopeConfig) -> list[MixerConfig]:
    linear = KdaConfig(
        text.integer("num_attention_heads"),
        text.integer("head_dim"),
        text.integer("short_conv_kernel_size", 4),
        text.number("kda_lower_bound", positive=False),
    )
    full = LatentAttentionConfig(
        **{ours: text.integer(key) for ours, key in _LATENT_KEYS.items()},
        query_rank=text.integer("q_lora_rank") if "q_lora_rank" in text else None,
        score_gain=_read_score_gain(text, rope),
    )
    text.expect(num_key_value_heads=full.heads, qk_head_dim=full.key_dim)
    text.expect(linear_num_heads=linear.heads, linear_conv_kernel_dim=linear.conv_kernel)
    if text.get("num_kv_heads_for_linear_attn", 0):
        text.expect(num_kv_heads_for_linear_attn=linear.heads)
    layers, group = text_config.layer_count(text), text.integer("layer_group_size")
    if layers % group and "layer_types" not in text:
        # Implementations disagree on the kind of the layers left over.
        raise text.error("layer_group_size", f"is {group}, which does not divide the {layers} layers; give layer_types")
    pattern = [_MIXER_KINDS[(index + 1) % group == 0] for index in range(layers)]
    kinds = text_config.read_layer_types(text, pattern, _MIXER_KINDS)
    return [full if kind == "full_attention" else linear for kind in kinds]


def _read_score_gain(text: Fields, rope: RopeConfig) -> float:
    """YaRN's `mscale_all_dim` scales whole scores, not only the channels that turn."""
    places = (text.section(key, {}) for key in _ROPE_SECTIONS)
    strength = next(
        (place.number("mscale_all_dim", positive=False) for place in places if "mscale_all_dim" in place), 0
    )
    # Rounded, so that it survives being written as a strength and read again.
    return round((1 + strength * _yarn_step(rope)) ** 2, 12)


def _yarn_step(rope: RopeConfig) -> float:
    return 0.1 * math.log(max(rope.scaling.factor, 1)) if isinstance(rope.scaling, YarnScaling) else 0.0


def _read_feed_forwards(text: Fields) -> list[FeedForwardConfig]:
    layers, first_routed = text_config.layer_count(text), text.integer("first_k_dense_replace", minimum=0)
    kinds = [_FEED_KINDS[index >= first_routed] for index in range(layers)]
    text.expect(mlp_layer_types=kinds)
    text.ignore("intermediate_size")
    moe = text_config.read_moe(text, normalize=text.flag("norm_topk_prob", True))
    routing = GroupedRouting(text.integer("n_group"), text.integer("topk_group"), text.number("routed_scaling_factor"))
    shared_width = text.integer("moe_shared_expert_intermediate_size", moe.width)

    def routed(limit: float | None, shared_limit: float | None) -> MoeConfig:
        shared = MlpConfig(shared_width, limit=shared_limit)
        return dataclasses.replace(moe, shared=shared, shared_gated=False, grouped=routing, limit=limit)

    limits = zip(*(_read_limits(text, key, layers) for key in _LIMIT_KEYS), strict=True)
    return [
        text_config.read_mlp(text) if kind == "dense" else routed(*pair)
        for kind, pair in zip(kinds, limits, strict=True)
    ]


def _read_limits(text: Fields, key: str, layers: int) -> list[float | None]:
    """0 and null mean no limit. Entries past the last layer belong to layers that are skipped."""
    listed = Fields({key: [limit or 0 for limit in text.sequence(key, [0] * layers)]}, text.source, text.prefix)
    limits = listed.numbers(key)
    if len(limits) < layers or min(limits) < 0:
        raise text.error(key, f"must have a limit of at least 0 for each of the {layers} layers, not {list(limits)}")
    return [limit or None for limit in limits[:layers]]


def write_config(config: ModelConfig) -> dict[str, Any]:
    text = {"model_type": _TEXT_ONLY, **_write_decoder(config.decoder)}
    if config.vision is None:
        return {"architectures": ["BailingMoeV3ForCausalLM"], **text}
    return {
        "architectures": ["BailingMoeV3VLForConditionalGeneration"],
        "mrope_section": list(config.decoder.rope.sections or ()),
        **vision.write_multimodal(config, text, model_type="qwen3_moe_vit", disable_merger_proj=True),
    }


def _write_decoder(config: DecoderConfig) -> dict[str, Any]:
    values: dict[str, Any] = text_config.write_decoder(config) | _STATED | _write_layer_kinds(config)
    values |= {"first_k_dense_replace": len(values.pop("mlp_only_layers", config.blocks))}
    values |= {"num_nextn_predict_layers": 0, "rope_theta": config.rope.theta}
    values |= {key: [0] * len(config.blocks) for key in _LIMIT_KEYS}
    if config.rope.scaling is not None:
        one_axis = dataclasses.replace(config.rope, sections=None)
        values["rope_scaling"] = write_rope(one_axis, one_axis.dim)["rope_parameters"]
    for index, block in enumerate(config.blocks):
        if isinstance(mixer := block.mixer, KdaConfig):
            values |= {"head_dim": mixer.head_dim, "short_conv_kernel_size": mixer.conv_kernel}
            values["kda_lower_bound"] = float(mixer.min_log_decay)
        elif isinstance(mixer, LatentAttentionConfig):
            values |= {key: getattr(mixer, ours) for ours, key in _LATENT_KEYS.items()}
            values |= {"num_key_value_heads": mixer.heads, "q_lora_rank": mixer.query_rank}
            if mixer.score_gain != 1 and (step := _yarn_step(config.rope)):
                values["rope_scaling"]["mscale_all_dim"] = (math.sqrt(mixer.score_gain) - 1) / step
        if isinstance(moe := block.feed_forward, MoeConfig) and moe.grouped and moe.shared:
            values |= {"n_group": moe.grouped.groups, "topk_group": moe.grouped.kept_groups}
            values["routed_scaling_factor"] = float(moe.grouped.scale)
            values["moe_shared_expert_intermediate_size"] = moe.shared.width
            for key, limit in zip(_LIMIT_KEYS, (moe.limit, moe.shared.limit), strict=True):
                values[key][index] = limit or 0
    return values


def _write_layer_kinds(config: DecoderConfig) -> dict[str, Any]:
    full = [not isinstance(block.mixer, KdaConfig) for block in config.blocks]
    group = [*full, True].index(True) + 1
    if full == ([False] * (group - 1) + [True]) * (len(full) // group):
        return {"layer_group_size": group}
    return {"layer_group_size": group, "layer_types": [_MIXER_KINDS[kind] for kind in full]}


def name_table(config: ModelConfig, listing: Listing) -> NameTable:
    decoder = config.decoder
    # Multi-token layers are numbered on from the decoder's own.
    later_layers = rf"model\.layers\.(?!({'|'.join(map(str, range(len(decoder.blocks))))})\.)\d+\."
    table = NameTable(LanguageModel(config), later_layers + (r"|lm_head\.weight$" if decoder.tied_head else ""))
    table.add_modules("", "decoder.", {"model.word_embeddings": "embedding", "model.norm": "norm", "lm_head": "head"})
    for index, block in enumerate(decoder.blocks):
        stored, ours = f"model.layers.{index}.", f"decoder.blocks.{index}."
        table.add_modules(stored, ours, BLOCK_NORMS)
        if isinstance(block.mixer, KdaConfig):
            _add_kda(table, f"{stored}attention.", f"{ours}mixer.", block.mixer, listing)
        elif isinstance(block.mixer, LatentAttentionConfig):
            query = _LOW_RANK_QUERY_NAMES if block.mixer.query_rank else {"q_proj": "query"}
            table.add_modules(f"{stored}attention.", f"{ours}mixer.", _LATENT_NAMES | query)
        stored, ours = f"{stored}mlp.", f"{ours}feed_forward."
        if isinstance(block.feed_forward, MoeConfig):
            table.add(f"{stored}gate.weight", f"{ours}router.weight")
            table.add(f"{stored}gate.expert_bias", f"{ours}router.choice_bias")
            table.add_modules(f"{stored}shared_experts.", f"{ours}shared.", GATED_MLP)
            add_experts(table, f"{stored}experts.", f"{ours}experts.", block.feed_forward, "separate")
        else:
            table.add_modules(stored, ours, GATED_MLP)
    table.add_modules("linear_proj.", "tower.merger.mlp.", {"0": "up", "2": "down"})
    return vision.add_tower(table, config.vision, listing, merger={"norm": "norm"})


def _add_kda(table: NameTable, stored: str, ours: str, config: KdaConfig, listing: Listing) -> None:
    # transformers saves this projection under the name that it has in latent attention.
    out = "dense" if f"{stored}dense.weight" in listing else "o_proj"
    table.add_modules(stored, ours, _KDA_NAMES | {out: "out"})
    table.add(f"{stored}A_log", f"{ours}log_rate")
    table.add(f"{stored}dt_bias", f"{ours}step_bias")
    inner = config.heads * config.head_dim
    for index, part in enumerate("qkv"):
        columns, shape = slice(index * inner, (index + 1) * inner), (inner, 1, config.conv_kernel)
        table.add(f"{stored}{part}_conv1d.weight", f"{ours}conv.weight", columns=columns, shape=shape, order=(2, 1, 0))


def centered_rule(config: ModelConfig, clip: Clip, pictures: Sequence[Patches]) -> list[Item]:
    """A picture takes one position, on which its rows and columns are centred, so theirs can be negative."""
    tokens: Any = config.media_tokens
    _, rows, columns = token_grid(clip, config.vision)
    offsets = np.indices((1, rows, columns)).reshape(3, -1) - np.array([[0], [(rows - 1) // 2], [(columns - 1) // 2]])
    if clip.timestamps is None:
        return [tokens.start, Visual(tokens.image, pictures, offsets, 1), tokens.end, "\n"]
    return [
        item
        for time, picture in zip(written_times(clip, len(pictures)), pictures, strict=True)
        for item in (time, tokens.start, Visual(tokens.video, [picture], offsets, 1), tokens.end)
    ]


LING3 = Family((_TEXT_ONLY,), read_text_only, write_config, name_table)
LING3_VL = Family(
    (_SEEING,),
    read_seeing,
    write_config,
    name_table,
    GridPreprocessor(LING3_VL_IMAGES, LING3_VL_VIDEOS, centered_rule, ("<|video_start|>", "<|video_end|>")),
    in_transformers=False,
)
