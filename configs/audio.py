"""The speech encoder: convolutions over chunks of a spectrogram, and a transformer over windows of those chunks."""

from dataclasses import dataclass

from zoo.configs.vision import Activation, VisionConfig
from zoo.errors import ConfigError

CONVOLUTIONS = 3
_MOST_MELS, _MOST_WINDOW_FRAMES = 512, 2**15


def shortened(length: int) -> int:
    """After the convolutions, each of which halves it and rounds up."""
    return -(-length // 2**CONVOLUTIONS)


@dataclass(frozen=True)
class AudioConfig:
    """Each `chunk_frames` are convolved alone, in `channels`. The tokens of `window_chunks` chunks see each other."""

    depth: int
    width: int
    heads: int
    mlp_width: int
    out_width: int
    mels: int = 128
    channels: int = 480
    chunk_frames: int = 100
    window_chunks: int = 8
    activation: Activation = "gelu"

    def __post_init__(self) -> None:
        if self.mels > _MOST_MELS or not 0 < self.window_frames <= _MOST_WINDOW_FRAMES:
            raise ConfigError(
                f"the speech encoder has {self.mels:,} mel bins and windows (n_window_infer) of "
                f"{self.window_frames:,} frames; the limits are {_MOST_MELS} and 1 to {_MOST_WINDOW_FRAMES:,}"
            )
        if self.width % 2 or self.width < 4:
            raise ConfigError(f"the speech encoder's width (d_model) must be even and 4 or more, not {self.width}")
        _ = self.blocks

    @property
    def blocks(self) -> VisionConfig:
        """As the blocks, which are those of the vision towers, take it."""
        sizes = self.depth, self.width, self.heads, self.mlp_width, self.out_width
        return VisionConfig(*sizes, activation=self.activation, position_table=None, rope_theta=0, eps=1e-5)

    @property
    def window_frames(self) -> int:
        return self.chunk_frames * self.window_chunks

    def tokens(self, frames: int) -> int:
        chunks, rest = divmod(frames, self.chunk_frames)
        return chunks * shortened(self.chunk_frames) + shortened(rest)
