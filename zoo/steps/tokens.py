"""Prefill, one decode step, and logits without a cache: pure functions of (config, params, cache, inputs)."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from zoo.configs.decoder import WithDraftHead
from zoo.configs.model import ModelConfig
from zoo.encoders.encoder import encode, encode_probed, tower_part
from zoo.inputs.batch import Inputs, is_traced
from zoo.inputs.buckets import chunk_sizes, default_chunk, length_bucket
from zoo.layers.kernels import mosaic
from zoo.layers.kernels.weight_runs import readable
from zoo.layers.mesh import mesh_of
from zoo.layers.quantized import Quantized
from zoo.layers.rope import text_rotation
from zoo.layers.span import Span
from zoo.layers.weights import Params
from zoo.models import decoder
from zoo.models.cache import Cache
from zoo.models.draft_head import guess
from zoo.models.offloaded import offloaded_experts
from zoo.models.probe import Probe, Recorded, Site, at_positions, joined
from zoo.models.programs import SHARED_PROGRAMS, WITHOUT_TRITON, Programs


class Prefill:
    """Appends inputs to a cache, in chunks of these `sizes`. `features(index)` may stand in for encoding a picture."""

    def __init__(
        self,
        config: ModelConfig,
        params: Params,
        cache: Cache,
        inputs: Inputs,
        sizes: Sequence[int],
        probe: Probe | None = None,
        *,
        features: Callable[[int], jax.Array] | None = None,
        programs: Programs = SHARED_PROGRAMS,
    ) -> None:
        self.cache, self._programs = cache, programs
        sizes = _around_pictures(sizes, inputs) if config.decoder.looks_ahead else sizes
        self._decoder, self._probe, self._advance = (config.decoder, params["decoder"]), probe, inputs.advance
        self._origins, self._left = _origins(cache.lengths, cache.position_offsets), len(sizes)
        self._chunks = _chunks(config, params, inputs, sizes, probe or {}, cache.lengths, features)
        self._last: Any = None
        self._recorded: Recorded = {}

    @property
    def done(self) -> bool:
        return not self._left

    def advance(self, *, donate: bool) -> jax.Array:
        """Runs the next chunk, and returns its hidden states [batch, size, width]."""
        embeddings, additions, valid, positions, in_tower = next(self._chunks)
        placed = embeddings, _shifted(positions, self._origins), valid
        result = decoder.forward(
            *self._decoder,
            *placed,
            self.cache,
            additions=additions,
            probe=self._probe,
            donate=donate,
            programs=self._programs,
        )
        assert result.cache is not None
        self.cache, self._recorded = result.cache, joined(self._recorded, in_tower | result.recorded)
        self._last, self._left = last_real(result.hidden, valid, self._last), self._left - 1
        return result.hidden

    def results(self) -> tuple[jax.Array, Cache, Recorded]:
        """Each row's last logits [batch, vocab], the cache, and what the probe recorded."""
        offsets = _offsets(self._origins, self._advance, self.cache.lengths)
        cache = dataclasses.replace(self.cache, position_offsets=offsets)
        return decoder.head(*self._decoder, self._last), cache, self._recorded


def prefill(
    config: ModelConfig, params: Params, cache: Cache, inputs: Inputs, *, chunk: int | None = None, donate: bool = False
) -> tuple[jax.Array, Cache]:
    """Append the inputs, `chunk` columns at a time. Returns each row's last logits [batch, vocab]."""
    sizes = chunk_sizes(inputs.token_ids.shape[1], chunk or default_chunk(cache.batch))
    passes = Prefill(config, params, cache, inputs, sizes)
    while not passes.done:
        passes.advance(donate=donate)
        # After the first chunk the cache is our own.
        donate = True
    return passes.results()[:2]


def decode_step(
    config: ModelConfig,
    params: Params,
    cache: Cache,
    token_ids: jax.Array,
    active: jax.Array | None = None,
    *,
    donate: bool = False,
) -> tuple[jax.Array, Cache]:
    """Append one token [batch] to each row, or to the `active` ones. Returns logits [batch, vocab]."""
    return probed_decode_step(config, params, cache, token_ids, active, {}, donate=donate)[:2]


def probed_decode_step(
    config: ModelConfig,
    params: Params,
    cache: Cache,
    token_ids: jax.Array,
    active: jax.Array | None,
    probe: Probe | None,
    *,
    donate: bool = False,
) -> tuple[jax.Array, Cache, Recorded]:
    """As `decode_step`. The probe records this token, [batch, 1, ...], whichever positions it names."""
    hidden, cache, recorded = _step_to_hidden(config, params, cache, token_ids, active, probe, donate=donate)
    return decoder.head(config.decoder, params["decoder"], hidden), cache, recorded


def _step_to_hidden(
    config: ModelConfig,
    params: Params,
    cache: Cache,
    token_ids: jax.Array,
    active: jax.Array | None = None,
    probe: Probe | None = None,
    *,
    donate: bool = False,
) -> tuple[jax.Array, Cache, Recorded]:
    probe = probe and at_positions(probe, cache.lengths[:, None])
    valid = jnp.ones(token_ids.shape, bool) if active is None else active
    positions = jnp.broadcast_to(cache.next_positions[:, None], (3, cache.batch, 1))
    embeddings = decoder.embed(config.decoder, params["decoder"], token_ids[:, None])
    result = decoder.forward(
        config.decoder, params["decoder"], embeddings, positions, valid[:, None], cache, probe=probe, donate=donate
    )
    assert result.cache is not None
    return result.hidden[:, 0], result.cache, result.recorded


def tentative_step(
    config: ModelConfig, params: Params, cache: Cache, token_ids: jax.Array, counts: jax.Array
) -> tuple[jax.Array, Callable[[jax.Array], Cache]]:
    """Logits [batch, length, vocab] after each of the first `counts` [batch] of these tokens [batch, length].

    The function gives the cache with as many of them appended as it is told [batch].
    """
    model, columns = (config.decoder, params["decoder"]), jnp.arange(token_ids.shape[1])
    positions = jnp.broadcast_to(cache.next_positions[:, None] + columns, (3, *token_ids.shape))
    inputs = [("embeddings", 0), *(("hidden", layer) for layer in range(len(config.decoder.blocks)))]
    probe = {key: Site((), {key[0]: None}) for key in inputs}
    embeddings = decoder.embed(*model, token_ids)
    hidden, after, recorded = decoder.forward(
        *model, embeddings, positions, columns < counts[:, None], cache, probe=probe
    )

    def commit(kept: jax.Array) -> Cache:
        assert after is not None
        streams = [recorded[key] for key in inputs]
        return decoder.taken_back(*model, streams, positions, columns < kept[:, None], cache, after)

    return decoder.head(*model, hidden), commit


def draft_step(
    config: ModelConfig, params: Params, cache: Cache, token_ids: jax.Array, active: jax.Array, count: int
) -> tuple[jax.Array, Cache]:
    """The draft head's guess at the `count` tokens [batch, count] after these [batch], which are not in the cache.

    The cache gains no token: what the head wrote of its guesses lies past each row's end.
    """
    assert isinstance(config.decoder, WithDraftHead)
    model, (*layers, state, last) = (config.decoder, params["decoder"]), cache.layers

    def one(carry: Any, ahead: jax.Array) -> tuple[Any, jax.Array]:
        latest, earlier, state = carry
        starts, positions = cache.lengths + ahead, jnp.tile(cache.next_positions[:, None] + ahead, (3, 1, 1))
        counts = (active & (starts < cache.capacity)).astype(jnp.int32)
        span = Span(starts, counts, text_rotation(config.decoder.rope, positions))
        hidden, state = guess(*model, decoder.embed(*model, latest[:, None]), earlier, span, state)
        latest = decoder.head(*model, hidden[:, 0]).argmax(axis=-1)
        return (latest, hidden, state), latest

    (_, _, state), drafts = jax.lax.scan(one, (token_ids, last, state), jnp.arange(count))
    return drafts.T, dataclasses.replace(cache, layers=(*layers, state, last))


def run_decode_step(
    config: ModelConfig, params: Params, cache: Cache, token_ids: jax.Array, *, donate: bool
) -> tuple[jax.Array, Cache]:
    """`decode_step` with all its layers in one program, unless the host has to step in for offloaded experts."""
    if offloaded_experts(params["decoder"]):
        return decode_step(config, params, cache, token_ids, donate=donate)
    one_graph = runs_as_one_graph(params["decoder"], cache.lengths, token_ids)
    step = SHARED_PROGRAMS.jit(_step_to_hidden, static=(0,), donated=("cache",) * donate, one_graph=one_graph)
    hidden, cache, _ = step(config, params, cache, token_ids)
    # Apart, since a CUDA graph is patched wherever it uses a buffer that has moved, as each step's logits have.
    return decoder.head(config.decoder, params["decoder"], hidden), cache


def runs_as_one_graph(params: Params, *operands: Any) -> bool:
    """Whether a step of this decoder is a program of our own, on one GPU whose kernels a CUDA graph can hold."""
    embedding = jax.tree.leaves(params["embedding"])
    if not mosaic.available(decoder.dtype_of_decoder(params)) or mesh_of(embedding) is not None:
        return False
    # A caller's `jit` may trace none of these operands.
    with jax.core.eval_context():
        untraced = get_opaque_trace_state()
    return get_opaque_trace_state() == untraced and not is_traced(embedding, operands)


def programs_for_passes(params: Params, *operands: Any) -> Programs:
    """Weights that our kernels cannot widen are widened in Triton's products. A mesh has not been timed without."""
    if not runs_as_one_graph(params, *operands):
        return SHARED_PROGRAMS
    # One layer stands for all, since each reply asks. Mixed files are kindest to the first and last ones.
    middle = params["blocks"][len(params["blocks"]) // 2]
    leaves = jax.tree.leaves(middle, is_leaf=lambda node: isinstance(node, Quantized))
    return WITHOUT_TRITON if all(readable(x) for x in leaves if isinstance(x, Quantized)) else SHARED_PROGRAMS


def forward(config: ModelConfig, params: Params, inputs: Inputs, probe: Probe | None = None) -> decoder.Forward:
    """One pass without a cache. Its results are padded to a bucket of lengths."""
    whole = [length_bucket(inputs.token_ids.shape[1])]
    embeddings, additions, valid, positions, in_tower = next(_chunks(config, params, inputs, whole, probe or {}))
    programs = programs_for_passes(params["decoder"], embeddings)
    placed = embeddings, positions, valid
    result = decoder.forward(
        config.decoder, params["decoder"], *placed, additions=additions, probe=probe, programs=programs
    )
    return result._replace(recorded=in_tower | result.recorded)


def logits(config: ModelConfig, params: Params, inputs: Inputs, columns: Any = None) -> jax.Array:
    """[batch, length, vocab], or only at `columns` [n] or [batch, n], which count from the end if negative."""
    batch, length = inputs.token_ids.shape
    hidden = forward(config, params, inputs).hidden
    if columns is not None:
        return decoder.head(config.decoder, params["decoder"], hidden[np.arange(batch)[:, None], columns % length])
    return decoder.head(config.decoder, params["decoder"], hidden)[:, :length]


def _around_pictures(sizes: Sequence[int], inputs: Inputs) -> list[int]:
    """With the chunks joined that would part a picture, whose tokens must see each other."""
    spans = [(picture.start, picture.tokens) for picture in inputs.pictures]
    if is_traced(spans):
        return [sum(sizes)]
    ends = [end for end in itertools.accumulate(sizes) if not any(0 < end - start < count for start, count in spans)]
    return [end - start for start, end in itertools.pairwise([0, *ends])]


def _chunks(
    config: ModelConfig,
    params: Params,
    inputs: Inputs,
    sizes: Sequence[int],
    probe: Probe,
    held: Any = 0,
    encoded: Callable[[int], jax.Array] | None = None,
) -> Iterator[tuple[jax.Array, list[jax.Array], Any, Any, Recorded]]:
    """For each run of columns: embeddings with the pictures in place, deepstack additions, mask and positions.

    Last comes what the probe recorded in the tower. `held` [batch] counts the tokens before the inputs.
    """
    (batch, length), probe = inputs.token_ids.shape, tower_part(probe)
    features: dict[int, jax.Array] = {}
    for start, size in zip(itertools.accumulate(sizes, initial=0), sizes, strict=False):
        token_ids, valid, positions = inputs.columns(start, size)
        streams = [decoder.embed(config.decoder, params["decoder"], token_ids)]
        recorded: Recorded = {}
        for index, (patches, row, first, count) in enumerate(inputs.pictures):
            if not is_traced(first, count) and not start - count < first < start + size:
                features.pop(index, None)
                continue
            if index not in features and probe:
                starts = held + jnp.sum(inputs.valid & (jnp.arange(length) < first), axis=1)
                counts = jnp.where(jnp.arange(batch) == row, count, 0)
                features[index], seen = encode_probed(config.vision, params["tower"], patches, probe, starts, counts)
                recorded = joined(recorded, seen)
            elif index not in features:
                features[index] = encoded(index) if encoded else encode(config.vision, params["tower"], patches)
            streams = decoder.with_features(streams, features[index], row, first - start, count)
        yield streams[0], streams[1:], valid, positions, recorded


@jax.jit
def last_real(hidden: jax.Array, valid: jax.Array, earlier: jax.Array | None) -> jax.Array:
    """[batch, length, width] -> [batch, width]. A row of padding keeps what it had `earlier`."""
    column = jnp.max(jnp.where(valid, jnp.arange(valid.shape[1]), 0), axis=1)
    last = hidden[jnp.arange(len(hidden)), column]
    return last if earlier is None else jnp.where(valid.any(axis=1, keepdims=True), last, earlier)


_origins = jax.jit(jnp.add)
_shifted = jax.jit(lambda positions, origins: positions + origins[:, None])
_offsets = jax.jit(lambda origins, advance, lengths: origins + advance - lengths)
