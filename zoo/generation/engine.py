"""What generating needs from a model."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from zoo.configs.model import ModelConfig
from zoo.generation import loop, steps
from zoo.generation.bursts import burst_for
from zoo.generation.settings import Settings
from zoo.inputs.batch import Inputs
from zoo.inputs.buckets import capacity_bucket, power_of_two
from zoo.inputs.prompt import Prompt
from zoo.inputs.tokenizer import Tokenizer
from zoo.layers.weights import Params
from zoo.models.cache import Cache, empty_cache
from zoo.models.decoder import dtype_of_decoder
from zoo.models.placing import mesh_of_params
from zoo.models.probe import Probe, Recorded

# Plain attention reads the whole cache, so room for a very long reply is added only once it is needed.
RESERVED_TOKENS = 2048


@dataclasses.dataclass(frozen=True, eq=False)
class Engine:
    """A cache that is passed to a method is consumed."""

    config: ModelConfig
    params: Params
    tokenizer: Tokenizer | None

    @property
    def dtype(self) -> jnp.dtype:
        return dtype_of_decoder(self.params["decoder"])

    @property
    def mesh(self) -> Mesh | None:
        return mesh_of_params(self.params)

    @property
    def spans_processes(self) -> bool:
        """Each process must then make the same calls, so no clock and no entropy of its own may steer it."""
        return self.mesh is not None and self.mesh.is_multi_process

    def shared_keys(self, keys: np.ndarray) -> np.ndarray:
        return multihost_utils.broadcast_one_to_all(keys) if self.spans_processes else keys

    def empty_cache(self, batch: int, capacity: int) -> Cache:
        return empty_cache(self.config.decoder, batch, capacity, self.dtype, None, self.mesh)

    def cache_for(self, prompts: Sequence[Prompt], settings: Settings, reused: Cache | None = None) -> Cache:
        capacity = capacity_bucket(max(map(len, prompts)) + min(settings.max_new_tokens, RESERVED_TOKENS))
        if reused is not None:
            return reused.grown(max(capacity, reused.capacity))
        return self.empty_cache(power_of_two(len(prompts)), capacity)

    def prefill(self, cache: Cache, prompts: Sequence[Prompt]) -> tuple[jax.Array, Cache]:
        return self.probed_prefill(cache, prompts, {})[:2]

    def probed_prefill(
        self, cache: Cache, prompts: Sequence[Prompt], probe: Probe
    ) -> tuple[jax.Array, Cache, Recorded]:
        inputs = Inputs.from_prompts([*prompts, *[None] * (cache.batch - len(prompts))])
        return steps.probed_prefill(self.config, self.params, cache, inputs, probe, donate=True)

    def burst(
        self, variant: loop.Variant, controls: loop.Controls, cache: Cache, rows: loop.Rows, steps: int
    ) -> tuple[Cache, loop.Rows, loop.Choice]:
        """As `loop.burst`."""
        return burst_for(self.config, variant, self.params)(controls, cache, rows, steps)
