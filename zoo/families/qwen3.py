"""Qwen3, dense and routed: queries and keys are normed in each head."""

from typing import Any

from zoo.configs.fields import Fields
from zoo.configs.model import ModelConfig
from zoo.families.common import text_config
from zoo.families.common.rope import read_rope
from zoo.families.common.text_names import decoder_table
from zoo.families.family import Family


def read_dense(fields: Fields) -> ModelConfig:
    attention = text_config.read_attention(fields, head_dim=128, qk_norm=True)
    mixers, rope = text_config.read_windowed_layers(fields, attention), read_rope(fields, attention.head_dim)
    return ModelConfig("qwen3", text_config.read_decoder(fields, mixers, text_config.read_mlp(fields), rope))


def read_routed(fields: Fields) -> ModelConfig:
    attention = text_config.read_attention(fields, qk_norm=True)
    mixers = text_config.read_windowed_layers(fields, attention, first_windowed=None)
    moe = text_config.read_moe(fields, normalize=fields.flag("norm_topk_prob", False))
    feed_forwards, rope = text_config.read_sparse_layers(fields, moe), read_rope(fields, attention.head_dim)
    return ModelConfig("qwen3_moe", text_config.read_decoder(fields, mixers, feed_forwards, rope))


def write_config(config: ModelConfig) -> dict[str, Any]:
    architecture = "Qwen3MoeForCausalLM" if config.family == "qwen3_moe" else "Qwen3ForCausalLM"
    return {"model_type": config.family, "architectures": [architecture], **text_config.write_decoder(config.decoder)}


QWEN3 = Family(("qwen3",), read_dense, write_config, decoder_table)
QWEN3_MOE = Family(("qwen3_moe",), read_routed, write_config, decoder_table)
