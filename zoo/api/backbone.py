"""A model's decoder, driven by embeddings."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from zoo.api.dtypes import resolve_dtype
from zoo.arguments import whole_number
from zoo.configs.model import ModelConfig
from zoo.errors import InputError
from zoo.generation import embedded
from zoo.generation.checks import as_vectors, check_cache, check_overflow, require_decoder
from zoo.generation.session import DecodeSession, SessionSetup
from zoo.inputs.batch import as_token_ids, check_token_ids, is_traced
from zoo.inputs.processor import check_context
from zoo.layers.weights import Params
from zoo.models import decoder
from zoo.models.cache import Cache
from zoo.models.explicit import with_auto_axes
from zoo.models.programs import ProgramCache


class TakesEmbeddings:
    """The part of `Model` that leaves making the inputs and choosing the tokens to the caller."""

    config: ModelConfig
    params: Params
    dtype: jnp.dtype
    programs: ProgramCache

    @property
    def lm_head_token_ids(self) -> tuple[int, ...] | None:
        """The token that each logit stands for, or None if the head covers the vocabulary in order."""
        return self.config.decoder.head_token_ids

    @with_auto_axes
    def token_embedding(self, params: Params, token_ids: Any) -> jax.Array:
        """Ids [...] -> their rows of the embedding, [..., width]."""
        require_decoder(params)
        token_ids = as_token_ids(token_ids)
        if not token_ids.size:
            raise InputError("token_embedding needs at least one token id")
        check_token_ids(token_ids, self.config.decoder.vocab_size)
        return decoder.embed(self.config.decoder, params["decoder"], token_ids)

    @with_auto_axes
    def forward_embeddings(
        self,
        params: Params,
        embeddings: Any,
        *,
        cache: Cache | None = None,
        valid: Any = None,
        donate: bool = False,
        round_bf16_activations: bool = False,
    ) -> tuple[jax.Array, Cache | None]:
        """[batch, length, width] -> the same after the final norm, and the cache with these positions appended.

        Args:
            cache: From `init_cache` or an earlier step. Without one, the pass starts from nothing and keeps nothing.
            valid: [batch, length], marking the real positions. Padding may lie anywhere; its results mean nothing.
            donate: Reuse the memory of the cache passed in, which may then not be used again.
            round_bf16_activations: In a float32 model, round activations to bfloat16's precision.
        """
        require_decoder(params)
        config, rounding = self.config.decoder, self._checked_rounding(round_bf16_activations)
        embeddings = as_vectors("embeddings", embeddings, ("batch", "length"), config.width, self.dtype)
        valid = _checked_mask(valid, embeddings.shape[:2])
        if cache is not None:
            check_cache(config, cache, valid)
        elif not is_traced(valid):
            check_context(valid.sum(axis=1).max(), config.context_length)
        hidden, cache = embedded.forward(
            config, params["decoder"], embeddings, valid, cache, self.programs, donate=donate, rounding=rounding
        )
        return check_overflow("hidden states", hidden, self.dtype, cache), cache

    @with_auto_axes
    def lm_head(self, params: Params, hidden: Any) -> jax.Array:
        """Hidden states [..., width] -> float32 logits [..., vocab], or one for each of `lm_head_token_ids`."""
        require_decoder(params)
        hidden = as_vectors("hidden states", hidden, None, self.config.decoder.width, self.dtype)
        return check_overflow("logits", decoder.head(self.config.decoder, params["decoder"], hidden), self.dtype)

    def create_decode_session(
        self,
        *,
        capacity: int = 2048,
        cache_dtype: DTypeLike | None = None,
        cache_buckets: Iterable[int] = (),
        round_bf16_activations: bool = False,
    ) -> DecodeSession:
        """An empty session for one sequence of at most `capacity` positions.

        Args:
            cache_dtype: The type of stored keys and values. By default the model's.
            cache_buckets: Smaller sizes that the cache passes through as it fills. Each compiles its own step.
            round_bf16_activations: As in `forward_embeddings`.
        """
        require_decoder(self.params)
        capacity = whole_number("capacity", capacity)
        if not isinstance(cache_buckets, Iterable):
            raise InputError(f"cache_buckets must be a list of sizes, not {cache_buckets!r}")
        sizes = {min(whole_number("each of cache_buckets", size), capacity) for size in cache_buckets}
        setup = SessionSetup(
            config=self.config.decoder,
            params=self.params["decoder"],
            programs=self.programs,
            dtype=self.dtype,
            cache_dtype=self.dtype if cache_dtype is None else resolve_dtype(cache_dtype),
            buckets=tuple(sorted({*sizes, capacity})),
            rounding=self._checked_rounding(round_bf16_activations),
        )
        return DecodeSession(setup)

    def _checked_rounding(self, wanted: bool) -> bool:
        if wanted and self.dtype != jnp.float32:
            raise InputError(f'round_bf16_activations needs a model with dtype="float32", not {self.dtype.name}')
        return bool(wanted)


def _checked_mask(valid: Any, shape: tuple[int, ...]) -> Any:
    if valid is None:
        return np.ones(shape, bool)
    valid = (jnp if is_traced(valid) else np).asarray(valid).astype(bool)
    if valid.shape != shape:
        raise InputError(f"the mask is {list(valid.shape)}, but the embeddings begin {list(shape)}")
    return valid
