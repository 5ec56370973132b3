"""The memory plan: what a model will need for a workload, against what the allocator has."""

import contextlib
import dataclasses
import pathlib
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import psutil

from zoo.arguments import whole_number
from zoo.configs.model import ModelConfig
from zoo.display import byte_size
from zoo.encoders.encoder import encoder_class
from zoo.inputs.buckets import capacity_bucket, default_chunk, length_bucket, power_of_two
from zoo.layers.kernels.dispatch import on_cpu, target_device
from zoo.layers.mesh import AnyMesh, mesh_of
from zoo.layers.quantized import formats_in
from zoo.layers.weights import Path
from zoo.memory import footprint
from zoo.memory.offload.options import Offload
from zoo.models.cache import copied_by_loop

_DEFAULT_CONTEXT, _DEFAULT_PIXELS, _MOST_ROWS = 2048, 1024**2, 1024
# For the libraries' own work spaces and for tuning kernels, which XLA does in the same pool.
_ACCELERATOR_RESERVE = 2**29


@dataclasses.dataclass(frozen=True)
class Workload:
    """`batch` rows of `context` tokens each, prompt and reply together, with pictures of at most `pixels`."""

    context: int
    batch: int
    pixels: int

    @classmethod
    def of(
        cls, config: ModelConfig, context: int | None = None, batch: int = 1, pixels: int | None = None
    ) -> "Workload":
        context = min(_DEFAULT_CONTEXT, config.decoder.context_length) if context is None else context
        sizes = {"context": context, "batch": batch, "pixels": _DEFAULT_PIXELS if pixels is None else pixels}
        return cls(**{name: whole_number(name, size) for name, size in sizes.items()})


@dataclasses.dataclass(frozen=True)
class WeightSizes:
    """The bytes of a model's weights in each place, and which of its parts it has."""

    config: ModelConfig
    dtype: jnp.dtype
    device: int
    host: int
    pinned: int
    disk: int
    parts: frozenset[str | int]
    quantized: bool
    mesh: AnyMesh | None

    @classmethod
    def of(cls, config: ModelConfig, dtype: jnp.dtype, layouts: Mapping[Path, Any], offload: Offload) -> "WeightSizes":
        device = host = pinned = disk = 0
        for path, described in layouts.items():
            size, home = (
                footprint.device_bytes(described),
                offload.home_of(int(path[2])) if "experts" in path else "device",
            )
            if home == "cache":
                moe: Any = config.decoder.blocks[int(path[2])].feed_forward
                device += size * offload.slots_for(moe) // moe.experts
            device += size * (home == "device")
            host += size * (home == "cpu" or (home == "cache" and offload.pin_experts))
            pinned += size * (home == "cache" and offload.pin_experts)
            disk += size * (home == "cache" and not offload.pin_experts)
        parts, mesh = frozenset(path[0] for path in layouts), mesh_of(list(layouts.values()))
        return cls(config, dtype, device, host, pinned, disk, parts, bool(formats_in(list(layouts.values()))), mesh)

    @property
    def host_reserved(self) -> int:
        """The allocator of pinned memory grows by doubling."""
        return self.host + (0 if on_cpu() else self.pinned)


@dataclasses.dataclass(frozen=True, repr=False)
class MemoryPlan:
    """In bytes, for each device. `weights` and `cache` are exact, and `work` is an estimate from above.

    `available` and `host_available` are what is free, plus whatever the model already holds there.
    """

    holding: WeightSizes
    workload: Workload
    available: int
    host_available: int

    @classmethod
    def make(cls, holding: WeightSizes, workload: Workload, *, loaded: bool = False) -> "MemoryPlan":
        host = free_host_bytes() + loaded * (holding.host_reserved + on_cpu() * holding.device)
        free = free_device_bytes()
        return cls(holding, workload, host - holding.host if free is None else free + loaded * holding.device, host)

    @property
    def weights(self) -> int:
        return self.holding.device

    @property
    def host_weights(self) -> int:
        return self.holding.host

    @property
    def cache(self) -> int:
        if "decoder" not in self.holding.parts:
            return 0
        holding = self.holding
        return footprint.cache_bytes(holding.config.decoder, *self._cache_shape, holding.dtype, holding.mesh)

    @property
    def work(self) -> int:
        holding, (batch, capacity), largest = self.holding, self._cache_shape, 0
        if "decoder" in holding.parts:
            chunk = min(default_chunk(batch), length_bucket(self.workload.context))
            config = holding.config.decoder
            copied = copied_by_loop(footprint.cache_layout(config, batch, capacity, holding.dtype, holding.mesh))
            prefill, step = (
                footprint.decoder_work(config, batch, length, capacity, holding.dtype, holding.quantized)
                for length in (chunk, 1)
            )
            largest = max(prefill, step + footprint.device_bytes(copied))
        if "tower" in holding.parts and (tower := holding.config.vision):
            largest = max(largest, encoder_class(tower).work_bytes(tower, self.workload.pixels))
        return largest + (0 if on_cpu() else _ACCELERATOR_RESERVE)

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.work

    @property
    def fits(self) -> bool:
        return self.holding.host_reserved <= self.host_available and self.total <= self.available

    @property
    def most_rows(self) -> int:
        """The largest batch of this context that fits: a power of two up to 1,024, or 0."""
        batches = (1 << bits for bits in reversed(range(_MOST_ROWS.bit_length())))
        return next((batch for batch in batches if self.for_workload(batch=batch).fits), 0)

    def for_workload(self, **changes: int) -> "MemoryPlan":
        return dataclasses.replace(self, workload=dataclasses.replace(self.workload, **changes))

    def __repr__(self) -> str:
        load = self.workload
        sees = "tower" in self.holding.parts and getattr(self.holding.config.media_tokens, "image", None) is not None
        pictures = f" and pictures of {load.pixels:,} pixels" if sees else ""
        where = "the" if self.holding.mesh is None else f"each of {self.holding.mesh.size} x"
        device = target_device().device_kind
        weights, cache, work = map(byte_size, (self.weights, self.cache, self.work))
        lines = [
            f"{byte_size(self.total)} of {byte_size(max(self.available, 0))} on {where} {device}, "
            f"for {load.batch} x {load.context:,} tokens{pictures}: {'fits' if self.fits else 'does NOT fit'}",
            f"weights {weights}, cache {cache}, work space about {work}",
        ]
        if self.host_weights:
            reserved = f" (up to {byte_size(self.holding.host_reserved)} when pinned)" if self.holding.pinned else ""
            held, free = byte_size(self.host_weights), byte_size(self.host_available)
            lines.append(f"experts in host memory {held}{reserved} of {free}")
        if self.holding.disk:
            lines.append(f"experts left on disk {byte_size(self.holding.disk)}")
        return "\n".join(lines)

    @property
    def _cache_shape(self) -> tuple[int, int]:
        return power_of_two(self.workload.batch), capacity_bucket(self.workload.context)


def free_device_bytes() -> int | None:
    """None if the device has no allocator of its own, as a CPU has not."""
    stats = target_device().memory_stats() or {}
    return stats["bytes_limit"] - stats["bytes_in_use"] if stats.get("bytes_limit") else None


def free_host_bytes() -> int:
    free = psutil.virtual_memory().available + psutil.swap_memory().free
    # A container's limit is not in those figures.
    for file in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limit = int(pathlib.Path("/sys/fs/cgroup", file).read_text())
            # Mapped files count as resident, but give way.
            own = psutil.Process().memory_info()
            free = min(free, limit - own.rss + own.shared)
    return int(free)
