"""Experts that are kept and computed on the CPU. Only activations travel."""

from typing import Any

import jax
import numpy as np

from zoo.configs.decoder import Gating
from zoo.errors import InputError
from zoo.layers.experts import apply_experts
from zoo.layers.router import Routing
from zoo.layers.weights import Params
from zoo.models.offloaded import OffloadedExperts

_apply = jax.jit(apply_experts, static_argnames="gating")


def cpu_device() -> Any:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        raise InputError("cpu_expert_layers needs JAX's CPU backend; add cpu to JAX_PLATFORMS") from None


class CpuExperts(OffloadedExperts):
    """`layout` is the weights themselves, on `cpu_device()`."""

    def __init__(self, params: Params, gating: Gating) -> None:
        self.layout, self._gating = params, gating

    def apply(self, x: jax.Array, routing: Routing) -> np.ndarray:
        request = jax.device_get((x, routing))
        # The default device also decides which form of the layer is traced.
        with jax.default_device(cpu_device()):
            return np.asarray(_apply(*request, **self.layout, gating=self._gating))

    def bank(self, name: str) -> Any:
        return self.layout[name]
