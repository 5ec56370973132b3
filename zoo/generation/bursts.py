"""How a burst of the decode loop is run, which depends on the device and on where the experts are."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax

from zoo.configs.model import ModelConfig
from zoo.generation import loop
from zoo.layers.kernels import mosaic
from zoo.layers.mesh import mesh_of
from zoo.layers.weights import Params
from zoo.models.cache import Cache
from zoo.models.decoder import dtype_of_decoder
from zoo.models.offloaded import BorrowedExperts, offloaded_experts, with_experts_by_layer

Burst = Callable[[loop.Controls, Cache, loop.Rows, int], tuple[Cache, loop.Rows, loop.Choice]]

ONE_GRAPH = {
    # Without WHILE, the host reads the loop's condition and launches a CUDA graph in every step.
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,WHILE",
    # The whole loop counts as one command, and too few of those get no graph at all.
    "xla_gpu_graph_min_graph_size": 1,
}

_jit = functools.partial(jax.jit, static_argnums=(0, 1), donate_argnames=("cache", "rows"))
_burst = _jit(loop.burst)
_burst_as_one_graph = _jit(loop.burst, compiler_options=ONE_GRAPH)


def burst_for(config: ModelConfig, variant: loop.Variant, params: Params) -> Burst:
    """As `loop.burst`. The cache and the rows are consumed."""
    run: Any = _burst
    if offloaded := offloaded_experts(params["decoder"]).values():
        run = _borrowing_caches if all(experts.server for experts in offloaded) else loop.burst_on_host
    elif mosaic.available(dtype_of_decoder(params["decoder"])) and mesh_of(params) is None:
        run = _burst_as_one_graph
    return functools.partial(run, config, variant, params)


def _borrowing_caches(config: ModelConfig, variant: loop.Variant, params: Params, *arguments: Any) -> Any:
    offloaded = offloaded_experts(params["decoder"])
    servers = {index: experts.server for index, experts in offloaded.items()}
    # Taken out, since a compiled program would keep them alive.
    params = with_experts_by_layer(params, dict.fromkeys(offloaded))
    with contextlib.ExitStack() as stack:
        loans = {index: stack.enter_context(experts.lent()) for index, experts in offloaded.items()}
        contents = {index: loan.contents for index, loan in loans.items()}
        contents, results = _burst_with_caches(config, variant, params, servers, contents, *arguments)
        for index, loan in loans.items():
            loan.contents = contents[index]
    return results


@jax.jit(static_argnums=(0, 1), donate_argnames=("contents", "cache", "rows"))
def _burst_with_caches(
    config: ModelConfig,
    variant: loop.Variant,
    params: Params,
    servers: dict[int, Any],
    contents: dict[int, Any],
    controls: loop.Controls,
    cache: Cache,
    rows: loop.Rows,
    steps: int,
) -> Any:
    borrowed = {index: BorrowedExperts(server, contents[index]) for index, server in servers.items()}
    results = loop.burst(config, variant, with_experts_by_layer(params, borrowed), controls, cache, rows, steps)
    return {index: experts.contents() for index, experts in borrowed.items()}, results
