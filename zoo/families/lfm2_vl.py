"""LFM2-VL: LFM2's decoder, and a SigLIP2 tower that sees a picture whole or, if it is large, in tiles."""

import dataclasses
import math
from typing import Any

from zoo.checkpoint.names import NameTable
from zoo.checkpoint.reader import Listing
from zoo.configs.fields import Fields
from zoo.configs.media import HALVES
from zoo.configs.model import MediaTokens, ModelConfig
from zoo.configs.vision import VisionConfig
from zoo.encoders.stills import WholeOrTiled
from zoo.families import lfm2
from zoo.families.common import siglip
from zoo.families.common.text_names import find_root
from zoo.families.family import Family

_PROJECTOR = {"layer_norm": "norm", "linear_1": "mlp.up", "linear_2": "mlp.down"}
# The processor's files repeat these, and are what transformers reads.
_OF_THE_PROCESSOR = "do_image_splitting do_resize encoder_patch_size max_image_tokens min_image_tokens max_num_patches"
_OF_THE_PROCESSOR += " max_pixels_tolerance max_tiles min_tiles tile_size use_image_special_tokens use_thumbnail"


def read_config(fields: Fields) -> ModelConfig:
    text, vision = fields.section("text_config"), fields.section("vision_config")
    fields.ignore(*_OF_THE_PROCESSOR.split())
    fields.expect(vision_feature_layer=-1, projector_hidden_act="gelu")
    text.expect(model_type="lfm2")
    vision.ignore("vision_use_head")
    if math.isqrt(entries := vision.integer("num_patches", 256)) ** 2 != entries:
        raise vision.error("num_patches", f"must be a square number, not {entries}")
    tied = fields.flag("tie_embedding", fields.flag("tie_word_embeddings", True))
    decoder = dataclasses.replace(lfm2.read_config("lfm2", text).decoder, tied_head=tied)
    tower = VisionConfig(
        **siglip.read_sizes(vision, 12, 768, 12, 3072, 16),
        out_width=decoder.width,
        temporal_patch_size=1,
        merge_size=fields.integer("downsample_factor", 2),
        position_table=math.isqrt(entries),
        resampling="antialiased",
        rope_theta=0,
        last_norm=True,
        merger_width=fields.integer("projector_hidden_size", 2560),
        merger_norm="joined" if fields.flag("projector_use_layernorm", True) else "none",
        merger_eps=1e-5,
        merger_bias=fields.flag("projector_bias", True),
    )
    image = fields.integer("image_token_id", fields.integer("image_token_index", 396, minimum=0), minimum=0)
    return ModelConfig("lfm2_vl", decoder, tower, MediaTokens(image))


def write_config(config: ModelConfig) -> dict[str, Any]:
    tower = config.vision
    vision = {"model_type": "siglip2_vision_model", "num_patches": tower.position_table**2, "vision_use_head": False}
    return {
        "model_type": "lfm2_vl",
        "architectures": ["Lfm2VlForConditionalGeneration"],
        "image_token_id": config.media_tokens and config.media_tokens.image,
        "downsample_factor": tower.merge_size,
        "projector_hidden_size": tower.merger_width,
        "projector_use_layernorm": tower.merger_norm == "joined",
        "projector_bias": tower.merger_bias,
        "tie_word_embeddings": config.decoder.tied_head,
        "text_config": lfm2.write_config(ModelConfig("lfm2", config.decoder)),
        "vision_config": vision | siglip.write_sizes(tower),
    }


def name_table(config: ModelConfig, listing: Listing) -> NameTable:
    table, roots = lfm2.name_table(config, listing), ("model.vision_tower.", "model.vision_tower.vision_model.")
    root = find_root(listing, roots, "encoder.", roots[0])
    siglip.add_tower(table, config.vision, root, "tower.positions.weight", convolves=False)
    table.add_modules("model.multi_modal_projector.", "tower.merger.", _PROJECTOR)
    table.skip(rf"{root}head\.")
    return table


_SIGHT = WholeOrTiled(HALVES, ("Lfm2VlProcessor", "Lfm2VlImageProcessor"))
LFM2_VL = Family(("lfm2_vl", "lfm2-vl"), read_config, write_config, name_table, _SIGHT)
