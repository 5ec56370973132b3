"""MiniCPM4: Llama with multipliers on the embeddings, the branches and the logits."""

import dataclasses
import math
from typing import Any

from zoo.configs.fields import Fields
from zoo.configs.model import ModelConfig
from zoo.families import llama
from zoo.families.common.text_config import write_decoder
from zoo.families.common.text_names import decoder_table
from zoo.families.family import Family


def read_config(fields: Fields) -> ModelConfig:
    fields.expect(sparse_config=None, num_experts=0)
    fields.ignore("mup_denominator")
    decoder = llama.read_config(fields).decoder
    branches = fields.number("scale_depth") / math.sqrt(len(decoder.blocks))
    scaled = dataclasses.replace(
        decoder,
        blocks=tuple(dataclasses.replace(block, branch_scale=branches) for block in decoder.blocks),
        embedding_scale=fields.number("scale_emb"),
        logit_divisor=decoder.width / fields.number("dim_model_base"),
        tied_head=fields.flag("tie_word_embeddings", True),
    )
    return ModelConfig("minicpm", scaled)


def write_config(config: ModelConfig) -> dict[str, Any]:
    decoder = config.decoder
    return {
        "model_type": "minicpm",
        "architectures": ["MiniCPMForCausalLM"],
        **write_decoder(decoder),
        "scale_emb": decoder.embedding_scale,
        "scale_depth": round((decoder.blocks[0].branch_scale or 1) * math.sqrt(len(decoder.blocks)), 12),
        "dim_model_base": round(decoder.width / (decoder.logit_divisor or 1)),
    }


MINICPM = Family(
    ("minicpm",), read_config, write_config, decoder_table, in_transformers=False, chats_start_as_texts=True
)
