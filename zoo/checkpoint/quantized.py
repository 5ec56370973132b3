"""Safetensors checkpoints that other tools quantised, read as if we had saved them."""

import dataclasses
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from zoo.checkpoint import schemes
from zoo.checkpoint.foreign import OpenFile, held_format
from zoo.checkpoint.formats import tensor_names
from zoo.checkpoint.reader import Download, Listing, Reader, Tensor
from zoo.checkpoint.shards import SafetensorsReader
from zoo.checkpoint.source import MODELOPT_FILE, QUANTIZATION_FILES, Source
from zoo.configs import quantization
from zoo.configs.fields import Fields
from zoo.errors import CheckpointError

_SCHEMES: dict[str, Callable[[Fields], schemes.Scheme]] = {
    "awq": schemes.Awq,
    "gptq": schemes.Gptq,
    "compressed-tensors": schemes.CompressedTensors,
    "modelopt": schemes.ModelOpt,
}
# These say how an engine might round activations and the cache. Ours keep the model's type.
_OF_ACTIVATIONS = (
    *("input_scale", "input_global_scale", "input_zero_point", "activation_scale"),
    *("q_scale", "k_scale", "v_scale", "kv_scale"),
)


def safetensors_reader(source: Source) -> Reader:
    scheme, plain = _read_scheme(source), SafetensorsReader(source)
    return plain if scheme is None else QuantizedReader(plain, scheme)


def _read_scheme(source: Source) -> schemes.Scheme | None:
    """None for a checkpoint that is read as it is: in 16 bits, in our formats, or in FP8 blocks."""
    config = Fields(source.read_json("config.json"))
    if quantization.KEY not in config:
        if (name := min(source.small_files(QUANTIZATION_FILES), default=None)) is None:
            return None
        settings = Fields(source.read_json(name), name)
        return schemes.ModelOpt(settings.section("quantization")) if name == MODELOPT_FILE else schemes.Gptq(settings)
    settings = config.section(quantization.KEY)
    unnamed = "modelopt" if "producer" in settings else "gptq" if "desc_act" in settings else ""
    method = settings.choice("quant_method", (*quantization.METHODS, *_SCHEMES), *filter(None, [unnamed]))
    if method in _SCHEMES:
        return _SCHEMES[method](settings)
    block = quantization.read_block(settings, "weight_block_size") if "weight_block_size" in settings else None
    if method != "fp8" or (block and settings.get("activation_scheme", "dynamic") == "dynamic"):
        return None
    settings.expect(fmt="e4m3", routed_experts_quant_method=None)
    return schemes.Fp8(block)


@dataclasses.dataclass(frozen=True)
class QuantizedReader(Reader):
    stored: SafetensorsReader
    scheme: schemes.Scheme

    def files(self) -> dict[str, bytes]:
        ours = quantization.write_quantization(packed=True, fp8_group=self.scheme.fp8_group)
        values = self.stored.source.read_json("config.json") | ours
        return self.stored.files() | {"config.json": json.dumps(values, indent=2).encode()}

    def listing(self, *, will_read: bool) -> Listing:
        stored = self.stored.listing(will_read=will_read)
        if self.stored.source.repository is None:
            return super().listing(will_read=will_read)
        plain, layers = self._split(stored)
        return plain | {name: None for layer, parts in layers.items() for name in self._names(layer, parts)}

    def tensors(self, wanted: Callable[[str], bool]) -> Mapping[str, Tensor]:
        layers = self._split(self.stored.listing(will_read=True))[1]
        left = {layer for layer, parts in layers.items() if not any(map(wanted, self._names(layer, parts)))}

        def is_needed(name: str) -> bool:
            layer, _, part = name.rpartition(".")
            return layer not in left if part in layers.get(layer, ()) else wanted(name)

        tensors, layers = self._split(self.stored.tensors(is_needed))
        files = {file: OpenFile(file) for file in {one.file for parts in layers.values() for one in parts.values()}}

        def mapped(tensor: Any) -> Any:
            return files[tensor.file].array(tensor.offset, tensor.dtype, tensor.shape)

        for name, parts in layers.items():
            tensors |= self.scheme.matrix(schemes.Layer(name, parts, mapped)).tensors(f"{name}.weight")
        return tensors

    def download(self) -> Download | None:
        return self.stored.download()

    def _names(self, layer: str, parts: Iterable[str]) -> tuple[str, ...]:
        format = held_format(f"{layer}.weight", self.scheme.format(layer, set(parts)))
        return tensor_names(f"{layer}.weight", format) if format else (f"{layer}.weight",)

    def _split(self, stored: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
        """The plain tensors, and each quantised layer's."""
        plain, layers = {}, {}  # type: ignore[var-annotated]
        for name, tensor in stored.items():
            layer, _, part = name.rpartition(".")
            if part == "pre_quant_scale":
                raise CheckpointError(f"tensor {name} scales the layer's input, which is not implemented")
            if part in self.scheme.parts:
                layers.setdefault(layer, {})[part] = tensor
            elif part not in _OF_ACTIVATIONS:
                plain[name] = tensor
        for layer, parts in layers.items():
            if f"{layer}.weight" in plain:
                parts["weight"] = plain.pop(f"{layer}.weight")
        return plain, layers
