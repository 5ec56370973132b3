"""The host's half of an encoder: from an image, a video or a sound to its pieces, and to their place in a prompt."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from zoo.configs.model import ModelConfig
from zoo.errors import InputError
from zoo.inputs.messages import MediaKind
from zoo.inputs.prompt import Item, Piece, SeenMedia, Visual
from zoo.inputs.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True, eq=False)
class Clip:
    """Frames at the size the model sees, not yet normalised or cut into patches.

    Attributes:
        frames: uint8 [n, h, w, 3]. An image has one; a video's last is repeated to fill its temporal patch.
            A recording's are those of its spectrogram, float32 [n, mels].
        timestamps: float64 [n], seconds from the start of the video. None for an image.
        fps: Frames kept for each second of video. None for an image.
        name: What to call the source in messages.
        frame_count: The number of frames before any was repeated.
        overview: uint8 [h, w, 3], a small copy of a picture that is seen in tiles, if it is made from the original.
    """

    frames: np.ndarray = dataclasses.field(repr=False)
    timestamps: np.ndarray | None = dataclasses.field(repr=False)
    fps: float | None
    name: str
    frame_count: int
    overview: np.ndarray | None = dataclasses.field(default=None, repr=False)


class Preprocessor(abc.ABC):
    """Subclasses are frozen dataclasses, whose fields are their settings."""

    @abc.abstractmethod
    def load(self, kind: MediaKind, source: Any, options: Mapping[str, Any]) -> Clip:
        """At the size that the model sees. `options` have passed `check_options`."""

    @abc.abstractmethod
    def cut(self, config: ModelConfig, clip: Clip) -> list[Piece]:
        """What the encoder is called with, one at a time. Each new shape compiles it again."""

    @abc.abstractmethod
    def token_count(self, config: ModelConfig, clip: Clip) -> int:
        """Of all its pieces together."""

    def piece_tokens(self, config: ModelConfig, clip: Clip, pieces: Sequence[Piece]) -> list[int]:
        """Of each. By default they have equally many."""
        return [self.token_count(config, clip) // len(pieces)] * len(pieces)

    def layout(
        self, config: ModelConfig, clip: Clip, pieces: Sequence[Piece], tokenizer: Tokenizer | None
    ) -> list[Item]:
        """What takes the place of its placeholder. By default its tokens alone, at the positions of text."""
        tokens: Any = config.media_tokens
        return [Visual.in_a_row(tokens.image, pieces, self.token_count(config, clip))]

    def seen(self, config: ModelConfig, clip: Clip) -> SeenMedia:
        """What a reply says of it."""
        _, height, width, _ = clip.frames.shape
        return SeenMedia(clip.name, width, height, clip.frame_count, clip.fps, self.token_count(config, clip))

    def wrappers(self, config: ModelConfig, tokenizer: Tokenizer | None) -> tuple[set[int | None], set[int | None]]:
        """The tokens that some templates write before and after a placeholder, and that `layout` writes itself."""
        return set(), set()

    def check_options(self, kind: MediaKind, options: Mapping[str, Any]) -> None:
        if given := [name for name, value in options.items() if value is not None]:
            raise InputError(f"unknown {kind} option {given[0]!r}; this model has none")

    def accepts(self, clip: Clip) -> bool:
        """Whether a clip from an earlier conversation, perhaps with another model, can be cut."""
        return True

    def read(self, config: ModelConfig, files: Mapping[str, bytes]) -> "Preprocessor":
        """With the settings of a checkpoint's small files in place of its own."""
        return self

    def files(self) -> dict[str, bytes]:
        """Those from which `read` gets these settings."""
        return {}
