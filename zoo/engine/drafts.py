"""Guessing the next few tokens, and deciding when a round that checks the guesses is worth more than a plain step."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from zoo.configs.decoder import DecoderConfig, MoeConfig
from zoo.engine.settings import History
from zoo.layers.kernels.dispatch import on_cpu
from zoo.models.cache import reversible_length

NO_DRAFT = -1
# In a larger batch, a pass costs in proportion to its tokens.
_MOST_ROWS = 4
_SHORTEST_MATCH, _LONGEST_MATCH = 2, 8
# In plain steps: what a reply may lose on wrong drafts at once, and what each plain step adds to that.
FIRST_CREDIT, ALLOWANCE = {False: 0.0, "ngram": 1.0, "mtp": 4.0}, 0.02


class Drafting(NamedTuple):
    """A round checks `depth` drafts for each row, and takes as long as `cost` plain steps."""

    depth: int
    cost: float
    by_head: bool = False


def drafting_for(config: DecoderConfig, rows: int, by_head: bool = False) -> Drafting | None:
    """The costs are estimates and not the clock's, so that processes which share a mesh decide alike."""
    if rows > _MOST_ROWS:
        return None
    # Further tokens bring further experts to read. A CPU's costs, and 1.75 for an H200, are close to
    # measured ones. The others are guesses.
    if on_cpu():
        cost = 3.75 if config.routed else 2.0 if reversible_length(config) else 2.5
    else:
        cost = 1.5 if not config.routed else 1.75 if rows == 1 else 2.5
    if by_head:
        return Drafting(3, cost + 3 * _share_of_a_guess(config), by_head)
    return Drafting(7 if on_cpu() and rows == 1 and not config.routed else 3, cost)


def _share_of_a_guess(config: DecoderConfig) -> float:
    """Of the weights that a step reads, one guess reads those of about one layer and of the logits."""
    feed = config.blocks[-1].feed_forward
    layer = 4 * config.width + 3 * feed.width * (feed.top_k + 1 if isinstance(feed, MoeConfig) else 1)
    return (config.vocab_size + layer) / (config.vocab_size + len(config.blocks) * layer)


@jax.jit(static_argnums=1)
def look_up(history: History, count: int) -> jax.Array:
    """[batch, count]: what followed the last time that each row's final tokens came, by the longest match."""
    token_ids, last = history.token_ids, history.lengths[:, None] - 1
    columns = jnp.arange(token_ids.shape[1])
    padded = jnp.pad(token_ids, ((0, 0), (_LONGEST_MATCH, 0)), constant_values=NO_DRAFT)
    matching, matched = columns < last, jnp.zeros_like(token_ids)
    for start in range(_LONGEST_MATCH, 0, -1):
        earlier = padded[:, start : start + len(columns)]
        matching &= earlier == jnp.take_along_axis(earlier, last, axis=1, mode="clip")
        matched += matching
    longest = matched.max(axis=1, keepdims=True)
    end = jnp.where(matched == longest, columns, 0).max(axis=1, keepdims=True)
    # A match close behind is a cycle, which goes on past the last token.
    following = end + 1 + jnp.arange(count) % jnp.maximum(last - end, 1)
    return jnp.where(longest >= _SHORTEST_MATCH, jnp.take_along_axis(token_ids, following, 1, mode="clip"), NO_DRAFT)
