"""The Qwen vision towers: their config keys, their tensor names, and how pictures are laid out in a prompt."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from zoo.checkpoint.names import NameTable
from zoo.checkpoint.reader import Listing
from zoo.configs.fields import Fields
from zoo.configs.model import MediaTokens, ModelConfig
from zoo.configs.vision import Activation, VisionConfig
from zoo.encoders.patches import Patches, token_grid
from zoo.families.common.text_names import GATED_MLP, find_root
from zoo.inputs.preprocessor import Clip
from zoo.inputs.prompt import Item, Visual

_TOKEN_KEYS = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")
_SIZE_KEYS = {
    "depth": "depth",
    "width": "hidden_size",
    "heads": "num_heads",
    "mlp_width": "intermediate_size",
    "patch_size": "patch_size",
    "temporal_patch_size": "temporal_patch_size",
    "merge_size": "spatial_merge_size",
}
TOWER_ACTIVATIONS: dict[str, Activation] = {
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu": "gelu",
    "silu": "silu",
}
_BLOCK = {"norm1": "attention_norm", "attn.qkv": "qkv", "attn.proj": "out", "norm2": "mlp_norm"}
_BLOCK |= {"attn.q_norm": "query_norm", "attn.k_norm": "key_norm"}
_MLP = {"linear_fc1": "up", "linear_fc2": "down"}
_MERGER = {"norm": "norm", "linear_fc1": "mlp.up", "linear_fc2": "mlp.down"}


def read_media_tokens(fields: Fields, defaults: MediaTokens) -> MediaTokens:
    pairs = zip(_TOKEN_KEYS, dataclasses.astuple(defaults), strict=False)
    return MediaTokens(*(fields.integer(key, default, minimum=0) for key, default in pairs))


def read_picture_tokens(fields: Fields, defaults: Mapping[str, int]) -> MediaTokens:
    """For a family that takes no video. `defaults` has the keys of the placeholder, and of the tokens around it."""
    image, start, end = (fields.integer(key, default, minimum=0) for key, default in defaults.items())
    return MediaTokens(image, None, start, end)


def read_axial_theta(vision: Fields, default: float) -> float:
    rope = vision.section("rope_parameters", {})
    rope.choice("rope_type", ("axial", "default"), "axial")
    return rope.number("rope_theta", default)


def read_tower(vision: Fields, defaults: VisionConfig) -> VisionConfig:
    """The keys that all of these towers have."""
    vision.expect(in_channels=3, in_chans=3)
    sizes: dict[str, Any] = {ours: vision.integer(key, getattr(defaults, ours)) for ours, key in _SIZE_KEYS.items()}
    return dataclasses.replace(
        defaults,
        **sizes,
        out_width=vision.integer("out_hidden_size", defaults.out_width),
        rope_theta=read_axial_theta(vision, defaults.rope_theta),
    )


def read_qwen3_tower(vision: Fields, deepstack: tuple[int, ...] = ()) -> VisionConfig:
    """The tower of Qwen3-VL, which later families reuse. `deepstack` is the family's default."""
    entries = vision.integer("num_position_embeddings", 2304)
    if math.isqrt(entries) ** 2 != entries:
        raise vision.error("num_position_embeddings", f"must be a square number, not {entries}")
    return dataclasses.replace(
        read_tower(vision, VisionConfig(depth=27, width=1152, heads=16, mlp_width=4304, out_width=3584)),
        activation=TOWER_ACTIVATIONS[vision.choice("hidden_act", TOWER_ACTIVATIONS, "gelu_pytorch_tanh")],
        position_table=math.isqrt(entries),
        deepstack_blocks=vision.integers("deepstack_visual_indexes", deepstack) if deepstack else (),
    )


def write_multimodal(config: ModelConfig, text: dict[str, Any], **vision_keys: Any) -> dict[str, Any]:
    """A nested config.json around the decoder's keys."""
    tower, tokens = config.vision, config.media_tokens
    assert tower is not None and tokens is not None
    vision = {key: getattr(tower, ours) for ours, key in _SIZE_KEYS.items()} | {
        "out_hidden_size": tower.out_width,
        "hidden_act": next(name for name, kind in TOWER_ACTIVATIONS.items() if kind == tower.activation),
        "rope_parameters": {"rope_type": "axial", "rope_theta": tower.rope_theta},
    }
    if tower.position_table is not None:
        vision["num_position_embeddings"] = tower.position_table**2
        vision["deepstack_visual_indexes"] = list(tower.deepstack_blocks)
    return {
        "model_type": config.family,
        "tie_word_embeddings": config.decoder.tied_head,
        **dict(zip(_TOKEN_KEYS, dataclasses.astuple(tokens), strict=False)),
        "text_config": text,
        "vision_config": vision | vision_keys,
    }


def add_tower(
    table: NameTable,
    config: VisionConfig | None,
    listing: Listing,
    *,
    root: str = "model.visual.",
    merger: dict[str, str] = _MERGER,
) -> NameTable:
    """`root` and `merger` are the family's published spelling."""
    if config is None:
        return table
    root = find_root(listing, ("model.visual.", "visual.", "model.language_model.visual."), "blocks.", root)
    shape = (config.width, 3, config.temporal_patch_size, config.patch_size, config.patch_size)
    table.add(f"{root}patch_embed.proj.weight", "tower.patch_embedding.weight", shape=shape, order=(0, 2, 3, 4, 1))
    if config.patch_bias:
        table.add(f"{root}patch_embed.proj.bias", "tower.patch_embedding.bias")
    table.add_module(f"{root}pos_embed", "tower.positions")
    for index in range(config.depth):
        stored, ours = f"{root}blocks.{index}.", f"tower.blocks.{index}."
        table.add_modules(stored, ours, _BLOCK)
        table.add_modules(f"{stored}mlp.", f"{ours}mlp.", GATED_MLP if config.gated_mlp else _MLP)
    table.add_modules(f"{root}merger.", "tower.merger.", merger)
    for index in range(len(config.deepstack_blocks)):
        table.add_modules(f"{root}deepstack_merger_list.{index}.", f"tower.deepstack_mergers.{index}.", merger)
    return table


def corner_block(config: ModelConfig, clip: Clip, pictures: Sequence[Patches], times: Sequence[int]) -> list[Item]:
    """Pictures at these time offsets, counted from their top left. Text resumes after the largest offset."""
    tokens: Any = config.media_tokens
    _, rows, columns = token_grid(clip, config.vision)
    offsets = np.stack(np.meshgrid(times, np.arange(rows), np.arange(columns), indexing="ij")).reshape(3, -1)
    placeholder = tokens.image if clip.timestamps is None else tokens.video
    return [tokens.start, Visual(placeholder, pictures, offsets, int(offsets.max()) + 1), tokens.end]


def written_times(clip: Clip, groups: int) -> list[str]:
    """The text before each group of frames, which gives the middle of its time span."""
    assert clip.timestamps is not None
    return [f"<{(times[0] + times[-1]) / 2:.1f} seconds>" for times in clip.timestamps.reshape(groups, -1)]


def timestamped_rule(config: ModelConfig, clip: Clip, pictures: Sequence[Patches]) -> list[Item]:
    """Since Qwen3-VL, a video is a series of pictures, each after its time in writing."""
    if clip.timestamps is None:
        return corner_block(config, clip, pictures, [0])
    return [
        item
        for time, picture in zip(written_times(clip, len(pictures)), pictures, strict=True)
        for item in (time, *corner_block(config, clip, [picture], [0]))
    ]
