"""PaddleOCR-VL: a Llama-like decoder with three position axes, and a SigLIP tower that also turns its heads."""

import dataclasses
from typing import Any

from zoo.checkpoint.names import NameTable
from zoo.checkpoint.reader import Listing
from zoo.configs.fields import Fields
from zoo.configs.media import PADDLEOCR_IMAGES
from zoo.configs.model import MediaTokens, ModelConfig
from zoo.configs.vision import VisionConfig
from zoo.encoders.stills import ByArea
from zoo.families.common import siglip, text_config
from zoo.families.common.rope import read_rope
from zoo.families.common.text_names import decoder_table, find_root
from zoo.families.common.vision import read_axial_theta, read_picture_tokens
from zoo.families.family import Family

_TOKENS = {"image_token_id": 100_295, "vision_start_token_id": 101_305, "vision_end_token_id": 101_306}
_PROJECTOR = {"pre_norm": "norm", "linear_1": "mlp.up", "linear_2": "mlp.down"}


def read_config(fields: Fields) -> ModelConfig:
    text, vision = text_config.text_section(fields), fields.section("vision_config")
    text.expect(sliding_window=None)
    bias = text.flag("use_bias", False)
    attention = text_config.read_attention(text, head_dim=128, qkv_bias=bias, out_bias=bias)
    rope = read_rope(text, attention.head_dim, theta=5e5, sections=(16, 24, 24), layout="sectioned")
    layers, mlp = [attention] * text_config.layer_count(text), text_config.read_mlp(text, bias=bias)
    decoder = text_config.read_decoder(fields, layers, mlp, rope, eps=1e-5)
    tied = fields.flag("tie_word_embeddings", True) or (text is not fields and text.flag("tie_word_embeddings", False))
    sizes = siglip.read_sizes(vision, 27, 1152, 16, 4304, 14)
    tower = VisionConfig(
        **sizes,
        out_width=decoder.width,
        temporal_patch_size=1,
        merge_size=vision.integer("spatial_merge_size", 2),
        position_table=vision.integer("image_size", 384, minimum=sizes["patch_size"]) // sizes["patch_size"],
        resampling="centres",
        rope_theta=read_axial_theta(vision, 10_000.0),
        last_norm=True,
        merger_eps=1e-5,
    )
    decoder = dataclasses.replace(decoder, tied_head=tied)
    return ModelConfig("paddleocr_vl", decoder, tower, read_picture_tokens(fields, _TOKENS))


def write_config(config: ModelConfig) -> dict[str, Any]:
    tower, text = config.vision, text_config.write_decoder(config.decoder)
    text["use_bias"] = text.pop("attention_bias")
    text.pop("mlp_bias", None)
    tokens = config.media_tokens or MediaTokens(0)
    vision = {"image_size": tower.position_table * tower.patch_size, "spatial_merge_size": tower.merge_size}
    vision["rope_parameters"] = {"rope_type": "axial", "rope_theta": tower.rope_theta}
    return {
        "model_type": "paddleocr_vl",
        "architectures": ["PaddleOCRVLForConditionalGeneration"],
        "tie_word_embeddings": config.decoder.tied_head,
        **dict(zip(_TOKENS, (tokens.image, tokens.start, tokens.end), strict=True)),
        "text_config": text,
        "vision_config": siglip.write_sizes(tower) | vision,
    }


def name_table(config: ModelConfig, listing: Listing) -> NameTable:
    """Without a listing, the names are those that transformers has in memory, which it loads too."""
    table = decoder_table(config, listing, root="model.language_model.")
    root = find_root(listing, ("visual.vision_model.",), "encoder.", "model.visual.vision_model.")
    siglip.add_tower(table, config.vision, root, "tower.positions.weight")
    table.add_modules(find_root(listing, ("mlp_AR.",), "", "model.projector."), "tower.merger.", _PROJECTOR)
    table.skip(rf"{root}(head\.|embeddings\.packing_position_embedding\.)")
    return table


_SIGHT = ByArea(PADDLEOCR_IMAGES, ("PaddleOCRVLProcessor", "PaddleOCRVLImageProcessor"))
PADDLEOCR_VL = Family(("paddleocr_vl",), read_config, write_config, name_table, _SIGHT)
