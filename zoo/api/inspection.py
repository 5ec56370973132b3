"""What a checkpoint holds and needs, from its config and its tensor index alone."""

import dataclasses
import functools
import math
import numbers
import os
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike

from zoo.api.loading import file_reader, is_diffusers
from zoo.api.request import Request
from zoo.checkpoint.names import NameTable
from zoo.checkpoint.quantized import safetensors_reader
from zoo.checkpoint.reader import Download, Listing, Reader
from zoo.checkpoint.shards import SafetensorsReader
from zoo.checkpoint.source import open_file, open_source
from zoo.checkpoint.tensors import read_header
from zoo.configs.fields import Fields, parse_json
from zoo.configs.overrides import apply_overrides
from zoo.configs.quantization import read_fp8_format
from zoo.errors import CheckpointError, InputError, MemoryPlanError
from zoo.families.registry import read_config
from zoo.layers.quantized import bytes_of, formats_in
from zoo.layers.weights import dtype_of, shape_of
from zoo.memory.footprint import cache_bytes
from zoo.memory.offload.options import Offload
from zoo.memory.placement import Placement
from zoo.memory.plan import MemoryPlan
from zoo.memory.remedies import BY_QUALITY, remedies, spelled
from zoo.vae import checkpoint, single_file


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """`problems` is empty if every tensor is used or knowingly skipped, and every weight is filled."""

    family: str
    dtype: str
    parameters: dict[str, int]
    weight_bytes: int
    used_tensors: int
    skipped_tensors: tuple[str, ...]
    shapes_checked: bool
    problems: tuple[str, ...]
    idle_expert_parameters: int = 0
    cache_bytes_per_row: int = 0
    cache_bytes_per_token: int = 0
    quantized: tuple[str, ...] = ()
    plan: MemoryPlan | None = None
    placement: Placement | None = dataclasses.field(default=None, compare=False)
    download: Download | None = None

    @functools.cached_property
    def remedies(self) -> tuple[str, ...]:
        """Arguments of `load` that would each make the plan fit, if it does not."""
        if self.plan is None or self.placement is None or self.plan.fits:
            return ()
        return tuple(map(spelled, remedies(self.placement, self.plan)))

    def __repr__(self) -> str:
        parts = ", ".join(f"{part} {count:,}" for part, count in self.parameters.items())
        lines = {"family": self.family, "parameters": f"{sum(self.parameters.values()):,} ({parts})"}
        if self.idle_expert_parameters:
            lines["active"] = f"{self.parameters['decoder'] - self.idle_expert_parameters:,} for each token"
        lines["weights"] = f"{self.weight_bytes / 1e9:.2f} GB in {' and '.join((self.dtype, *self.quantized))}"
        if self.cache_bytes_per_row:
            per_token, per_row = self.cache_bytes_per_token / 1e3, self.cache_bytes_per_row / 1e6
            lines["cache"] = f"{per_token:.1f} kB a token" + (
                f", and {per_row:.1f} MB a row" if per_row >= 0.05 else ""
            )
        roots = sorted({name.partition(".")[0] for name in self.skipped_tensors})
        skipped = f"{len(self.skipped_tensors)} skipped" + (f" ({', '.join(roots)})" if roots else "")
        checked = "names and shapes" if self.shapes_checked else "names"
        verdict = "NOT all accounted for" if self.problems else f"all {checked} accounted for"
        lines["tensors"] = f"{self.used_tensors} used, {skipped}; {verdict}"
        if self.download is not None:
            lines["download"] = str(self.download)
        if self.plan is not None:
            lines["memory"] = str(self.plan)
        if self.remedies:
            lines["fits with"] = "\n".join(self.remedies)
        return "\n".join(f"{label:<12}{text}".replace("\n", "\n" + 12 * " ") for label, text in lines.items())


def inspect(
    model: str | os.PathLike[str],
    *,
    dtype: DTypeLike | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    **options: Any,
) -> Report:
    """Describe a checkpoint without fetching its weights. The arguments are those of `load`."""
    request = Request.of(dtype, **options)
    held_in = request.dtype
    reader, source = file_reader(model, revision, subfolder, request), None
    if reader is None and (file := open_file(model, revision=revision, subfolder=subfolder)):
        request.refuse_for_vae(file.name)
        found = single_file.describe(
            {name: tensor.shape for name, tensor in read_header(file).items()}, overrides, file
        )
        return _report("AutoencoderKL", found.table, found.listing, None, held_in)
    if reader is None:
        source = open_source(model, revision=revision, subfolder=subfolder, files=["config.json"])
        reader = safetensors_reader(source)
    values = parse_json(reader.files()["config.json"], "config.json")
    if source and is_diffusers(values):
        request.refuse_for_vae(source.name)
        vae = checkpoint.read_config(Fields(apply_overrides(values, overrides or {})))
        listing, unlisted = _try_listing(SafetensorsReader(source, checkpoint.weights_stem(source)))
        return _report("AutoencoderKL", checkpoint.name_table(vae, listing), listing, unlisted, held_in)
    config = read_config(values, overrides)
    listing, unlisted = _try_listing(reader)
    request.check(config := request.prefixes.for_listing(config, listing), os.fspath(model))
    table = request.prefixes.name_table(config, listing, read_fp8_format(Fields(values)))
    report = _report(config.family, table, listing, unlisted, held_in)
    placement = request.placement(config, table)
    plan, held = request.plan(config, placement), list(placement.layouts.values())
    one, two = (cache_bytes(config.decoder, 1, capacity, held_in) for capacity in (1, 2))
    idle = sum((moe.experts - moe.top_k) * 3 * moe.width * config.decoder.width for moe in config.decoder.routed)
    return dataclasses.replace(
        report,
        weight_bytes=bytes_of(held),
        quantized=tuple(sorted({format.kind for format in formats_in(held)})),
        idle_expert_parameters=idle,
        cache_bytes_per_row=2 * one - two,
        cache_bytes_per_token=two - one,
        plan=plan,
        placement=placement,
        download=None if unlisted else reader.download(),
    )


def _try_listing(reader: Reader) -> tuple[Listing, str | None]:
    """The sizes are worth showing even where the tensors cannot be listed."""
    try:
        return reader.listing(will_read=False), None
    except CheckpointError as error:
        return {}, str(error)


def _report(family: str, table: NameTable, listing: Listing, unlisted: str | None, dtype: jnp.dtype) -> Report:
    parameters: Counter[str] = Counter()
    weight_bytes = 0
    for path, weight in table.weights.items():
        parameters[str(path[0])] += math.prod(shape_of(weight))
        weight_bytes += math.prod(shape_of(weight)) * dtype_of(weight, dtype).itemsize
    expected = table.stored_shapes()
    return Report(
        family=family,
        dtype=dtype.name,
        parameters=dict(parameters),
        weight_bytes=weight_bytes,
        used_tensors=sum(name in expected for name in listing),
        skipped_tensors=tuple(name for name in listing if name not in expected and table.skipped.match(name)),
        shapes_checked=None not in listing.values(),
        problems=(unlisted,) if unlisted else tuple(table.problems(listing)),
    )


_ECONOMIES = (*BY_QUALITY, "offload")
_OFFLOAD_ARGUMENTS = {"mesh", *(field.name for field in dataclasses.fields(Offload))}


def choose(
    models: Iterable[str | os.PathLike[str]], *, allow: Collection[str] = (), share: float = 1.0, **options: Any
) -> dict[str, Any]:
    """The arguments of `load` for the first of `models` that fits the memory and the disk. No weight is fetched.

    Args:
        allow: What may be done to make a model fit before the next is tried: "int8", "mixed4", "int4", "offload".
        share: The part of the free device memory to plan with. Leave the rest for training or a second model.
        options: Arguments of `inspect`, such as `context`, `batch` and `dtype`. The result has them too.
    """
    candidates = [] if isinstance(models, str) or not isinstance(models, Iterable) else list(models)
    if not candidates:
        raise InputError(f"choose takes a list of hub ids or folders, the most wanted first, not {models!r}")
    if not isinstance(allow, list | tuple | set | frozenset) or any(name not in _ECONOMIES for name in allow):
        raise InputError(f"allow must be a list of any of {', '.join(_ECONOMIES)}, not {allow!r}")
    if not isinstance(share, numbers.Real) or not 0 < float(share) <= 1:
        raise InputError(f"share must be above 0 and at most 1, not {share!r}")
    refusals = []
    for model in candidates:
        report = inspect(model, **options)
        if report.plan is None or report.placement is None:
            raise InputError(f"choose plans for language models, and {model} is a VAE")
        plan = dataclasses.replace(report.plan, available=int(share * report.plan.available))
        if report.download is not None and not report.download.fits:
            refusals.append(f"{model} needs a download of {report.download}")
        elif (changes := _least_change(report.placement, plan, allow)) is None:
            refusals.append(f"{model} needs {str(plan).splitlines()[0]}")
        else:
            return {"model": model, **options, **changes}
    raise MemoryPlanError("\n  ".join(["none of these models fits:", *refusals]))


def _least_change(placement: Placement, plan: MemoryPlan, allow: Collection[str]) -> dict[str, Any] | None:
    if plan.fits:
        return {}

    def allowed(name: str) -> bool:
        return name == "quantize" or (name in _OFFLOAD_ARGUMENTS and "offload" in allow)

    found = remedies(placement, plan, [kind for kind in BY_QUALITY if kind in allow])
    return next((changes for changes in found if all(map(allowed, changes))), None)
