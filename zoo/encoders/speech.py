"""The speech encoder. One call hears one window of a recording, so every length shares one program."""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from zoo.configs.audio import CONVOLUTIONS, AudioConfig, shortened
from zoo.configs.media import checked_options
from zoo.configs.model import ModelConfig
from zoo.configs.processor_files import IMAGE_FILE, find_section
from zoo.encoders.encoder import Encoder, Watchers
from zoo.inputs.audio import RATE, SPAN, read_audio
from zoo.inputs.messages import MediaKind
from zoo.inputs.preprocessor import Clip, Preprocessor
from zoo.inputs.prompt import Item, SeenMedia, Visual
from zoo.inputs.spectrogram import FRAME, HOP, log_mel
from zoo.inputs.tokenizer import Tokenizer
from zoo.layers.conv import Conv
from zoo.layers.linear import Linear
from zoo.layers.mlp import ACTIVATIONS, Mlp
from zoo.layers.norms import LayerNorm
from zoo.layers.vision_block import VisionBlock, run_block, work_bytes
from zoo.layers.weights import held_dtype


class Window(NamedTuple):
    frames: ArrayLike  # [chunks, frames, mels], with zeros after the recording's end
    tokens: ArrayLike  # How many are real


class SpeechEncoder(Encoder, config=AudioConfig, kind="speech"):
    def __init__(self, config: AudioConfig) -> None:
        self.config, width, channels = config, config.width, config.channels
        inputs = [1] + [channels] * (CONVOLUTIONS - 1)
        self.convolutions = nnx.List([Conv(count, channels, stride=2, padding=1) for count in inputs])
        self.embedding = Linear(channels * shortened(config.mels), width, ("embed", None))
        self.blocks = nnx.List([VisionBlock(config.blocks) for _ in range(config.depth)])
        self.norm = LayerNorm(width, config.blocks.eps)
        self.projector = Mlp(width, width, config.out_width, config.activation)

    def __call__(self, window: Window, watchers: Watchers | None = None) -> jax.Array:
        x = jnp.asarray(window.frames, held_dtype(self.embedding)).swapaxes(1, 2)[..., None]
        for convolution in self.convolutions:
            x = ACTIVATIONS["gelu"](convolution(x).astype(jnp.float32)).astype(x.dtype)
        chunks, _, steps, _ = x.shape
        x = self.embedding(x.transpose(0, 2, 3, 1).reshape(chunks, steps, -1))
        # Positions start again in each chunk.
        x = (x + _sinusoids(steps, self.config.width).astype(x.dtype)).reshape(chunks * steps, -1)
        valid = jnp.arange(len(x)) < window.tokens
        for index, block in enumerate(self.blocks):
            x = run_block(block, x, None, valid, None, True)
            x = watchers[index](x) if watchers and index in watchers else x
        return jnp.where(valid[:, None], self.projector(self.norm(x)), 0)[None]

    @staticmethod
    def preprocessor(config: ModelConfig) -> "Hearing":
        return Hearing(config.vision.mels, config.vision.chunk_frames)

    @staticmethod
    def value_shapes(config: AudioConfig) -> dict[str, dict[int, tuple[int, ...]]]:
        return {"tower_hidden": dict.fromkeys(range(config.depth), (config.width,))}

    @staticmethod
    def work_bytes(config: AudioConfig, pixels: int) -> int:
        """Three float32 copies of the first convolution's results, which keep a quarter of the cells."""
        convolved = 3 * config.window_frames * config.mels * config.channels
        return convolved + work_bytes(config.blocks, config.tokens(config.window_frames))


def _sinusoids(steps: int, width: int) -> np.ndarray:
    angles = np.arange(steps)[:, None] * np.geomspace(1, 1e-4, width // 2)
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=1)


@dataclasses.dataclass(frozen=True)
class Hearing(Preprocessor):
    """A clip's frames are those of its spectrogram. Silence lengthens a recording to `min_samples`."""

    mels: int
    chunk_frames: int
    min_samples: int = 8000

    def load(self, kind: MediaKind, source: Any, options: Mapping[str, Any]) -> Clip:
        audio = read_audio(source, **options)
        frames = log_mel(np.pad(audio.samples, (0, max(self.min_samples - len(audio.samples), 0))), self.mels)
        return Clip(frames, None, RATE / HOP, audio.name, len(frames))

    def cut(self, config: ModelConfig, clip: Clip) -> list[Window]:
        size = config.vision.window_frames
        frames = np.pad(clip.frames, [(0, -clip.frame_count % size), (0, 0)])
        windows = frames.reshape(-1, config.vision.window_chunks, self.chunk_frames, self.mels)
        return list(map(Window, windows, np.array(self.piece_tokens(config, clip, ()), np.int32)))

    def token_count(self, config: ModelConfig, clip: Clip) -> int:
        return config.vision.tokens(clip.frame_count)

    def piece_tokens(self, config: ModelConfig, clip: Clip, pieces: Sequence[Window]) -> list[int]:
        size = config.vision.window_frames
        return [config.vision.tokens(min(left, size)) for left in range(clip.frame_count, 0, -size)]

    def layout(
        self, config: ModelConfig, clip: Clip, pieces: Sequence[Window], tokenizer: Tokenizer | None
    ) -> list[Item]:
        tokens: Any = config.media_tokens
        counts = self.piece_tokens(config, clip, pieces)
        return [Visual.in_a_row(tokens.audio, [piece], count) for piece, count in zip(pieces, counts, strict=True)]

    def seen(self, config: ModelConfig, clip: Clip) -> SeenMedia:
        count = clip.frame_count
        return SeenMedia(clip.name, 0, 0, count, clip.fps, self.token_count(config, clip), count * HOP / RATE)

    def check_options(self, kind: MediaKind, options: Mapping[str, Any]) -> None:
        if kind != "audio":
            super().check_options(kind, options)
        else:
            checked_options(kind, options, SPAN)

    def accepts(self, clip: Clip) -> bool:
        return clip.frames.shape[1:] == (self.mels,)

    def read(self, config: ModelConfig, files: Mapping[str, bytes]) -> "Hearing":
        if (fields := find_section(files, "feature_extractor", IMAGE_FILE)) is None:
            return self
        fields.expect(**self._fixed(), dither=0, padding_value=0, padding_side="right")
        shortest = fields.integer("min_length", self.min_samples, minimum=0, maximum=60 * RATE)
        return dataclasses.replace(self, min_samples=max(shortest, math.ceil(FRAME / HOP) * HOP))

    def files(self) -> dict[str, bytes]:
        names = {"processor_class": "Qwen3ASRProcessor", "feature_extractor_type": "Qwen3ASRFeatureExtractor"}
        return {IMAGE_FILE: json.dumps(names | self._fixed() | {"min_length": self.min_samples}, indent=2).encode()}

    def _fixed(self) -> dict[str, int]:
        sizes = {"feature_size": self.mels, "n_window": self.chunk_frames // 2}
        return sizes | {"sampling_rate": RATE, "n_fft": FRAME, "hop_length": HOP}
