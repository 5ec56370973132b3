"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values, and an optional sliding window."""

from typing import Any

from zoo.configs.fields import Fields
from zoo.configs.model import ModelConfig
from zoo.families.common.rope import read_rope
from zoo.families.common.text_config import read_attention, read_decoder, read_mlp, read_windowed_layers, write_decoder
from zoo.families.common.text_names import decoder_table
from zoo.families.family import Family


def read_config(fields: Fields) -> ModelConfig:
    attention = read_attention(fields, qkv_bias=True, out_bias=False)
    rope = read_rope(fields, attention.head_dim)
    return ModelConfig("qwen2", read_decoder(fields, read_windowed_layers(fields, attention), read_mlp(fields), rope))


def write_config(config: ModelConfig) -> dict[str, Any]:
    return {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"], **write_decoder(config.decoder)}


QWEN2 = Family(("qwen2",), read_config, write_config, decoder_table)
