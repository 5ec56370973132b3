"""Keeping the draft head's part of a cache in step with the decoder's, and guessing with it.

The head has no entry for a sequence's first token, which nothing precedes, so that of token i lies in slot i - 1.
"""

import jax
import jax.numpy as jnp

from zoo.configs.decoder import WithDraftHead
from zoo.layers.draft_head import DraftHead
from zoo.layers.mesh import by_rows, mesh_of
from zoo.layers.mixers.mixer import State
from zoo.layers.mixers.short_conv import next_tail
from zoo.layers.span import Span
from zoo.layers.weights import Params, bind
from zoo.models.cache import laid_out_state


def guess(
    config: WithDraftHead, params: Params, embeddings: jax.Array, earlier: jax.Array, span: Span, state: State
) -> tuple[jax.Array, State]:
    """As `DraftHead`, for a `span` of the decoder's that leaves out the first token."""
    head = bind(DraftHead, config.draft_block, config.width, config.norm, params=params["draft_head"])
    hidden, after = head(embeddings, earlier, span._replace(starts=jnp.maximum(span.starts - 1, 0)), state)
    return by_rows(hidden, mesh_of(params)), laid_out_state(config.draft_block.mixer, after, mesh_of(params))


def follow(
    config: WithDraftHead,
    params: Params,
    embeddings: jax.Array,
    hidden: jax.Array,
    span: Span,
    state: tuple[State, jax.Array],
) -> tuple[State, jax.Array]:
    """The head's two states after tokens with these embeddings and final hidden states, [batch, length, width].

    Its own results go unused, so the compiler keeps only what makes its keys and values.
    """
    (keys_and_values, last), (batch, length, _) = state, hidden.shape
    earlier = jnp.concatenate([last, hidden[:, :-1]], axis=1)
    skips = (span.starts == 0) & (span.counts > 0)
    index = jnp.arange(batch)[:, None], jnp.minimum(jnp.arange(length) + skips[:, None], length - 1)
    embeddings, earlier, rotation = jax.tree.map(lambda leaf: leaf[index], (embeddings, earlier, span.rotation))
    entries = Span(span.starts, span.counts - skips, rotation)
    _, keys_and_values = guess(config, params, embeddings, earlier, entries, keys_and_values)
    return keys_and_values, laid_out_state(config.mixers[-1], next_tail(hidden, last, span.counts), mesh_of(params))
