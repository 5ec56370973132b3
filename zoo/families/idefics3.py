"""SmolVLM and Idefics3: Llama's decoder, and a tower that sees a picture tile by tile."""

from typing import Any

from zoo.checkpoint.names import NameTable
from zoo.checkpoint.reader import Listing
from zoo.configs.fields import Fields
from zoo.configs.model import MediaTokens, ModelConfig
from zoo.configs.vision import TiledVisionConfig
from zoo.families.common import siglip, text_config
from zoo.families.common.rope import read_rope
from zoo.families.common.text_names import decoder_table
from zoo.families.family import Family


def read_config(fields: Fields) -> ModelConfig:
    text, vision = fields.section("text_config"), fields.section("vision_config")
    text.expect(model_type="llama", sliding_window=None, use_resampler=False, qk_layer_norms=False)
    # The training code left these, and the processor's files repeat the sizes.
    text.ignore("perceiver_config", "pixel_shuffle_factor")
    vision.ignore("use_base_siglip", "max_image_size", "size")
    attention, mlp = text_config.read_attention(text), text_config.read_mlp(text, bias=text.flag("mlp_bias", False))
    layers, rope = [attention] * text_config.layer_count(text), read_rope(text, attention.head_dim)
    decoder = text_config.read_decoder(fields, layers, mlp, rope)
    sizes = siglip.read_sizes(vision, 12, 1152, 16, 3072, 32)
    sizes["tile_size"] = vision.integer("image_size", 224)
    tower = TiledVisionConfig(**sizes, out_width=decoder.width, merge_size=fields.integer("scale_factor", 2))
    return ModelConfig("idefics3", decoder, tower, MediaTokens(fields.integer("image_token_id", 128_257, minimum=0)))


def write_config(config: ModelConfig) -> dict[str, Any]:
    tower = config.vision
    vision = siglip.write_sizes(tower) | {"image_size": tower.tile_size}
    return {
        "model_type": "idefics3",
        "architectures": ["Idefics3ForConditionalGeneration"],
        "image_token_id": config.media_tokens and config.media_tokens.image,
        "scale_factor": tower.merge_size,
        "tie_word_embeddings": config.decoder.tied_head,
        "pad_token_id": None,
        "text_config": {"model_type": "llama", **text_config.write_decoder(config.decoder)},
        "vision_config": vision,
    }


def name_table(config: ModelConfig, listing: Listing) -> NameTable:
    table = decoder_table(config, listing, root="model.text_model.")
    siglip.add_tower(table, config.vision, "model.vision_model.", "tower.positions")
    table.add_module("model.connector.modality_projection.proj", "tower.connector")
    return table


IDEFICS3 = Family(("idefics3",), read_config, write_config, name_table)
