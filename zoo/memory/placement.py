"""How a model's weights are held and where, and reading them into that form."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from zoo.checkpoint.names import NameTable
from zoo.checkpoint.read import WeightReader, read_each
from zoo.checkpoint.reader import Tensor
from zoo.checkpoint.tensors import MappedFiles
from zoo.configs.decoder import DecoderConfig, MoeConfig
from zoo.configs.model import ModelConfig
from zoo.configs.quantization import INT8, Format
from zoo.errors import InputError
from zoo.language_model import quantized_formats
from zoo.layers.kernels.dispatch import target_device
from zoo.layers.quantized import Stacked, bytes_of, layout
from zoo.layers.weights import Params, Path, dtype_of, nest, shape_of
from zoo.memory.offload.cached import CachedExperts
from zoo.memory.offload.on_cpu import CpuExperts, cpu_device
from zoo.memory.offload.on_disk import DiskExperts
from zoo.memory.offload.options import Offload
from zoo.memory.offload.pinned import PinnedExperts
from zoo.memory.offload.rows import StoredBank
from zoo.models.placing import on_mesh, place, split_axis

_EMBEDDING, _HEAD = (("decoder", part, "weight") for part in ("embedding", "head"))
_BANKS = ("gate_up", "down")


@dataclasses.dataclass(frozen=True, eq=False)
class Placement:
    """The weights of `table`, as `load` is asked to hold them. `head_rows` keeps only those rows of the head."""

    config: DecoderConfig
    table: NameTable
    dtype: jnp.dtype
    quantize: Format | None
    offload: Offload
    head_rows: list[int] | None
    mesh: Mesh | None

    @functools.cached_property
    def stored_formats(self) -> dict[Path, set[Format | None]]:
        return {path: {entry.format for entry in entries} for path, entries in self.table.entries.items()}

    @functools.cached_property
    def narrow_formats(self) -> set[str]:
        """The kinds that the checkpoint has of fewer than 8 bits a weight."""
        formats = set().union(*self.stored_formats.values())
        return {one.kind for one in formats if one and bytes_of(layout((1, 1024), one, self.dtype)) < 1024}

    @functools.cached_property
    def targets(self) -> dict[Path, Format]:
        """The weights that `quantize` applies to. It leaves none in FP8, so that a saved copy has one scheme."""
        if self.quantize is None:
            return {}
        if self.quantize == INT8 and self.narrow_formats:
            raise InputError(
                f'this checkpoint is {min(self.narrow_formats)}, so quantize="int8" would only make it larger'
            )
        already = {path: INT8 for path, formats in self.stored_formats.items() if formats != {None}}
        return already | quantized_formats(self.table.weights, self.quantize)

    @functools.cached_property
    def offloaded(self) -> dict[Path, tuple[int, MoeConfig]]:
        """The layer and the config of each module of experts that leaves the device."""
        found = {}
        for index, moe in self.config.routed_layers.items():
            path: Path = "decoder", "blocks", index, "feed_forward", "experts"
            if (*path, "down") in self.table.weights and self.offload.home_of(index) != "device":
                found[path] = index, moe
        return found

    @functools.cached_property
    def layouts(self) -> dict[Path, Any]:
        """A description of each weight as it will be held."""
        described = {path: self._layout(path) for path in self.table.weights}
        if self.head_rows is not None:
            rows = np.asarray(self.head_rows)
            described[_HEAD] = jax.eval_shape(lambda head: head[rows], described[self._head_source])
        if self.mesh is None:
            return described
        return {path: on_mesh(self.mesh, self._split_axis(path), leaf) for path, leaf in described.items()}

    def read(self, tensors: Mapping[str, Tensor], progress: bool | None) -> Params:
        reader = WeightReader(self.table, tensors, self.dtype, self.targets)
        resident = [path for path in self.table.weights if path[:-1] not in self.offloaded]
        jobs: dict[Path, Callable[[], Any]] = {
            path: functools.partial(reader.whole, path, self._placer(path)) for path in resident
        }
        if self.head_rows is not None:
            # Any token can still come in, so a tied embedding stays whole and the head is a copy of its rows.
            jobs[_HEAD] = functools.partial(self._read_head, reader)
        disk = self._disk_reader(reader)
        workers = self.offload.disk_expert_read_threads
        threads = ThreadPoolExecutor(workers, thread_name_prefix="zoo-experts") if workers > 1 else None
        for path, (index, moe) in self.offloaded.items():
            if self.offload.home_of(index) == "cpu":
                jobs[path] = functools.partial(_read_cpu_experts, reader, path, moe)
            else:
                jobs[path] = functools.partial(self._open_cache, disk, path, moe, threads)
        return nest(read_each(reader, jobs, progress))

    @property
    def _head_source(self) -> Path:
        return _HEAD if _HEAD in self.table.weights else _EMBEDDING

    def _layout(self, path: Path) -> Any:
        weight = self.table.weights[path]
        (rows, *rest), dtype = shape_of(weight), dtype_of(weight, self.dtype)
        if path in self.targets or len(self.stored_formats[path]) == 1:
            return layout((rows, *rest), self.targets.get(path, next(iter(self.stored_formats[path]))), dtype)
        return Stacked(tuple(layout((len(run), *rest), format, dtype) for run, format in self.table.runs(path).items()))

    def _read_head(self, reader: WeightReader) -> Any:
        head = reader.whole(self._head_source, lambda read, rows: read(rows)[np.asarray(self.head_rows)])
        return self._placer(_HEAD)(lambda rows: head[rows.start : rows.stop], range(head.shape[0]))

    def _split_axis(self, path: Path) -> str | None:
        return split_axis(path, self.table.weights[self._head_source if path == _HEAD else path])

    def _placer(self, path: Path) -> Callable[[Callable[[range], Any], range], Any]:
        if self.mesh is not None:
            return functools.partial(place, self.mesh, self._split_axis(path))
        # What comes from pinned memory is committed to the device, and a mix would compile every layer twice.
        return functools.partial(_place_on, target_device() if self.offload.pin_experts else None)

    def _disk_reader(self, reader: WeightReader) -> WeightReader:
        # Pinning reads each expert once, and mapped pages would only count against the process.
        if not self.offload.disk_experts or self.offload.pin_experts:
            return reader
        return WeightReader(self.table, reader.tensors, self.dtype, self.targets, MappedFiles(reader.tensors.values()))

    def _open_cache(
        self, reader: WeightReader, path: Path, moe: MoeConfig, threads: ThreadPoolExecutor | None
    ) -> CachedExperts:
        described = {name: self._layout((*path, name)) for name in _BANKS}
        stored, slots = StoredBank(reader, path, described), self.offload.slots_for(moe)
        if self.offload.pin_experts:
            return PinnedExperts(moe, stored, slots, target_device())
        return DiskExperts(moe, stored, slots, threads)


def _place_on(device: Any, read: Callable[[range], Any], rows: range) -> Any:
    return jax.device_put(read(rows), device)


def _read_cpu_experts(reader: WeightReader, path: Path, moe: MoeConfig) -> CpuExperts:
    on_cpu = functools.partial(_place_on, cpu_device())
    return CpuExperts({name: reader.whole((*path, name), on_cpu) for name in _BANKS}, moe.gating)


def head_rows_of(config: DecoderConfig, token_ids: Any) -> list[int] | None:
    """The stored head's row for each of `lm_head_token_ids`, or None if that is the head as it is stored."""
    if token_ids is None:
        return None
    ids = np.asarray(token_ids, object).tolist()
    if not isinstance(ids, list) or not ids:
        raise InputError(f"lm_head_token_ids must be a list of at least one token id, not {token_ids!r}")
    stored = config.head_token_ids or range(config.vocab_size)
    rows = {token: row for row, token in enumerate(stored)}
    for token in ids:
        if not isinstance(token, int | np.integer) or isinstance(token, bool):
            raise InputError(f"lm_head_token_ids must hold whole numbers, not {token!r}")
        if not 0 <= token < config.vocab_size:
            raise InputError(f"lm_head_token_ids has {token}, outside the vocabulary, 0 to {config.vocab_size - 1}")
        if token not in rows:
            raise InputError(f"lm_head_token_ids has {token}, which is not among the stored head's {len(rows)} tokens")
    return None if ids == list(stored) else [rows[token] for token in ids]


def with_head_rows(config: ModelConfig, rows: Sequence[int] | None) -> ModelConfig:
    """The config of the model whose head is these rows of the stored one."""
    if rows is None:
        return config
    stored = config.decoder.head_token_ids or range(config.decoder.vocab_size)
    decoder = dataclasses.replace(config.decoder, tied_head=False, head_token_ids=tuple(stored[row] for row in rows))
    return dataclasses.replace(config, decoder=decoder)
