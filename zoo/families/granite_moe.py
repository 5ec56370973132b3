"""Granite MoE: Llama's attention and softmax experts, with four multipliers."""

import dataclasses
from typing import Any

from zoo.checkpoint.names import NameTable
from zoo.checkpoint.reader import Listing
from zoo.configs.decoder import MoeConfig
from zoo.configs.fields import Fields
from zoo.configs.model import ModelConfig
from zoo.families.common import text_config
from zoo.families.common.rope import read_rope
from zoo.families.common.text_names import add_norms_and_mixer, start_table
from zoo.families.family import Family

_MULTIPLIERS = ("attention_multiplier", "residual_multiplier", "embedding_multiplier", "logits_scaling")
_WEIGHTS = ("router.weight", "experts.gate_up", "experts.down")
_PUBLISHED = ("router.layer.weight", "input_linear.weight", "output_linear.weight")
_IN_MEMORY = ("router.weight", "experts.gate_up_proj", "experts.down_proj")


def read_config(fields: Fields) -> ModelConfig:
    scores, branches, embeddings, logits = (fields.number(key, 1.0) for key in _MULTIPLIERS)
    attention = dataclasses.replace(text_config.read_attention(fields), scale=scores)
    experts, top_k = fields.integer("num_local_experts"), fields.integer("num_experts_per_tok")
    moe = MoeConfig(experts, top_k, fields.integer("intermediate_size"))
    layers, rope = text_config.layer_count(fields), read_rope(fields, attention.head_dim)
    feed_forwards = text_config.read_expert_counts(fields, [moe] * layers)
    decoder = text_config.read_decoder(fields, [attention] * layers, feed_forwards, rope, applies=_MULTIPLIERS)
    blocks = tuple(dataclasses.replace(block, branch_scale=branches) for block in decoder.blocks)
    return ModelConfig(
        "granitemoe", dataclasses.replace(decoder, blocks=blocks, embedding_scale=embeddings, logit_divisor=logits)
    )


def write_config(config: ModelConfig) -> dict[str, Any]:
    decoder, block = config.decoder, config.decoder.blocks[0]
    values = text_config.write_decoder(decoder)
    values["num_local_experts"], values["intermediate_size"] = (
        values.pop(key, None) for key in ("num_experts", "moe_intermediate_size")
    )
    multipliers = (
        getattr(block.mixer, "scale", None),
        block.branch_scale,
        decoder.embedding_scale,
        decoder.logit_divisor,
    )
    kept = {key: value for key, value in values.items() if key not in ("norm_topk_prob", "mlp_only_layers")}
    names = {"model_type": "granitemoe", "architectures": ["GraniteMoeForCausalLM"]}
    return names | kept | dict(zip(_MULTIPLIERS, multipliers, strict=True))


def name_table(config: ModelConfig, listing: Listing) -> NameTable:
    table, layers = start_table(config, listing)
    names = _IN_MEMORY if any(name.endswith(_IN_MEMORY[1]) for name in listing) else _PUBLISHED
    for stored, ours, block in layers:
        add_norms_and_mixer(table, stored, ours, block)
        for name, weight in zip(names, _WEIGHTS, strict=True):
            table.add(f"{stored}block_sparse_moe.{name}", f"{ours}feed_forward.{weight}")
    return table


GRANITE_MOE = Family(("granitemoe",), read_config, write_config, name_table)
