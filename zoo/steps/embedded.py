"""Embeddings in, hidden states out: the pure function under `forward_embeddings` and the decode sessions."""

from typing import Any

import jax
import jax.numpy as jnp

from zoo.configs.decoder import DecoderConfig
from zoo.inputs.batch import is_traced
from zoo.inputs.buckets import chunk_sizes, default_chunk, length_bucket
from zoo.layers.mesh import laid_out, mesh_of
from zoo.layers.rounding import bfloat16_rounding
from zoo.layers.weights import Params
from zoo.models import decoder
from zoo.models.cache import Cache
from zoo.models.offloaded import offloaded_experts
from zoo.models.programs import SHARED_PROGRAMS, ProgramCache, Programs, Shape
from zoo.steps.tokens import runs_as_one_graph


def forward(
    config: DecoderConfig,
    params: Params,
    embeddings: Any,
    valid: Any,
    cache: Cache | None,
    retained: ProgramCache,
    *,
    donate: bool,
    rounding: bool,
) -> tuple[jax.Array, Cache | None]:
    """Embeddings [batch, length, width] in the model's type -> the same after the final norm, and the cache.

    `params` are the decoder's. The tokens marked in `valid` [batch, length] take one position each.
    """
    batch, length, _ = embeddings.shape
    variant = rounding, cache and (cache.capacity, cache.dtype)
    # Under a caller's trace, the program is the caller's.
    traced = is_traced(embeddings, valid, cache and cache.lengths)

    def programs_for(size: int) -> Programs:
        return SHARED_PROGRAMS if traced else retained[Shape(batch, size, variant)]

    with bfloat16_rounding(rounding):
        if cache is not None and length == 1:
            if offloaded_experts(params):
                return _step(config, params, embeddings, valid, cache, donate=donate, programs=programs_for(1))
            one_graph = not traced and runs_as_one_graph(params)
            step = programs_for(1).jit(_step, static=(0,), donated=("cache",) * donate, one_graph=one_graph)
            return step(config, params, embeddings, valid, cache)
        chunk = length_bucket(length) if cache is None else default_chunk(batch)
        sizes = tuple(chunk_sizes(length, chunk))
        # Looked up once for each size, so that a small limit cannot evict programs in the middle of a call.
        programs = {size: programs_for(size) for size in dict.fromkeys(sizes)}
        last, pieces = programs[sizes[-1]], []
        chunks = last.jit(_split, static=(0,))(sizes, embeddings, valid, cache and cache.next_positions)
        for size, (x, positions, real) in zip(sizes, chunks, strict=True):
            hidden, cache, _ = decoder.forward(
                config, params, x, positions, real, cache, donate=donate, programs=programs[size]
            )
            pieces.append(hidden)
            # From here on the cache is our own.
            donate = cache is not None
        return last.jit(_join, static=(0,))(length, pieces), cache


def _step(
    config: DecoderConfig, params: Params, embeddings: jax.Array, valid: jax.Array, cache: Cache, **options: Any
) -> tuple[jax.Array, Cache | None]:
    positions = _positions(valid, cache.next_positions)
    hidden, cache, _ = decoder.forward(config, params, embeddings, positions, valid, cache, **options)  # type: ignore[assignment]
    return laid_out(hidden, mesh_of(params)), cache


def _positions(valid: jax.Array, first: jax.Array | None) -> jax.Array:
    """[3, batch, length], counting each row's real tokens from `first` [batch]."""
    counted = jnp.cumsum(valid, axis=1, dtype=jnp.int32) - 1
    return jnp.broadcast_to(counted if first is None else counted + first[:, None], (3, *valid.shape))


def _split(
    sizes: tuple[int, ...], embeddings: jax.Array, valid: jax.Array, first: jax.Array | None
) -> list[tuple[jax.Array, jax.Array, jax.Array]]:
    """Embeddings, positions and mask for each chunk. Only the last can be shorter, or padded."""
    padding = ((0, 0), (0, sum(sizes) - valid.shape[1]))
    embeddings, valid = jnp.pad(embeddings, (*padding, (0, 0))), jnp.pad(valid, padding)
    positions = _positions(valid, first)
    runs = [slice(index * sizes[0], index * sizes[0] + size) for index, size in enumerate(sizes)]
    return [(embeddings[:, run], positions[..., run], valid[:, run]) for run in runs]


def _join(length: int, pieces: list[jax.Array]) -> jax.Array:
    return laid_out(jnp.concatenate(pieces, axis=1)[:, :length], mesh_of(pieces))
