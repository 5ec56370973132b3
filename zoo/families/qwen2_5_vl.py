"""Qwen2.5-VL: the Qwen2 decoder with three position axes, and a tower that attends mostly within windows."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from zoo.checkpoint.names import NameTable
from zoo.checkpoint.reader import Listing
from zoo.configs.fields import Fields
from zoo.configs.media import QWEN2_5_VL_IMAGES, QWEN2_5_VL_VIDEOS
from zoo.configs.model import ModelConfig
from zoo.configs.presets import QWEN2_5_VL_TOWER, QWEN_VL_TOKENS
from zoo.configs.vision import VisionConfig
from zoo.encoders.patches import GridPreprocessor, Patches
from zoo.families.common import text_config, vision
from zoo.families.common.rope import read_rope
from zoo.families.common.text_names import decoder_table
from zoo.families.common.vision import corner_block
from zoo.families.family import Family
from zoo.inputs.preprocessor import Clip
from zoo.inputs.prompt import Item

_MERGER = {"ln_q": "norm", "mlp.0": "mlp.up", "mlp.2": "mlp.down"}


def read_config(fields: Fields) -> ModelConfig:
    text = text_config.text_section(fields)
    attention = text_config.read_attention(text, qkv_bias=True, out_bias=False)
    decoder = text_config.read_decoder(
        fields,
        text_config.read_windowed_layers(text, attention, first_windowed=80),
        text_config.read_mlp(text),
        read_rope(text, attention.head_dim, theta=1e6, sections=(16, 24, 24), layout="sectioned"),
        eps=1e-5,
    )
    tower = _read_tower(fields.section("vision_config"))
    return ModelConfig("qwen2_5_vl", decoder, tower, vision.read_media_tokens(fields, QWEN_VL_TOKENS))


def _read_tower(section: Fields) -> VisionConfig:
    section.choice("hidden_act", ("silu", "swish"), "silu")
    tower = vision.read_tower(section, dataclasses.replace(QWEN2_5_VL_TOWER, full_attention_blocks=()))
    section.expect(spatial_patch_size=tower.patch_size)
    window_pixels = section.integer("window_size", 112, minimum=tower.patch_size * tower.merge_size)
    return dataclasses.replace(
        tower,
        window=window_pixels // (tower.patch_size * tower.merge_size) * tower.merge_size,
        full_attention_blocks=section.integers("fullatt_block_indexes", QWEN2_5_VL_TOWER.full_attention_blocks),
        positions_per_second=section.number("tokens_per_second", 4),
    )


def write_config(config: ModelConfig) -> dict[str, Any]:
    tower = config.vision
    assert tower is not None
    pace = tower.positions_per_second or 0.0
    values = vision.write_multimodal(
        config,
        text_config.write_decoder(config.decoder),
        window_size=(tower.window or 0) * tower.patch_size,
        fullatt_block_indexes=list(tower.full_attention_blocks),
        tokens_per_second=int(pace) if pace == int(pace) else pace,
    )
    return {"architectures": ["Qwen2_5_VLForConditionalGeneration"], **values}


def name_table(config: ModelConfig, listing: Listing) -> NameTable:
    return vision.add_tower(decoder_table(config, listing), config.vision, listing, root="visual.", merger=_MERGER)


def paced_rule(config: ModelConfig, clip: Clip, pictures: Sequence[Patches]) -> list[Item]:
    """A video is one block, whose time axis follows the clock."""
    tower = config.vision
    assert tower is not None and tower.positions_per_second is not None
    group_seconds = 0 if clip.fps is None else tower.temporal_patch_size / clip.fps
    # Rounded down last, and in float32 as in training, since a product just under a whole number is common.
    times = np.arange(len(pictures), dtype=np.float32) * (np.float32(group_seconds) * tower.positions_per_second)
    if clip.timestamps is not None:
        # Frames sampled from a file keep one pace to within a frame. Loose frames with their own times may not.
        seconds = clip.timestamps[:: tower.temporal_patch_size] - clip.timestamps[0]
        if np.abs(seconds - np.arange(len(pictures)) * group_seconds).max() > group_seconds:
            times = seconds * tower.positions_per_second
    return corner_block(config, clip, pictures, times.astype(int).tolist())


QWEN2_5_VL = Family(
    ("qwen2_5_vl",),
    read_config,
    write_config,
    name_table,
    GridPreprocessor(QWEN2_5_VL_IMAGES, QWEN2_5_VL_VIDEOS, paced_rule),
)
