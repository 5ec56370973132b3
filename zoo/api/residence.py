"""What a model can tell about its memory and its offloaded experts."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from zoo.api.memory import Holding, MemoryPlan, Workload
from zoo.checkpoint.origin import Deferred
from zoo.configs.model import ModelConfig
from zoo.layers.weights import Params, Path, Replacement, leaves_of, nest
from zoo.models.offloaded import OffloadedExperts, offloaded_experts
from zoo.models.placing import mesh_of_params, replicated
from zoo.offload.cached import CacheCounts, CachedExperts
from zoo.offload.options import Offload


class KnowsItsMemory:
    """The part of `Model` that is about where its weights are."""

    config: ModelConfig
    params: Params
    dtype: jnp.dtype
    offload: Offload

    @property
    def mesh(self) -> Mesh | None:
        return mesh_of_params(self.params)

    def plan(self, *, context: int | None = None, batch: int = 1, pixels: int | None = None) -> MemoryPlan:
        """What `batch` rows of `context` tokens need, with pictures of at most `pixels`, against what is free now."""
        holding = Holding.of(self.config, self.dtype, self._layouts(), self.offload)
        return MemoryPlan.make(holding, Workload.of(self.config, context, batch, pixels), loaded=True)

    def expert_cache_counts(self) -> CacheCounts:
        """Hits and misses of each layer's expert cache since it was last cleared. Empty without `disk_experts`."""
        caches = self._expert_caches()
        return CacheCounts(*({i: getattr(cache, kind) for i, cache in caches.items()} for kind in ("hits", "misses")))

    def clear_expert_cache(self) -> None:
        """Empty the expert caches, and zero their counts."""
        for cache in self._expert_caches().values():
            cache.clear()

    def _expert_caches(self) -> dict[int, CachedExperts]:
        found = offloaded_experts(self.params.get("decoder", {}))
        return {index: experts for index, experts in found.items() if isinstance(experts, CachedExperts)}

    def _layouts(self) -> dict[Path, Any]:
        leaves = leaves_of(_with_offloaded(self.params, lambda experts: experts.layout))
        return {path: leaf for path, leaf in leaves if not isinstance(leaf, Replacement)}

    def _savable_params(self) -> Params:
        def deferred(experts: OffloadedExperts) -> Params:
            return {name: Deferred(one, functools.partial(experts.bank, name)) for name, one in experts.layout.items()}

        if (mesh := self.mesh) is None:
            return _with_offloaded(self.params, deferred)

        def gathered(path: Path, leaf: Any) -> Deferred:
            unpadded = functools.partial(self._unpadded, path)
            return Deferred(jax.eval_shape(unpadded, leaf), lambda: unpadded(jax.device_get(replicated(leaf, mesh))))

        return nest({path: gathered(path, leaf) for path, leaf in leaves_of(self.params)})

    def _unpadded(self, path: Path, leaf: Any) -> Any:
        """Without the empty experts that make a bank divide among the devices."""
        moe = self.config.decoder.routed_layers.get(int(path[2])) if path[4:-1] == ("experts",) else None
        return leaf[: moe.experts] if moe and not isinstance(leaf, Replacement) else leaf


def _with_offloaded(params: Params, change: Any) -> Params:
    def is_offloaded(node: Any) -> bool:
        return isinstance(node, OffloadedExperts)

    return jax.tree.map(lambda node: change(node) if is_offloaded(node) else node, params, is_leaf=is_offloaded)
