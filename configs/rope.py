"""Rotary position embeddings: which channels turn, how fast, and by which position axis."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class LinearScaling:
    factor: float


@dataclass(frozen=True)
class YarnScaling:
    """Pairs that turn fewer than `slow_turns` times in the original context are slowed by `factor`."""

    factor: float
    original_context: int
    magnitude: float
    fast_turns: float = 32.0
    slow_turns: float = 1.0
    truncate: bool = True


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    original_context: int
    fast_turns: float
    slow_turns: float


@dataclass(frozen=True)
class LongRopeScaling:
    """Each pair is slowed by a factor of its own."""

    factors: tuple[float, ...]
    original_context: int
    magnitude: float


RopeScaling = LinearScaling | YarnScaling | Llama3Scaling | LongRopeScaling
RopeLayout = Literal["interleaved", "sectioned", "spatial_first"]


@dataclass(frozen=True)
class RopeConfig:
    """`sections` counts the channel pairs driven by (time, height, width); without it, time drives all.

    The pairs are dealt out in turn ("interleaved"), in three runs ("sectioned"), or to height and width in turn
    with the slowest left to time ("spatial_first").
    """

    dim: int
    theta: float = 10_000.0
    scaling: RopeScaling | None = None
    sections: tuple[int, ...] | None = None
    layout: RopeLayout = "interleaved"
