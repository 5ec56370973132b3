"""Rotary position embeddings: which channels turn, how fast, and by which position axis."""

from dataclasses import dataclass
from typing import Literal

from zoo.configs.added import added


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


@dataclass(frozen=True)
class ProportionalScaling:
    """Only the first `pairs` turn, as fast as if all did."""

    pairs: int


RopeScaling = LinearScaling | YarnScaling | Llama3Scaling | LongRopeScaling | ProportionalScaling
RopeLayout = Literal["interleaved", "sectioned", "spatial_first"]


@dataclass(frozen=True)
class RopeConfig:
    """`sections` counts the channel pairs driven by (time, height, width); without it, time drives all.

    The pairs are dealt out in turn ("interleaved"), in three runs ("sectioned"), or to height and width in turn
    with the slowest left to time ("spatial_first"). A pair is channels i and i + dim / 2, or with `neighbours` 2i and
    2i + 1.
    """

    dim: int
    theta: float = 10_000.0
    scaling: RopeScaling | None = None
    sections: tuple[int, ...] | None = None
    layout: RopeLayout = "interleaved"
    neighbours: bool = added(False)
