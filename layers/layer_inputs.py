"""Gemma's per-layer embeddings: an input for each layer, made from the token and from the first layer's input."""

import jax
import jax.numpy as jnp

from zoo.configs.decoder import Gating, LayerInputsConfig, NormConfig
from zoo.layers.gating import swiglu
from zoo.layers.linear import Embedding, Linear
from zoo.layers.norms import RmsNorm, through
from zoo.layers.weights import Layer


class LayerInputs(Layer):
    def __init__(self, config: LayerInputsConfig, layers: int, width: int, norm: NormConfig) -> None:
        self.config = config
        self.embedding = Embedding(config.vocab_size, layers * config.width)
        self.projection = Linear(width, layers * config.width, ("mlp", "embed"))
        self.norm = RmsNorm(config.width, norm)

    def look_up(self, token_ids: jax.Array) -> jax.Array:
        """[...] -> [..., layers * input width]"""
        is_media = jnp.isin(token_ids, jnp.array(self.config.media_tokens, jnp.int32))
        return self.embedding(jnp.where(is_media, self.config.blank_token, token_ids)) * self.config.width**0.5

    def __call__(self, x: jax.Array, looked_up: jax.Array) -> list[jax.Array]:
        """From the first layer's input [..., width] -> [..., input width] for each layer."""
        shape = *x.shape[:-1], -1, self.config.width
        projected = through(self.norm, (self.projection(x) * x.shape[-1] ** -0.5).reshape(shape))
        return list(jnp.unstack((projected + looked_up.reshape(shape)) * 2**-0.5, axis=-2))


class InputGate(Layer):
    def __init__(self, width: int, input_width: int, norm: NormConfig) -> None:
        self.gate = Linear(width, input_width, ("mlp", "embed"))
        self.out = Linear(input_width, width, ("embed", "mlp"))
        self.norm = RmsNorm(width, norm)

    def __call__(self, x: jax.Array, own_input: jax.Array) -> jax.Array:
        """What the layer's own input adds to the stream [..., width]."""
        return through(self.norm, self.out(swiglu(self.gate(x), own_input, Gating("gelu_tanh"))))
