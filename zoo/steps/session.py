"""One sequence that is fed embeddings, and remembers them."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from zoo.configs.decoder import DecoderConfig
from zoo.errors import CapacityError, InputError
from zoo.inputs.batch import is_traced
from zoo.inputs.processor import check_context
from zoo.layers.weights import Params
from zoo.models.cache import Cache, empty_cache
from zoo.models.explicit import with_auto_axes
from zoo.models.offloaded import offloaded_experts
from zoo.models.placing import mesh_of_params
from zoo.models.programs import ProgramCache
from zoo.steps import embedded
from zoo.steps.checks import as_vectors, check_overflow


@dataclasses.dataclass(frozen=True, eq=False)
class SessionSetup:
    """What a session and its forks share. `params` are the decoder's, and `buckets` ascend to the capacity."""

    config: DecoderConfig
    params: Params
    programs: ProgramCache
    dtype: jnp.dtype
    cache_dtype: jnp.dtype
    buckets: tuple[int, ...]
    rounding: bool


class DecodeSession:
    """Made by `Model.create_decode_session`. A call that is refused leaves it as it was.

    Sessions are independent of one another. Each serves one thread at a time, outside any `jit`.
    """

    def __init__(self, setup: SessionSetup) -> None:
        self._setup = setup
        self._cache: Cache | None = None
        # Counted on the host, so that a step need not wait for the one before it.
        self._steps = 0

    @property
    def capacity(self) -> int:
        return self._setup.buckets[-1]

    def valid_steps(self) -> int:
        """The positions consumed so far."""
        return self._steps

    def reset(self, invalidate_experts: bool = False) -> None:
        """Forget every position, and free the cache. `invalidate_experts` also empties the model's expert caches."""
        self._cache, self._steps = None, 0
        for experts in offloaded_experts(self._setup.params).values() if invalidate_experts else ():
            experts.clear()

    @with_auto_axes
    def fork(self) -> "DecodeSession":
        """A session that goes on from the same positions, with its own copy of the cache."""
        twin = DecodeSession(self._setup)
        twin._cache, twin._steps = jax.tree.map(jnp.copy, self._cache), self._steps
        return twin

    @with_auto_axes
    def prefill_embeddings(self, embeddings: Any, *, append: bool = False) -> jax.Array:
        """[steps, width] -> the same after the final norm. They replace what the session holds, unless `append`."""
        embeddings = as_vectors(
            "embeddings", embeddings, ("steps",), self._setup.config.embedding_width, self._setup.dtype
        )
        cache, held = (self._cache, self._steps) if append else (None, 0)
        # Only a new cache is donated, so that an interrupted prefill loses nothing.
        return self._advance(embeddings[None], cache, held, donate=cache is None)[0]

    @with_auto_axes
    def run_embedding_step(self, embedding: Any) -> jax.Array:
        """Append one embedding [width]. Returns its hidden state [width], after the final norm."""
        setup = self._setup
        embedding = as_vectors("embedding", embedding, (), setup.config.embedding_width, setup.dtype)
        # An overflow shows only after the step, and the old cache has to outlive it.
        may_overflow = jnp.float16 in (setup.dtype, setup.cache_dtype)
        # With offloaded experts the host runs the step, which can then be interrupted halfway.
        donate = not may_overflow and not offloaded_experts(setup.params)
        return self._advance(embedding.reshape(1, 1, -1), self._cache, self._steps, donate=donate).reshape(-1)

    def __copy__(self) -> "DecodeSession":
        return self.fork()

    def __repr__(self) -> str:
        return f"DecodeSession({self._steps} of {self.capacity} steps)"

    def _advance(self, embeddings: Any, cache: Cache | None, held: int, *, donate: bool) -> jax.Array:
        setup, added = self._setup, embeddings.shape[1]
        if held + added > self.capacity:
            raise CapacityError(
                f"{held} steps and {added} more exceed the session's capacity of {self.capacity}; "
                "reset it, or create one with a larger capacity"
            )
        check_context(held + added, setup.config.context_length)
        size = next(size for size in setup.buckets if size >= held + added)
        if cache is None:
            cache = empty_cache(setup.config, 1, size, setup.dtype, setup.cache_dtype, mesh_of_params(setup.params))
        cache, valid = cache.grown(size), np.ones((1, added), bool)
        hidden, cache = embedded.forward(
            setup.config, setup.params, embeddings, valid, cache, setup.programs, donate=donate, rounding=setup.rounding
        )
        if is_traced(hidden):
            raise InputError("a session keeps state, so it cannot be traced; use forward_embeddings with a cache")
        check_overflow("hidden states", hidden, setup.dtype, cache)
        self._cache, self._steps = cache, held + added
        return hidden
