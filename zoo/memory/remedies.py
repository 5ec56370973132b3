"""For a model that does not fit: the changes to `load` under which it would."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp

from zoo.configs.quantization import QUANTIZE_OPTIONS
from zoo.errors import MemoryPlanError
from zoo.layers.kernels.dispatch import cuda_generation, on_cpu
from zoo.memory.placement import Placement
from zoo.memory.plan import MemoryPlan, WeightSizes

BY_QUALITY = ("int8", "mixed4", "int4")


def check_fit(name: str, placement: Placement, plan: MemoryPlan) -> None:
    if plan.fits:
        return
    options = [f"  {spelled(changes)}" for changes in remedies(placement, plan)]
    lines = [f"{name} needs {plan}", *(["It would fit with any of:"] if options else []), *options]
    if cuda_generation() and not any(f"XLA_{part}CLIENT_MEM_FRACTION" in os.environ for part in ("", "PYTHON_")):
        lines.append("JAX takes 75% of a GPU unless XLA_PYTHON_CLIENT_MEM_FRACTION=0.95 is set before it starts.")
    raise MemoryPlanError("\n".join([*lines, "check_memory=False loads it anyway."]))


def remedies(placement: Placement, plan: MemoryPlan, kinds: Sequence[str] = BY_QUALITY) -> list[dict[str, Any]]:
    """Arguments that would each make it fit, roughly from the least to the most costly in speed or quality."""
    found: list[dict[str, Any]] = [
        changes for changes in _smaller_workloads(plan) if plan.for_workload(**changes).fits
    ][:1]
    encodings = [(changes, other, other.layouts) for changes, other in _encodings(placement, kinds)]
    unfit = []
    for changes, other, layouts in encodings:
        if _fits(plan, other, layouts):
            found.append(changes)
        else:
            unfit.append((changes, other, layouts))
    if placement.mesh is not None:
        alone = ((changes, dataclasses.replace(other, mesh=None)) for changes, other, _ in unfit)
        unfit = [({"mesh": "single"} | changes, other, other.layouts) for changes, other in alone]
    for offloads in _offloads(placement):
        # Unchanged weights keep the results, and the smallest are the fastest to move.
        for changes, other, layouts in unfit[:1] + unfit[1:][-1:]:
            if moved := next((moved for moved in offloads if _fits(plan, other, layouts, **moved)), None):
                found.append(changes | moved)
    return found


def _fits(plan: MemoryPlan, placement: Placement, layouts: Any, **offload: Any) -> bool:
    moved = dataclasses.replace(placement.offload, **offload)
    holding = WeightSizes.of(plan.holding.config, placement.dtype, layouts, moved)
    # On a CPU, what is on the host takes from the same memory.
    available = plan.available + on_cpu() * (plan.holding.host - holding.host)
    return dataclasses.replace(plan, holding=holding, available=available).fits


def _smaller_workloads(plan: MemoryPlan) -> Iterator[dict[str, int]]:
    for name, least in (("batch", 1), ("context", 256), ("pixels", 256**2)):
        size = getattr(plan.workload, name)
        while (size := size // 2) >= least:
            yield {name: size}


def _encodings(placement: Placement, kinds: Sequence[str]) -> Iterator[tuple[dict[str, Any], Placement]]:
    yield {}, placement
    if placement.dtype == jnp.float32:
        yield {"dtype": "bfloat16"}, dataclasses.replace(placement, dtype=jnp.dtype("bfloat16"))
    formats = [QUANTIZE_OPTIONS[kind] for kind in BY_QUALITY]
    smaller = BY_QUALITY[formats.index(placement.quantize) + 1 :] if placement.quantize in formats else BY_QUALITY
    for kind in kinds:
        if kind in smaller and not placement.narrow_formats:
            yield {"quantize": kind}, dataclasses.replace(placement, quantize=QUANTIZE_OPTIONS[kind])


def _offloads(placement: Placement) -> Iterable[list[dict[str, Any]]]:
    """Each way to offload, from its lightest setting on."""
    routed = placement.config.routed
    if not routed:
        return []
    least, most = max(moe.top_k for moe in routed), max(moe.experts for moe in routed)
    sizes = [*(most >> bits for bits in range(1, most.bit_length()) if most >> bits > least), least]
    pinned, on_disk = (
        [{"disk_experts": True, **pinning, "expert_cache_size": size} for size in sizes]
        for pinning in ({"pin_experts": True}, {"pin_experts": False} if placement.offload.pin_experts else {})
    )
    layers = [{"cpu_expert_layers": count + 1} for count in range(len(placement.config.blocks))]
    return [on_disk] if on_cpu() else [pinned, layers, on_disk]


def spelled(arguments: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}".replace("'", '"') for name, value in arguments.items())
