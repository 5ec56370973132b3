"""How the Qwen families lay pictures out in a prompt."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from zoo.configs.model import ModelConfig
from zoo.encoders.patches import Patches, token_grid
from zoo.inputs.preprocessor import Clip
from zoo.inputs.prompt import Item, Visual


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
