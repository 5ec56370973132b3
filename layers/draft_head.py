"""The multi-token-prediction head: one more layer, which guesses the token after next."""

import jax
import jax.numpy as jnp

from zoo.configs.decoder import BlockConfig, NormConfig
from zoo.layers.block import Block
from zoo.layers.linear import Linear
from zoo.layers.mixers.mixer import State
from zoo.layers.norms import RmsNorm
from zoo.layers.span import Span
from zoo.layers.weights import Layer


class DraftHead(Layer):
    def __init__(self, config: BlockConfig, width: int, norm: NormConfig) -> None:
        self.embedding_norm = RmsNorm(width, norm)
        self.hidden_norm = RmsNorm(width, norm)
        self.merge = Linear(2 * width, width, ("embed", None))
        self.block = Block(config, width, norm)
        self.norm = RmsNorm(width, norm)

    def __call__(
        self, embeddings: jax.Array, earlier: jax.Array, span: Span | None = None, state: State | None = None
    ) -> tuple[jax.Array, State | None]:
        """A guess at each token's final hidden state, from its embedding and the `earlier` token's hidden state.

        All are [batch, length, width].
        """
        x = self.merge(jnp.concatenate([self.embedding_norm(embeddings), self.hidden_norm(earlier)], axis=-1))
        x, state, _ = self.block(x, span, state)
        return self.norm(x), state
