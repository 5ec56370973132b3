"""Where a model's routed experts live."""

from dataclasses import dataclass
from typing import Literal

from zoo.arguments import whole_number
from zoo.configs.decoder import DecoderConfig, MoeConfig
from zoo.errors import InputError

_DEFAULT_CACHE_SIZE, _MOST_THREADS = 32, 64


@dataclass(frozen=True)
class Offload:
    """The fields are arguments of `zoo.load`."""

    cpu_expert_layers: int = 0
    disk_experts: bool = False
    pin_experts: bool = False
    expert_cache_size: int | None = None
    disk_expert_read_threads: int = 1

    def check(self, config: DecoderConfig) -> None:
        whole_number("cpu_expert_layers", self.cpu_expert_layers, 0, len(config.blocks), "the number of layers")
        whole_number("disk_expert_read_threads", self.disk_expert_read_threads, 1, _MOST_THREADS)
        for name in ("pin_experts", "expert_cache_size", "disk_expert_read_threads"):
            if not self.disk_experts and getattr(self, name) != getattr(Offload, name):
                raise InputError(f"{name} applies only with disk_experts=True")
        routed = config.routed
        if not routed and self != Offload():
            raise InputError("cpu_expert_layers and disk_experts move routed experts, and this model has none")
        if self.expert_cache_size is not None:
            least, most = max(moe.top_k for moe in routed), max(moe.experts for moe in routed)
            whole_number("expert_cache_size", self.expert_cache_size, least, most, "from top-k to a layer's experts")

    def home_of(self, layer: int) -> Literal["cpu", "cache", "device"]:
        return "cpu" if layer < self.cpu_expert_layers else "cache" if self.disk_experts else "device"

    def slots_for(self, moe: MoeConfig) -> int:
        return min(self.expert_cache_size or max(_DEFAULT_CACHE_SIZE, moe.top_k), moe.experts)
