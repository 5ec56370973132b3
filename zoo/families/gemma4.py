"""Gemma 4: windowed and full layers with their own heads and rotations. The small sizes share keys and values and
have per-layer embeddings, and the 26B has experts beside its dense MLP. The audio tower is skipped."""

import dataclasses
from typing import Any

from zoo.checkpoint.names import NameTable
from zoo.checkpoint.reader import Listing
from zoo.configs.decoder import AttentionConfig, BlockConfig, LayerInputsConfig, MlpConfig, MoeConfig, NormConfig
from zoo.configs.fields import Fields
from zoo.configs.media import HALVES
from zoo.configs.model import ModelConfig
from zoo.configs.rope import ProportionalScaling, RopeConfig
from zoo.configs.vision import VisionConfig
from zoo.encoders.stills import ToBudget
from zoo.families.common import text_config
from zoo.families.common.text_names import ATTENTION, GATED_MLP, add_experts, start_table
from zoo.families.common.vision import read_axial_theta, read_picture_tokens
from zoo.families.family import Family

_SLIDING, _FULL = _KINDS = ("sliding_attention", "full_attention")
_GELU = "gelu_pytorch_tanh"
_ROPES = {
    _SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    _FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}
_TOKENS = {"image_token_id": 258_880, "boi_token_id": 255_999, "eoi_token_id": 258_882}
_PLACEHOLDERS = {"image_token_id": 258_880, "video_token_id": 258_884, "audio_token_id": 258_881}
_TOWER_SIZES = {
    "depth": ("num_hidden_layers", 16),
    "width": ("hidden_size", 768),
    "heads": ("num_attention_heads", 12),
    "mlp_width": ("intermediate_size", 3072),
    "patch_size": ("patch_size", 16),
    "merge_size": ("pooling_kernel_size", 3),
    "position_table": ("position_embedding_size", 10_240),
}
_NORMS = ("input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm")
_LAYER = dict(
    zip(_NORMS, ("mixer_norm", "mixer_output_norm", "feed_forward_norm", "feed_forward_output_norm"), strict=True)
)
_LAYER |= {"per_layer_input_gate": "input_gate.gate", "per_layer_projection": "input_gate.out"}
_LAYER |= {"post_per_layer_input_norm": "input_gate.norm"}
_HEAD_NORMS = {"q_norm": "query_norm", "k_norm": "key_norm"}
_ROUTED = {
    "router.proj": "router",
    "pre_feedforward_layernorm": "norms.shared",
    "post_feedforward_layernorm_1": "norms.shared_output",
    "pre_feedforward_layernorm_2": "norms.experts",
    "post_feedforward_layernorm_2": "norms.experts_output",
}
_LAYER_INPUTS = {
    "embed_tokens_per_layer": "embedding",
    "per_layer_model_projection": "projection",
    "per_layer_projection_norm": "norm",
}
_TOWER_NORMS = dict(
    zip(_NORMS, ("attention_norm", "attention_output_norm", "mlp_norm", "mlp_output_norm"), strict=True)
)
_TOWER_NORMS |= {f"self_attn.{name}": ours for name, ours in _HEAD_NORMS.items()}
_TOWER_MATRICES = {f"self_attn.{name}": ours for name, ours in (ATTENTION | {"o_proj": "out"}).items()}
_TOWER_MATRICES |= {f"mlp.{name}": f"mlp.{ours}" for name, ours in GATED_MLP.items()}
_SEGMENTS = {"query": 0, "key": 1, "value": 2, "gate": 0, "up": 1}


def read_config(fields: Fields) -> ModelConfig:
    text, sees = text_config.text_section(fields), "vision_config" in fields
    fields.ignore("audio_config", "eoa_token_index", "vision_soft_tokens_per_image")
    text.expect(hidden_activation=_GELU, attention_bias=False)
    mixers, own = _read_mixers(text), text.integer("hidden_size_per_layer_input", 256, minimum=0) or None
    applies = "final_logit_softcapping", "per_layer_config", "use_bidirectional_attention"
    feed_forwards, first_rope = _read_feed_forwards(text, mixers), mixers[0].rope or RopeConfig(2)
    decoder = text_config.read_decoder(fields, mixers, feed_forwards, first_rope, applies=applies)
    media = tuple(fields.integer(*pair, minimum=0) for pair in _PLACEHOLDERS.items()) if text is not fields else ()
    rows, blank = text.integer("vocab_size_per_layer_input", 262_144), text.integer("pad_token_id", 0, minimum=0)
    options: Any = {"output_norms": True, "input_width": own, "learnt_scale": True}
    decoder = dataclasses.replace(
        decoder,
        blocks=tuple(dataclasses.replace(block, **options) for block in decoder.blocks),
        tied_head=fields.flag("tie_word_embeddings", True),
        token_scale=decoder.width**0.5,
        logit_cap=text.number("final_logit_softcapping") if "final_logit_softcapping" in text else None,
        layer_inputs=LayerInputsConfig(own, rows, media, blank) if own else None,
    )
    if not sees:
        return ModelConfig("gemma4", decoder)
    tower = _read_tower(fields.section("vision_config"), decoder.width)
    return ModelConfig("gemma4", decoder, tower, read_picture_tokens(fields, _TOKENS))


def _read_mixers(text: Fields) -> list[AttentionConfig]:
    layers = text_config.layer_count(text)
    # transformers makes the last layer a full one, whatever the file says.
    kinds = (*text_config.read_layer_types(text, [_KINDS[i % 6 == 5] for i in range(layers)], _KINDS)[:-1], _FULL)
    owners = layers - text.integer("num_kv_shared_layers", 0, minimum=0, maximum=layers - 1)
    lenders = {kind: index for index, kind in enumerate(kinds[:owners]) if kind in kinds[owners:]}
    base = dataclasses.replace(text_config.read_attention(text, head_dim=256, qk_norm=True, value_norm=True), scale=1.0)
    window, single = text.integer("sliding_window", 512), text.flag("attention_k_eq_v", False)
    ahead = text.choice("use_bidirectional_attention", ("vision", ""), "") == "vision"
    mixers = []
    for index, kind in enumerate(kinds):
        head_dim, kv_heads = _read_heads(text, base, index, kind)
        own: Any = {"window": window, "looks_ahead": ahead} if kind == _SLIDING else {"keys_as_values": single}
        own |= {"lends": kind if lenders.get(kind) == index else None, "borrows": kind if index >= owners else None}
        rope = _read_rope(text.section("rope_parameters", _ROPES).section(kind), head_dim)
        mixers.append(dataclasses.replace(base, head_dim=head_dim, kv_heads=kv_heads, rope=rope, **own))
    return mixers


def _read_heads(text: Fields, base: AttentionConfig, index: int, kind: str) -> tuple[int, int]:
    """Their width and the count of keys. Published files give the full layers', and transformers saves each layer's."""
    wide, fewer = text.integer("global_head_dim", 512), text.integer("num_global_key_value_heads", base.kv_heads)
    if "per_layer_config" not in text:
        return (
            (wide, fewer if text.flag("attention_k_eq_v", False) else base.kv_heads)
            if kind == _FULL
            else (base.head_dim, base.kv_heads)
        )
    layers = text.section("per_layer_config")
    own = layers.section(next((key for key in layers.values if str(key).lstrip("0") == str(index).lstrip("0")), ""), {})
    if unknown := own.values.keys() - {"head_dim", "num_key_value_heads"}:
        raise own.error(min(unknown), "is not implemented for one layer alone")
    return own.integer("head_dim", base.head_dim), own.integer("num_key_value_heads", base.kv_heads)


def _read_rope(rope: Fields, head_dim: int) -> RopeConfig:
    rope.expect(factor=1.0)
    if rope.choice("rope_type", ("default", "proportional"), "default") == "default":
        return RopeConfig(head_dim, rope.number("rope_theta"))
    pairs = int(rope.number("partial_rotary_factor", 1.0) * head_dim // 2)
    return RopeConfig(head_dim, rope.number("rope_theta"), ProportionalScaling(pairs))


def _read_feed_forwards(text: Fields, mixers: list[AttentionConfig]) -> list[Any]:
    width, doubles = text.integer("intermediate_size"), text.flag("use_double_wide_mlp", False)
    dense = [MlpConfig(width * (2 if doubles and mixer.borrows else 1), activation="gelu_tanh") for mixer in mixers]
    sizes = "num_experts", "top_k_experts", "moe_intermediate_size"
    if not text.flag("enable_moe_block", False):
        text.ignore(*sizes)
        return dense
    options: Any = {"activation": "gelu_tanh", "own_norms": NormConfig(text.number("rms_norm_eps", 1e-6))}
    experts, top_k, inner = map(text.integer, sizes)
    routed = [MoeConfig(experts, top_k, inner, shared=mlp, shared_gated=False, **options) for mlp in dense]
    return text_config.read_expert_counts(text, routed)


def _read_tower(vision: Fields, out_width: int) -> VisionConfig:
    sizes: Any = {ours: vision.integer(*theirs) for ours, theirs in _TOWER_SIZES.items()}
    vision.expect(hidden_activation=_GELU, attention_bias=False, num_key_value_heads=sizes["heads"])
    vision.expect(head_dim=sizes["width"] // sizes["heads"])
    vision.ignore("default_output_length", "global_head_dim", "max_position_embeddings")
    switches = dict.fromkeys(("gated_mlp", "rope_halves", "qk_norm", "value_norm", "output_norms"), True)
    return VisionConfig(
        **sizes | switches | {"patch_bias": False, "bias": False, "norm": "rms", "gate_activation": "gelu_tanh"},
        out_width=out_width,
        temporal_patch_size=1,
        resampling="axes",
        rope_theta=read_axial_theta(vision, 100.0),
        eps=vision.number("rms_norm_eps", 1e-6),
        attention_scale=1.0,
        clipped=vision.flag("use_clipped_linears", False),
        merger="pooled",
        standardize=vision.flag("standardize", False),
    )


def write_config(config: ModelConfig) -> dict[str, Any]:
    decoder, tower, tokens = config.decoder, config.vision, config.media_tokens
    text = _write_text(config)
    media = decoder.layer_inputs.media_tokens if decoder.layer_inputs else ()
    if tower is None and not media:
        return {"architectures": ["Gemma4ForCausalLM"], **text}
    values: dict[str, Any] = {"model_type": "gemma4", "architectures": ["Gemma4ForConditionalGeneration"]}
    values |= {"text_config": text, "tie_word_embeddings": decoder.tied_head}
    values |= zip(_PLACEHOLDERS, media, strict=False)
    if tower is None or tokens is None:
        return values
    vision = {key: getattr(tower, ours) for ours, (key, _) in _TOWER_SIZES.items()}
    vision |= {"num_key_value_heads": tower.heads, "head_dim": tower.head_dim, "rms_norm_eps": tower.eps}
    vision |= {"use_clipped_linears": tower.clipped, "standardize": tower.standardize}
    vision["rope_parameters"] = {"rope_type": "axial", "rope_theta": tower.rope_theta}
    return (
        values | dict(zip(_TOKENS, (tokens.image, tokens.start, tokens.end), strict=True)) | {"vision_config": vision}
    )


def _write_text(config: ModelConfig) -> dict[str, Any]:
    decoder = config.decoder
    mixers: Any = decoder.mixers
    kinds = [_KINDS[mixer.window is None] for mixer in mixers]
    first, last = (
        getattr(feed := block.feed_forward, "shared", feed) for block in (decoder.blocks[0], decoder.blocks[-1])
    )
    sliding, full, inputs = mixers[kinds.index(max(kinds))], mixers[-1], decoder.layer_inputs
    values = text_config.write_decoder(decoder)
    values["top_k_experts"] = values.pop("num_experts_per_tok", None)
    for key in ("hidden_act", "use_sliding_window", "norm_topk_prob", "mlp_only_layers"):
        values.pop(key, None)
    return values | {
        "model_type": "gemma4_text",
        "layer_types": kinds,
        "head_dim": sliding.head_dim,
        "num_key_value_heads": sliding.kv_heads,
        "global_head_dim": full.head_dim,
        "num_global_key_value_heads": full.kv_heads,
        "attention_k_eq_v": full.keys_as_values,
        "num_kv_shared_layers": sum(mixer.borrows is not None for mixer in mixers),
        "use_bidirectional_attention": "vision" if decoder.looks_ahead else None,
        "rope_parameters": _ROPES | {kind: _write_rope(mixer.rope) for kind, mixer in zip(kinds, mixers, strict=True)},
        "intermediate_size": first.width,
        "use_double_wide_mlp": last.width != first.width,
        "enable_moe_block": bool(decoder.routed),
        "final_logit_softcapping": decoder.logit_cap,
        "hidden_size_per_layer_input": inputs.width if inputs else 0,
        "vocab_size_per_layer_input": inputs.vocab_size if inputs else decoder.vocab_size,
        "pad_token_id": inputs.blank_token if inputs else 0,
    }


def _write_rope(rope: RopeConfig) -> dict[str, Any]:
    if not isinstance(rope.scaling, ProportionalScaling):
        return {"rope_type": "default", "rope_theta": rope.theta}
    return {
        "rope_type": "proportional",
        "rope_theta": rope.theta,
        "partial_rotary_factor": 2 * rope.scaling.pairs / rope.dim,
    }


def name_table(config: ModelConfig, listing: Listing) -> NameTable:
    is_nested = "text_config" in write_config(config)
    table, layers = start_table(config, listing, root="model.language_model." if is_nested else "model.")
    table.add_modules(layers[0][0].removesuffix("layers.0."), "decoder.layer_inputs.", _LAYER_INPUTS)
    table.skip(r"model\.(audio_tower|embed_audio)\.")
    for stored, ours, block in layers:
        _add_layer(table, stored, ours, block)
    if config.vision is not None:
        _add_tower(table, config.vision)
    return table


def _add_layer(table: NameTable, stored: str, ours: str, block: BlockConfig) -> None:
    mixer: Any = block.mixer
    table.add_modules(stored, ours, _LAYER)
    table.add(f"{stored}layer_scalar", f"{ours}scale")
    projections = dict(list(ATTENTION.items())[: 1 if mixer.borrows else 3 - mixer.keys_as_values])
    table.add_modules(f"{stored}self_attn.", f"{ours}mixer.", projections | _HEAD_NORMS | {"o_proj": "out"})
    if mixer.borrows:
        table.skip(rf"{stored}self_attn\.(k_proj|v_proj|k_norm)\.")
    ours, moe = f"{ours}feed_forward.", block.feed_forward
    table.add_modules(f"{stored}mlp.", f"{ours}shared." if isinstance(moe, MoeConfig) else ours, GATED_MLP)
    if isinstance(moe, MoeConfig):
        table.add_modules(stored, ours, _ROUTED)
        table.add(f"{stored}router.scale", f"{ours}norms.router.weight")
        table.add(f"{stored}router.per_expert_scale", f"{ours}router.factors")
        add_experts(table, f"{stored}experts.", f"{ours}experts.", moe, "fused")


def _add_tower(table: NameTable, tower: VisionConfig) -> None:
    root, shape = "model.vision_tower.", (2, tower.position_table or 0, tower.width)
    table.add_module(f"{root}patch_embedder.input_proj", "tower.patch_embedding")
    table.add(f"{root}patch_embedder.position_embedding_table", "tower.positions.weight", shape=shape)
    table.add_module("model.embed_vision.embedding_projection", "tower.merger.projection")
    if tower.standardize:
        table.add(f"{root}std_bias", "tower.merger.mean")
        table.add(f"{root}std_scale", "tower.merger.gain")
    for index in range(tower.depth):
        stored, ours = f"{root}encoder.layers.{index}.", f"tower.blocks.{index}."
        table.add_modules(stored, ours, _TOWER_NORMS)
        if not tower.clipped:
            table.add_modules(stored, ours, {f"{name}.linear": target for name, target in _TOWER_MATRICES.items()})
            continue
        for name, target in _TOWER_MATRICES.items():
            module, _, segment = target.partition(":")
            module = f"{ours}{module}.parts.{_SEGMENTS[segment]}" if segment else f"{ours}{module}"
            table.add_module(f"{stored}{name}.linear", f"{module}.linear")
            for place, bound in enumerate(("input_min", "input_max", "output_min", "output_max")):
                table.add(f"{stored}{name}.{bound}", f"{module}.bounds", columns=slice(place, place + 1), shape=())


_SIGHT = ToBudget(HALVES, ("Gemma4Processor", "Gemma4ImageProcessor"))
GEMMA4 = Family(("gemma4", "gemma4_text"), read_config, write_config, name_table, _SIGHT)
