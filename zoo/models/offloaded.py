"""What stands in `params` for a layer's routed experts when they are not on the device."""

import abc
from typing import Any

import jax

from zoo.errors import InputError
from zoo.layers.router import Routing
from zoo.layers.weights import Params


class OffloadedExperts(abc.ABC):
    """Run by the host, between the two halves of a layer. `layout` describes the weights that it stands for."""

    layout: Params

    def __init_subclass__(cls) -> None:
        # No leaves, so that a caller's `jit` gets as far as our own explanation.
        jax.tree_util.register_static(cls)

    def __call__(self, x: jax.Array, routing: Routing) -> Any:
        """As `zoo.layers.experts.Experts`."""
        if isinstance(routing.ids, jax.core.Tracer):
            raise InputError(
                "a model with cpu_expert_layers or disk_experts is driven by the host, "
                "so it cannot run inside jit, scan, vmap or grad"
            )
        return self.apply(x, routing)

    @abc.abstractmethod
    def apply(self, x: jax.Array, routing: Routing) -> Any: ...

    @abc.abstractmethod
    def bank(self, name: str) -> Any:
        """The whole of `layout[name]`, outside the device."""

    def clear(self) -> None:  # noqa: B027
        """Forget whatever is cached on the device."""


def offloaded_experts(params: Params) -> dict[int, OffloadedExperts]:
    """By layer, from the decoder's `params`."""
    found = {index: layer["feed_forward"].get("experts") for index, layer in params.get("blocks", {}).items()}
    return {index: experts for index, experts in found.items() if isinstance(experts, OffloadedExperts)}
