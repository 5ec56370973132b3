"""Llama, and the models that share its layout, such as SmolLM2. Mistral adds a window."""

import dataclasses
from typing import Any

from zoo.configs.fields import Fields
from zoo.configs.model import ModelConfig
from zoo.families.common.rope import read_rope
from zoo.families.common.text_config import layer_count, read_attention, read_decoder, read_mlp, write_decoder
from zoo.families.common.text_names import decoder_table
from zoo.families.family import Family


def read_config(fields: Fields) -> ModelConfig:
    fields.expect(sliding_window=None)
    attention = read_attention(fields)
    mlp = read_mlp(fields, bias=fields.flag("mlp_bias", False))
    rope = read_rope(fields, attention.head_dim)
    return ModelConfig("llama", read_decoder(fields, [attention] * layer_count(fields), mlp, rope))


def write_config(config: ModelConfig) -> dict[str, Any]:
    return {"model_type": "llama", "architectures": ["LlamaForCausalLM"], **write_decoder(config.decoder)}


def read_mistral(fields: Fields) -> ModelConfig:
    # An explicit null turns the window off, but a missing key means 4096.
    fields.ignore("sliding_window")
    fields.expect(attention_bias=False, layer_types=None)
    window = None if fields.values.get("sliding_window", 0) is None else fields.integer("sliding_window", 4096)
    attention = dataclasses.replace(read_attention(fields), window=window)
    rope = read_rope(fields, attention.head_dim)
    return ModelConfig("mistral", read_decoder(fields, [attention] * layer_count(fields), read_mlp(fields), rope))


def write_mistral(config: ModelConfig) -> dict[str, Any]:
    values = {"sliding_window": None} | write_decoder(config.decoder)
    kept = {key: value for key, value in values.items() if key not in ("use_sliding_window", "layer_types")}
    return {"model_type": "mistral", "architectures": ["MistralForCausalLM"], **kept}


LLAMA = Family(("llama",), read_config, write_config, decoder_table)
MISTRAL = Family(("mistral",), read_mistral, write_mistral, decoder_table)
