"""GLM-OCR: a decoder with norms on its branches' outputs, and a tower like Qwen2.5-VL's with a gated merger."""

import dataclasses
from typing import Any

from zoo.checkpoint.names import NameTable
from zoo.checkpoint.reader import Listing
from zoo.configs.fields import Fields
from zoo.configs.media import GLM_OCR_IMAGES
from zoo.configs.model import ModelConfig
from zoo.configs.vision import VisionConfig
from zoo.encoders.stills import ByArea
from zoo.families.common import text_config, vision
from zoo.families.common.rope import read_rope
from zoo.families.common.text_names import GATED_MLP, add_norms_and_mixer, start_table
from zoo.families.family import Family

_TOKENS = {"image_token_id": 59_280, "image_start_token_id": 59_256, "image_end_token_id": 59_257}
_LAYER = {"post_self_attn_layernorm": "mixer_output_norm", "post_mlp_layernorm": "feed_forward_output_norm"}
_LAYER |= {"mlp.gate_up_proj": "feed_forward.gate_up", "mlp.down_proj": "feed_forward.down"}
_MERGER = {"proj": "projection", "post_projection_norm": "norm"} | {key: f"mlp.{to}" for key, to in GATED_MLP.items()}
_TOWER = VisionConfig(
    *(24, 1024, 16, 4096, 1536, 14),
    norm="rms",
    activation="silu",
    gated_mlp=True,
    position_table=None,
    qk_norm=True,
    last_norm=True,
    merger="gated",
    merger_eps=1e-5,
)


def read_config(fields: Fields) -> ModelConfig:
    text, section = fields.section("text_config"), fields.section("vision_config")
    text.expect(attention_bias=False)
    text.ignore("num_nextn_predict_layers")
    attention = text_config.read_attention(text)
    rope = read_rope(text, attention.head_dim, sections=(8, 12, 12), layout="sectioned")
    layers = [dataclasses.replace(attention, rope=dataclasses.replace(rope, neighbours=True))]
    decoder = text_config.read_decoder(
        fields, layers * text_config.layer_count(text), text_config.read_mlp(text), rope, eps=1e-5
    )
    blocks = tuple(dataclasses.replace(block, output_norms=True) for block in decoder.blocks)
    section.expect(hidden_act="silu")
    section.ignore("image_size")
    tower = vision.read_tower(section, _TOWER)
    own = {"eps": section.number("rms_norm_eps", 1e-5), "bias": section.flag("attention_bias", True)}
    tower = dataclasses.replace(tower, merger_width=3 * tower.out_width, **own)  # type: ignore[arg-type]
    decoder = dataclasses.replace(decoder, blocks=blocks)
    return ModelConfig("glm_ocr", decoder, tower, vision.read_picture_tokens(fields, _TOKENS))


def write_config(config: ModelConfig) -> dict[str, Any]:
    tower, text = config.vision, text_config.write_decoder(config.decoder)
    values = vision.write_multimodal(config, text, rms_norm_eps=tower.eps, attention_bias=tower.bias)
    values = {
        key.replace("vision_", "image_") if "_id" in key else key: x for key, x in values.items() if x is not None
    }
    return {"architectures": ["GlmOcrForConditionalGeneration"], **values}


def name_table(config: ModelConfig, listing: Listing) -> NameTable:
    (table, layers), tower = start_table(config, listing, root="model.language_model."), config.vision
    for stored, ours, block in layers:
        add_norms_and_mixer(table, stored, ours, block)
        table.add_modules(stored, ours, _LAYER)
    # The multi-token head is stored as one more layer.
    table.skip(rf"model\.language_model\.layers\.{len(layers)}\.")
    vision.add_tower(table, tower, listing, merger=_MERGER)
    shape = tower.out_width, tower.width, tower.merge_size, tower.merge_size
    table.add("model.visual.downsample.weight", "tower.merger.join.weight", shape=shape, order=(0, 2, 3, 1))
    table.add("model.visual.downsample.bias", "tower.merger.join.bias")
    table.add_module("model.visual.post_layernorm", "tower.norm")
    return table


_SIGHT = ByArea(GLM_OCR_IMAGES, ("Glm46VProcessor", "Glm46VImageProcessor"), rounds_down=True)
GLM_OCR = Family(("glm_ocr",), read_config, write_config, name_table, _SIGHT)
