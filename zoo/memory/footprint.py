"""The device memory that a model needs besides its weights."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from zoo.configs.decoder import BlockConfig, DecoderConfig, MoeConfig
from zoo.layers import experts
from zoo.layers.block import Block
from zoo.layers.kernels.dispatch import tpu_kernels
from zoo.layers.mesh import AnyMesh
from zoo.layers.mixers.mixer import declared, mixer_class
from zoo.layers.weights import shape_of, weights_of
from zoo.models.cache import Cache, empty_cache, state_layout

# Float32 copies that XLA keeps of a projection's results, and of logits while sampling.
_RESULT_COPIES, _LOGIT_COPIES = 3, 8


def cache_layout(config: DecoderConfig, batch: int, capacity: int, dtype: jnp.dtype, mesh: AnyMesh | None) -> Cache:
    """A description of the cache that `empty_cache` would make."""
    cache = empty_cache.eval_shape(config, batch, capacity, dtype)
    if mesh is None:
        return cache
    layers = (state_layout(mixer, state, mesh) for mixer, state in zip(config.mixers, cache.layers, strict=True))
    shardings = dataclasses.replace(jax.tree.map(lambda _: NamedSharding(mesh, P()), cache), layers=tuple(layers))
    return jax.tree.map(lambda leaf, sharding: leaf.update(sharding=sharding), cache, shardings)


def device_bytes(tree: Any) -> int:
    """What one device holds of these arrays, or of these descriptions."""

    def share(leaf: Any) -> tuple[int, ...]:
        return leaf.sharding.shard_shape(leaf.shape) if getattr(leaf, "sharding", None) else leaf.shape

    return sum(math.prod(share(leaf)) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def cache_bytes(config: DecoderConfig, batch: int, capacity: int, dtype: jnp.dtype, mesh: AnyMesh | None = None) -> int:
    return device_bytes(cache_layout(config, batch, capacity, dtype, mesh))


def decoder_work(config: DecoderConfig, batch: int, chunk: int, capacity: int, dtype: jnp.dtype, widens: bool) -> int:
    """An estimate for prefilling `chunk` tokens in each row, and for sampling. `widens` is for quantised weights."""
    layers = (_layer_work(config, block, batch * chunk, capacity, dtype, widens) for block in set(config.blocks))
    head = config.head_rows * (4 * batch * _LOGIT_COPIES + widens * (batch > 1) * config.width * dtype.itemsize)
    return max((head, *layers))


def _layer_work(
    config: DecoderConfig, block: BlockConfig, tokens: int, capacity: int, dtype: jnp.dtype, widens: bool
) -> int:
    shapes = [shape_of(w) for w in weights_of(Block(block, config.width, config.norm)).values() if w.quantizable]
    results = 4 * tokens * sum(shape[0] for shape in shapes if len(shape) == 2) * _RESULT_COPIES
    mixing, feeding = declared(mixer_class(block.mixer), "work_bytes")(block.mixer, tokens, capacity, dtype), 0
    if isinstance(moe := block.feed_forward, MoeConfig):
        feeding = experts.work_bytes(moe, config.width, tokens, dtype)
    # XLA may widen all of a layer's projections at once. Only a TPU's kernel has a whole bank of experts widened.
    widest = sum(math.prod(shape[-2:]) for shape in shapes)
    if tpu_kernels(dtype):
        widest = max(widest, *map(math.prod, shapes))
    # The mixer's work space is free again when the experts run.
    return results + max(mixing, feeding) + widens * widest * dtype.itemsize
