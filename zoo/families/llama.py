"""Llama, and the models that share its layout, such as SmolLM2."""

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


LLAMA = Family(("llama",), read_config, write_config, decoder_table)
