"""What stands in `params` for a layer's routed experts when they are not on the device."""

import abc
import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax

from zoo.errors import InputError
from zoo.layers.router import Routing
from zoo.layers.weights import Params

# A pytree that is a pure function (a cache's contents, x, routing) -> (the new contents, the experts' sum).
Server = Callable[[Any, jax.Array, Routing], tuple[Any, jax.Array]]


@dataclasses.dataclass
class CacheLease:
    """Whoever consumes a cache's `contents` puts the new ones here."""

    contents: Any


class OffloadedExperts(abc.ABC):
    """Run between the two halves of a layer. `layout` describes the weights that it stands for.

    With a `server`, a compiled program can borrow its cache and do without the host.
    """

    layout: Params
    server: Server | None = None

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

    def lent(self) -> contextlib.AbstractContextManager[CacheLease]:
        """Whatever is cached on the device, for this thread alone."""
        return contextlib.nullcontext(CacheLease(None))

    def clear(self) -> None:  # noqa: B027
        """Forget whatever is cached on the device."""


@jax.tree_util.register_static
class BorrowedExperts:
    """Inside a program: a server, and references to the contents of its cache."""

    def __init__(self, server: Server, contents: Any) -> None:
        self._server, self._references = server, jax.tree.map(jax.new_ref, contents)

    def __call__(self, x: jax.Array, routing: Routing) -> jax.Array:
        contents, total = self._server(self.contents(), x, routing)
        jax.tree.map(lambda reference, new: reference.__setitem__(..., new), self._references, contents)
        return total

    def contents(self) -> Any:
        return jax.tree.map(lambda reference: reference[...], self._references)


def offloaded_experts(params: Params) -> dict[int, OffloadedExperts]:
    """By layer, from the decoder's `params`."""
    found = {index: experts_of(layer) for index, layer in params.get("blocks", {}).items()}
    return {index: experts for index, experts in found.items() if isinstance(experts, OffloadedExperts)}


def experts_of(layer: Params) -> Any:
    return layer.get("feed_forward", {}).get("experts")


def with_experts(layer: Params, experts: Any) -> Params:
    return {**layer, "feed_forward": {**layer["feed_forward"], "experts": experts}}


def with_experts_by_layer(params: Params, experts: Mapping[int, Any]) -> Params:
    """From a model's `params`."""
    blocks = params["decoder"]["blocks"]
    changed = {index: with_experts(blocks[index], one) for index, one in experts.items()}
    return {**params, "decoder": {**params["decoder"], "blocks": blocks | changed}}
