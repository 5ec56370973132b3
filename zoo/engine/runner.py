"""A model's weights, and how the engine's programs run on them, which depends on the device and on the experts."""

import contextlib
import dataclasses
import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from zoo.compiling import Wait, compile_ahead
from zoo.configs.model import ModelConfig
from zoo.engine import loop
from zoo.inputs.tokenizer import Tokenizer
from zoo.layers.kernels import mailbox
from zoo.layers.weights import Params
from zoo.models.cache import Cache, empty_cache
from zoo.models.decoder import dtype_of_decoder
from zoo.models.offloaded import BorrowedExperts, offloaded_experts, with_experts_by_layer
from zoo.models.placing import mesh_of_params
from zoo.models.programs import SHARED_PROGRAMS, Programs
from zoo.steps.tokens import programs_for_passes, runs_as_one_graph


@dataclasses.dataclass(frozen=True, eq=False)
class Runner:
    """A cache that is passed to `burst` is consumed."""

    config: ModelConfig
    params: Params
    tokenizer: Tokenizer | None

    @functools.cached_property
    def dtype(self) -> jnp.dtype:
        return dtype_of_decoder(self.params["decoder"])

    @functools.cached_property
    def mesh(self) -> Mesh | None:
        return mesh_of_params(self.params["decoder"]["embedding"])

    @property
    def spans_processes(self) -> bool:
        """Each process must then make the same calls, so no clock and no entropy of its own may steer it."""
        return self.mesh is not None and self.mesh.is_multi_process

    @property
    def offloads(self) -> bool:
        return bool(self._offloaded)

    @functools.cached_property
    def needs_host(self) -> bool:
        """Whether the host has a part in every step, so that there can be no burst."""
        return not all(experts.server for experts in self._offloaded.values())

    @property
    def can_ask_host(self) -> bool:
        """Whether a running burst can."""
        return self.mesh is None and not self._offloaded and mailbox.available(self.dtype)

    @functools.cached_property
    def prefill_programs(self) -> Programs:
        return programs_for_passes(self.params["decoder"])

    def of_first_process(self, values: np.ndarray) -> np.ndarray:
        return multihost_utils.broadcast_one_to_all(values) if self.spans_processes else values

    def of_each_process(self, values: np.ndarray) -> np.ndarray:
        """[...] -> [processes, ...]"""
        return multihost_utils.process_allgather(values) if self.spans_processes else values[None]

    def empty_cache(self, batch: int, capacity: int) -> Cache:
        return empty_cache(self.config.decoder, batch, capacity, self.dtype, None, self.mesh)

    def burst(self, variant: loop.Variant, cache: Cache, *arguments: Any) -> tuple[Cache, loop.Choice]:
        """As `loop.burst`."""
        if not self._offloaded:
            return self._burst(self.config, variant, self.params, cache, *arguments)
        servers = {index: experts.server for index, experts in self._offloaded.items()}
        # Taken out, since a compiled program would keep them alive.
        params = with_experts_by_layer(self.params, dict.fromkeys(servers))
        with contextlib.ExitStack() as stack:
            lent = {index: stack.enter_context(experts.lent()) for index, experts in self._offloaded.items()}
            contents = {index: one.contents for index, one in lent.items()}
            contents, results = _burst_with_caches(self.config, variant, params, servers, contents, cache, *arguments)
            for index, one in lent.items():
                one.contents = contents[index]
        return results

    def is_new(self, *key: Hashable) -> bool:
        """Whether this is the first that is asked of these programs, for a model like this one."""
        return SHARED_PROGRAMS.is_new(self.config, self.dtype, self.mesh, self.prefill_programs, *key)

    def compile_burst(
        self, variant: loop.Variant, cache: Cache, controls: loop.Controls, *arguments: Any
    ) -> list[Wait]:
        """Starts on the program for such a call."""
        if self._offloaded or not self.is_new(
            "burst", variant, cache.batch, cache.capacity, controls.permitted is None
        ):
            return []
        return [compile_ahead(self._burst, self.config, variant, self.params, cache, controls, *arguments)]

    @functools.cached_property
    def _offloaded(self) -> dict[int, Any]:
        return offloaded_experts(self.params["decoder"])

    @property
    def _burst(self) -> Any:
        one_graph = runs_as_one_graph(self.params["decoder"])
        return SHARED_PROGRAMS.jit(loop.burst, static=(0, 1), donated=("cache",), one_graph=one_graph)


@jax.jit(static_argnums=(0, 1), donate_argnames=("contents", "cache"))
def _burst_with_caches(
    config: ModelConfig,
    variant: loop.Variant,
    params: Params,
    servers: dict[int, Any],
    contents: dict[int, Any],
    cache: Cache,
    *arguments: Any,
) -> Any:
    borrowed = {index: BorrowedExperts(server, contents[index]) for index, server in servers.items()}
    results = loop.burst(config, variant, with_experts_by_layer(params, borrowed), cache, *arguments)
    return {index: experts.contents() for index, experts in borrowed.items()}, results
