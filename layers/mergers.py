"""Each joins the squares of neighbouring patches into tokens: [patches, width] -> [tokens, out width]."""

import jax
import jax.numpy as jnp

from zoo.configs.decoder import MlpConfig
from zoo.configs.vision import VisionConfig
from zoo.layers.linear import Linear
from zoo.layers.mlp import ACTIVATIONS, GatedMlp, Mlp
from zoo.layers.norms import LayerNorm, through, unit_rms
from zoo.layers.vision_block import tower_norm
from zoo.layers.weights import Layer, ones, weight, zeros


class Merger(Layer):
    def __init__(self, config: VisionConfig, *, norm_joined: bool = False) -> None:
        self.norm_width = config.merged_width if norm_joined or config.merger_norm == "joined" else config.width
        self.merged_width, hidden = config.merged_width, config.merger_width or config.merged_width
        self.norm = None if config.merger_norm == "none" else tower_norm(config, self.norm_width, config.merger_eps)
        self.mlp = Mlp(config.merged_width, hidden, config.out_width, "gelu", config.merger_bias)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.mlp(through(self.norm, x.reshape(-1, self.norm_width)).reshape(-1, self.merged_width))


class GatedMerger(Layer):
    def __init__(self, config: VisionConfig) -> None:
        self.merged_width, width = config.merged_width, config.out_width
        self.join = Linear(config.merged_width, width, ("embed", None), bias=True)
        self.projection = Linear(width, width, ("embed", None))
        self.norm = LayerNorm(width, config.merger_eps)
        self.mlp = GatedMlp(MlpConfig(config.merger_width or width), width)

    def __call__(self, x: jax.Array) -> jax.Array:
        normed = self.norm(self.projection(self.join(x.reshape(-1, self.merged_width))))
        return self.mlp(ACTIVATIONS["gelu"](normed.astype(jnp.float32)).astype(x.dtype))


class PoolingMerger(Layer):
    def __init__(self, config: VisionConfig) -> None:
        self.config = config
        self.mean = weight((config.width,), (None,), zeros, precise=True) if config.standardize else None
        self.gain = weight((config.width,), (None,), ones, precise=True) if config.standardize else None
        self.projection = Linear(config.width, config.out_width, ("embed", None))

    def __call__(self, x: jax.Array) -> jax.Array:
        config = self.config
        pooled = x.reshape(-1, config.patches_per_token, config.width).mean(axis=1, dtype=jnp.float32)
        pooled *= config.width**0.5
        if self.mean is not None and self.gain is not None:
            pooled = (pooled - self.mean[...]) * self.gain[...]
        return self.projection(unit_rms(pooled, config.eps).astype(x.dtype))


MERGERS = {"mlp": Merger, "gated": GatedMerger, "pooled": PoolingMerger}
