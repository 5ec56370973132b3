"""A new decoder from a list of mixers."""

import typing
from collections.abc import Sequence
from typing import Any

from zoo.configs.decoder import (
    AttentionConfig,
    BlockConfig,
    DecoderConfig,
    FeedForwardConfig,
    LatentAttentionConfig,
    MixerConfig,
)
from zoo.configs.fields import Fields
from zoo.configs.model import OWN_FAMILY, ModelConfig
from zoo.configs.rope import RopeConfig
from zoo.errors import ConfigError
from zoo.families import custom
from zoo.layers.mixers.mixer import MIXERS


def hybrid(
    *,
    vocab_size: int,
    width: int,
    mixers: Sequence[MixerConfig],
    feed_forwards: FeedForwardConfig | Sequence[FeedForwardConfig],
    rope: RopeConfig | None = None,
    context_length: int = 32_768,
    tied_head: bool = False,
) -> ModelConfig:
    """A config for `zoo.random`, with one layer for each of `mixers`.

    Args:
        feed_forwards: One for all layers, or one for each.
        rope: By default as many channels turn as every attention layer allows.
    """
    _check_parts("mixers", mixers, tuple(MIXERS))
    if isinstance(feed_forwards, FeedForwardConfig):
        feed_forwards = [feed_forwards] * len(mixers)
    _check_parts("feed_forwards", feed_forwards, typing.get_args(FeedForwardConfig))
    if len(feed_forwards) != len(mixers):
        raise ConfigError(f"there are {len(mixers)} mixers, but {len(feed_forwards)} feed_forwards")
    if not isinstance(rope, RopeConfig | None):
        raise ConfigError(f"rope must be a RopeConfig, not {rope!r}")
    blocks = tuple(map(BlockConfig, mixers, feed_forwards))
    decoder = DecoderConfig(vocab_size, width, blocks, rope or _rope_for(mixers), context_length, tied_head=tied_head)
    # Reading it back checks every number, and that it can be saved.
    return custom.read_config(Fields(custom.write_config(ModelConfig(OWN_FAMILY, decoder)), "zoo.hybrid"))


def _check_parts(name: str, parts: Any, allowed: tuple[type, ...]) -> None:
    if not isinstance(parts, list | tuple) or not parts or not all(isinstance(part, allowed) for part in parts):
        classes = ", ".join(option.__name__ for option in allowed)
        raise ConfigError(f"{name} must be a list of one or more of {classes}, not {parts!r}")


def _rope_for(mixers: Sequence[MixerConfig]) -> RopeConfig:
    shared_keys = [mixer.rope_dim for mixer in mixers if isinstance(mixer, LatentAttentionConfig)]
    heads = [mixer.head_dim // 2 * 2 for mixer in mixers if isinstance(mixer, AttentionConfig)]
    return RopeConfig(min(shared_keys or heads, default=2))
