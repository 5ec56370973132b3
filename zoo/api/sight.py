"""A model's vision tower, used alone."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from zoo.configs.model import ModelConfig
from zoo.errors import InputError
from zoo.generation.checks import check_overflow
from zoo.inputs.messages import MediaPart
from zoo.inputs.processor import Processor, PromptOptions
from zoo.layers.weights import Params
from zoo.models import tower
from zoo.models.explicit import with_auto_axes
from zoo.models.tower import Patches


class SeesMedia:
    """The part of `Model` that needs no decoder. Options are the budgets of `ImageSettings` and `VideoSettings`."""

    config: ModelConfig
    params: Params
    dtype: jnp.dtype
    processor: Processor

    @with_auto_axes
    def encode_image(self, image: Any, **options: Any) -> jax.Array:
        """The features that the decoder would see, [tokens, decoder width], row by row."""
        return self._features(self.prepare_image(image, **options))

    @with_auto_axes
    def encode_video(self, video: Any, **options: Any) -> jax.Array:
        """As `encode_image` for each group of frames, [groups, tokens, decoder width]."""
        return jnp.stack([self._features(patches) for patches in self.prepare_video(video, **options)])

    def prepare_image(self, image: Any, **options: Any) -> Patches:
        return self._cut(MediaPart("image", image, options))[0]

    def prepare_video(self, video: Any, **options: Any) -> list[Patches]:
        return self._cut(MediaPart("video", video, options))

    @with_auto_axes
    def encode_image_fn(self, params: Params, patches: Patches) -> jax.Array:
        """The pure form of `encode_image`, from `prepare_image` or one group of `prepare_video`.

        Its shape depends only on the bucket: [bucket tokens, decoder width], the picture's tokens and then zeros.
        """
        if self.config.vision is None or "tower" not in params:
            raise InputError(f"this {self.config.family} model has no vision tower")
        return check_overflow(
            "image features", tower.encode(self.config.vision, params["tower"], patches)[0], self.dtype
        )

    def _cut(self, part: MediaPart) -> list[Patches]:
        return self.processor.cut(self.processor.load_clip(part, PromptOptions()))[0]

    def _features(self, patches: Patches) -> jax.Array:
        features = self.encode_image_fn(self.params, patches)
        return features[: len(features) * np.count_nonzero(patches.valid) // np.size(patches.valid)]
