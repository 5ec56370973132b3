"""LFM2 and LFM2.5, dense and routed: gated short convolutions, with an attention layer every few."""

import dataclasses
import functools
from typing import Any

from zoo.checkpoint.names import NameTable
from zoo.checkpoint.reader import Listing
from zoo.configs.decoder import FeedForwardConfig, GatedConvConfig, GroupedRouting, MlpConfig, MoeConfig, NormConfig
from zoo.configs.fields import Fields
from zoo.configs.model import ModelConfig
from zoo.families.common import text_config
from zoo.families.common.rope import read_rope
from zoo.families.common.text_names import ATTENTION, add_experts, start_table
from zoo.families.family import Family

_KINDS = ("conv", "full_attention")
_NORMS = {"operator_norm": "mixer_norm", "ffn_norm": "feed_forward_norm"}
_ATTENTION = ATTENTION | {"q_layernorm": "query_norm", "k_layernorm": "key_norm", "out_proj": "out"}
_MLP = {"w1": "gate_up:gate", "w3": "gate_up:up", "w2": "down"}
# The first release repeats its sizes under these, and says how it was initialised.
_UNUSED = "block_dim block_norm_eps conv_dim conv_dim_out num_heads theta block_mlp_init_scale block_out_init_scale"
_UNUSED += " block_use_xavier_init conv_use_xavier_init block__name_mlp"


def read_config(family: str, fields: Fields) -> ModelConfig:
    fields.ignore(*_UNUSED.split())
    fields.expect(block_use_swiglu=True, use_pos_enc=True, attention_bias=False, output_softcap=0)
    layers, attention = range(text_config.layer_count(fields)), text_config.read_attention(fields, qk_norm=True)
    conv = GatedConvConfig(
        fields.integer("hidden_size"), fields.integer("conv_L_cache", 3), fields.flag("conv_bias", False)
    )
    attending = fields.integers("full_attn_idxs", list(layers))
    kinds = text_config.read_layer_types(fields, [_KINDS[layer in attending] for layer in layers], _KINDS)
    decoder = text_config.read_decoder(
        fields,
        [conv if kind == "conv" else attention for kind in kinds],
        _read_routed(fields) if family == "lfm2_moe" else _read_mlp(fields),
        read_rope(fields, attention.head_dim, theta=1e6),
    )
    tied = fields.flag("tie_embedding", fields.flag("tie_word_embeddings", True))
    return ModelConfig(
        family, dataclasses.replace(decoder, norm=NormConfig(fields.number("norm_eps", 1e-5)), tied_head=tied)
    )


def _read_mlp(fields: Fields) -> MlpConfig:
    fields.ignore("intermediate_size")
    width = fields.integer("block_ff_dim" if "block_ff_dim" in fields else "intermediate_size")
    factor, multiple = fields.number("block_ffn_dim_multiplier", 1.0), fields.integer("block_multiple_of", 256)
    if not fields.flag("block_auto_adjust_ff_dim", True):
        return MlpConfig(width)
    # An explicit null turns the rounding off too.
    if fields.values.get("block_ffn_dim_multiplier", 1) is None:
        return MlpConfig(2 * width // 3)
    return MlpConfig(-(-int(2 * width // 3 * factor) // multiple) * multiple)


def _read_routed(fields: Fields) -> list[FeedForwardConfig]:
    fields.expect(use_expert_bias=True)
    routing = GroupedRouting(1, 1, fields.number("routed_scaling_factor", 1.0), eps=1e-6)
    moe = dataclasses.replace(
        text_config.read_moe(fields, normalize=fields.flag("norm_topk_prob", True)), grouped=routing
    )
    dense, layers = fields.integer("num_dense_layers", 2, minimum=0), range(text_config.layer_count(fields))
    fields.ignore("intermediate_size")
    return text_config.read_expert_counts(fields, [text_config.read_mlp(fields) if i < dense else moe for i in layers])


def write_config(config: ModelConfig) -> dict[str, Any]:
    blocks, values = config.decoder.blocks, text_config.write_decoder(config.decoder)
    values["norm_eps"], dense = values.pop("rms_norm_eps"), values.pop("mlp_only_layers", ())
    values["layer_types"] = [_KINDS[not isinstance(block.mixer, GatedConvConfig)] for block in blocks]
    values["block_auto_adjust_ff_dim"] = False
    for block in blocks:
        if isinstance(block.mixer, GatedConvConfig):
            values |= {"conv_L_cache": block.mixer.kernel, "conv_bias": block.mixer.bias}
        if isinstance(moe := block.feed_forward, MoeConfig) and moe.grouped:
            values |= {"num_dense_layers": len(dense), "routed_scaling_factor": moe.grouped.scale}
    architecture = "Lfm2MoeForCausalLM" if config.family == "lfm2_moe" else "Lfm2ForCausalLM"
    return {"model_type": config.family, "architectures": [architecture], **values}


def name_table(config: ModelConfig, listing: Listing) -> NameTable:
    table, layers = start_table(
        config, listing, root="model.language_model." if config.vision else "model.", norm="embedding_norm"
    )
    for stored, ours, block in layers:
        table.add_modules(stored, ours, _NORMS)
        if isinstance(conv := block.mixer, GatedConvConfig):
            table.add_modules(f"{stored}conv.", f"{ours}mixer.", {"in_proj": "inputs", "out_proj": "out"})
            shape = conv.channels, 1, conv.kernel
            table.add(f"{stored}conv.conv.weight", f"{ours}mixer.conv.weight", shape=shape, order=(2, 1, 0))
            if conv.bias:
                table.add(f"{stored}conv.conv.bias", f"{ours}mixer.conv.bias")
        else:
            table.add_modules(f"{stored}self_attn.", f"{ours}mixer.", _ATTENTION)
        stored, ours = f"{stored}feed_forward.", f"{ours}feed_forward."
        if isinstance(moe := block.feed_forward, MoeConfig):
            table.add_module(f"{stored}gate", f"{ours}router")
            table.add(f"{stored}expert_bias", f"{ours}router.choice_bias")
            is_fused = f"{stored}experts.down_proj" in listing
            add_experts(table, f"{stored}experts.", f"{ours}experts.", moe, "fused" if is_fused else "separate", _MLP)
        else:
            table.add_modules(stored, ours, _MLP)
    return table


LFM2, LFM2_MOE = (
    Family((name,), functools.partial(read_config, name), write_config, name_table) for name in ("lfm2", "lfm2_moe")
)
