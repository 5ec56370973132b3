"""A whole language model: its family, its decoder and, if it sees or hears, its tower."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Protocol

from zoo.configs.added import added
from zoo.configs.decoder import DecoderConfig
from zoo.errors import ConfigError

# The family of new decoders, which belong to no published one.
OWN_FAMILY = "zoo"


@dataclass(frozen=True)
class MediaTokens:
    """Ids of the placeholders that features replace, and of the pair of tokens around them."""

    image: int | None
    video: int | None = None
    start: int | None = None
    end: int | None = None
    audio: int | None = added(None)

    @property
    def placeholders(self) -> dict[str, int]:
        """For each kind of media that the model takes."""
        return {kind: token for kind in ("image", "video", "audio") if (token := getattr(self, kind)) is not None}


class EncoderConfig(Hashable, Protocol):
    """Any frozen dataclass that a `zoo.Encoder` takes."""

    @property
    def out_width(self) -> int: ...


@dataclass(frozen=True)
class ModelConfig:
    """`family` is the `model_type` of the family's published checkpoints. `vision` is any `EncoderConfig`."""

    family: str
    decoder: DecoderConfig
    vision: Any = None
    media_tokens: MediaTokens | None = None

    def __post_init__(self) -> None:
        if self.vision is None:
            return
        if self.media_tokens is None:
            raise ConfigError("a model with a vision tower needs media_tokens")
        if self.vision.out_width != self.decoder.width:
            raise ConfigError(
                f"the tower's features are {self.vision.out_width} wide (out_hidden_size), "
                f"but the decoder is {self.decoder.width} wide"
            )
