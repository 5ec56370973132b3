"""How AWQ, GPTQ, compressed-tensors, ModelOpt and FP8 checkpoints store one quantised layer.

A layer's tensors say which layout it has, since the lists in these configs mislead. The config adds bits and groups.
"""

import abc
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import ml_dtypes
import numpy as np

from zoo.checkpoint.foreign import Foreign
from zoo.configs.fields import Fields
from zoo.configs.quantization import INT8, Format, read_block
from zoo.errors import CheckpointError
from zoo.layers.packed import Terms

_FP8_GROUP = 128
_AWQ_FIELDS = np.argsort([0, 2, 4, 6, 1, 3, 5, 7])
_FLOATS = (np.float32, np.float16, ml_dtypes.bfloat16)
_MODELOPT = ("NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "MIXED_PRECISION")


class Layer:
    """The tensors under one module's name, by the last part of their own."""

    def __init__(self, name: str, tensors: Mapping[str, Any], mapped: Callable[[Any], np.ndarray]) -> None:
        self.name, self.tensors, self._mapped = name, tensors, mapped

    def __contains__(self, part: str) -> bool:
        return part in self.tensors

    def __getitem__(self, part: str) -> np.ndarray:
        return self._mapped(self.tensors[part])

    def check(self, part: str, types: Collection[Any], *shapes: tuple[int | None, ...]) -> tuple[int, ...]:
        """Its shape, which must be one of these. None is any size."""
        if (tensor := self.tensors.get(part)) is None:
            raise CheckpointError(f"tensor {self.name}.{part} is missing")
        if tensor.dtype not in types:
            raise CheckpointError(f"tensor {tensor.name} is {tensor.dtype}, not {np.dtype(next(iter(types)))}")
        for shape in (shape for shape in shapes if len(shape) == len(tensor.shape)):
            if all(size and wanted in (None, size) for wanted, size in zip(shape, tensor.shape, strict=True)):
                return tensor.shape
        wanted = str(list(shapes[0])).replace("None", "any")
        raise CheckpointError(f"tensor {tensor.name} is {list(tensor.shape)}, but its quantisation gives {wanted}")


class Scheme(abc.ABC):
    """`parts` are the endings of a quantised layer's tensors, besides `weight`. `fp8_group` is its FP8 format's."""

    parts: tuple[str, ...]
    fp8_group: int | None = None

    @abc.abstractmethod
    def format(self, name: str, parts: Collection[str]) -> Format | None:
        """From names alone. None means that no format can hold the layer, so it is widened."""

    @abc.abstractmethod
    def matrix(self, layer: Layer) -> Foreign: ...


class Awq(Scheme):
    parts = ("qweight", "qzeros", "scales")

    def __init__(self, settings: Fields) -> None:
        settings.expect(bits=4, w_bit=4, zero_point=True)
        if str(version := settings.get("version", "gemm")).lower() != "gemm":
            raise settings.error("version", f"is {version!r}, which is not implemented; supported: gemm")
        self.group = _group(settings, "q_group_size" if "q_group_size" in settings else "group_size")

    def format(self, name: str, parts: Collection[str]) -> Format:
        return Format("uint4", self.group)

    def matrix(self, layer: Layer) -> Foreign:
        inputs, words = layer.check("qweight", [np.int32], (None, None))
        groups = _count(inputs, self.group)
        layer.check("qzeros", [np.int32], (groups, words))
        layer.check("scales", _FLOATS, (groups, 8 * words))

        def decode(rows: np.ndarray) -> Terms:
            codes, zeros = (_of_outputs(layer[part].T, rows, 4, _AWQ_FIELDS) for part in ("qweight", "qzeros"))
            return Terms(codes, layer["scales"].T[rows], zeros=zeros)

        return Foreign((8 * words, inputs), decode, self.format(layer.name, ()))


class Gptq(Scheme):
    parts = ("qweight", "qzeros", "scales", "g_idx")

    def __init__(self, settings: Fields) -> None:
        self.settings = settings
        layouts = ("gptq", "gptq_v2")
        self.is_v1 = settings.choice("checkpoint_format", layouts, settings.choice("format", layouts, "gptq")) == "gptq"
        settings.expect(is_marlin_format=False)
        self.format("", ())

    def format(self, name: str, parts: Collection[str]) -> Format | None:
        settings = self._settings_of(name)
        kind = f"{'s' if settings.flag('sym', True) else 'u'}int{_bits(settings, 'bits')}"
        format = Format(kind, _group(settings, "group_size"))
        return None if format.group and settings.flag("desc_act", False) else format

    def matrix(self, layer: Layer) -> Foreign:
        settings = self._settings_of(layer.name)
        bits, group, symmetric = _bits(settings, "bits"), _group(settings, "group_size"), settings.flag("sym", True)
        words, outputs = layer.check("qweight", [np.int32], (None, None))
        inputs, middle = words * 32 // bits, 2 ** (bits - 1)
        layer.check("qzeros", [np.int32], (_count(inputs, group), _count(outputs, 32 // bits)))
        layer.check("scales", _FLOATS, (_count(inputs, group), outputs))

        def decode(rows: np.ndarray) -> Terms:
            zeros = _of_outputs(layer["qzeros"].T, rows, bits)
            # Version 1 stores one less than the zero, but Qwen3.5's own files of that version do not.
            if symmetric and not np.isin(zeros, (middle - 1, middle)).all():
                raise CheckpointError(f"{layer.name}.qzeros varies, though the config says that it is symmetric")
            zeros = np.full_like(zeros, middle) if symmetric else (zeros + self.is_v1) & (2**bits - 1)
            return Terms(_of_inputs(layer["qweight"].T[rows], bits), layer["scales"].T[rows], zeros=zeros)

        return _grouped(layer, "g_idx", Foreign((outputs, inputs), decode, self.format(layer.name, ())), group)

    def _settings_of(self, name: str) -> Fields:
        """The first pattern of `dynamic` that matches overrides the rest."""
        settings, dynamic = self.settings, self.settings.section("dynamic", {})
        key = next((key for key in dynamic.values if _matches(dynamic, re.sub(r"^[+-]:", "", key), name)), None)
        changes = dynamic.section(key, {}).values if key else {}
        return Fields({**settings.values, **changes}, settings.source, settings.prefix)


class Fp8(Scheme):
    """By block, channel or tensor. A scale is repeated as far as the FP8 format needs."""

    parts: tuple[str, ...] = ("weight_scale", "weight_scale_inv")

    def __init__(self, block: tuple[int, ...] | None) -> None:
        self.block, self.fp8_group = block, block[1] if block else _FP8_GROUP

    def format(self, name: str, parts: Collection[str]) -> Format | None:
        return Format("fp8", self.fp8_group)

    def matrix(self, layer: Layer) -> Foreign:
        format = self.format(layer.name, layer.tensors)
        outputs, inputs = layer.check("weight", [np.int8 if format == INT8 else ml_dtypes.float8_e4m3fn], (None, None))
        part, groups = (
            next(part for part in Fp8.parts if part in layer),
            _count(inputs, None if format == INT8 else self.fp8_group),
        )
        blocks = [(_count(outputs, self.block[0]), groups)] if self.block and format != INT8 else []
        shapes = *blocks, (outputs, 1), (outputs,), (1, 1), (1,), ()
        shape = layer.check(part, [*_FLOATS, ml_dtypes.float8_e8m0fnu], *shapes)
        rows_each = self.block[0] if self.block and shape in blocks else 1 if shape[:1] == (outputs,) else outputs

        def decode(rows: np.ndarray) -> Terms:
            scales = layer[part].reshape(_count(outputs, rows_each), -1)[rows // rows_each].astype(np.float32)
            return Terms(layer["weight"][rows], np.broadcast_to(scales, (len(rows), groups)))

        return Foreign((outputs, inputs), decode, format)


class ModelOpt(Fp8):
    parts = ("weight_scale", "weight_scale_2")

    def __init__(self, settings: Fields) -> None:
        super().__init__(None)
        layers = settings.section("quantized_layers", {})
        for section in (settings, *map(layers.section, layers.values)):
            section.choice("quant_algo", _MODELOPT)
            if section.get("quant_algo").endswith("NVFP4"):
                section.expect(group_size=16)

    def format(self, name: str, parts: Collection[str]) -> Format | None:
        return Format("nvfp4") if "weight_scale_2" in parts else super().format(name, parts)

    def matrix(self, layer: Layer) -> Foreign:
        return _nvfp4(layer, "weight", "weight_scale_2", 1) if "weight_scale_2" in layer else super().matrix(layer)


class CompressedTensors(Fp8):
    parts = (
        *("weight_packed", "weight_scale", "weight_shape"),
        *("weight_zero_point", "weight_global_scale", "weight_g_idx"),
    )
    _PACKED = ("pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized")
    _FORMATS = (*_PACKED, "float-quantized", "int-quantized", "naive-quantized", "mixed-precision")

    def __init__(self, settings: Fields) -> None:
        for key in ("sparsity_config", "transform_config"):
            if settings.get(key, None):
                raise settings.error(key, "is set, which is not implemented")
        settings.choice("quantization_status", ("compressed", "frozen"), "compressed")
        groups = settings.section("config_groups")
        self.groups = [groups.section(key) for key in groups.values]
        for group in self.groups:
            group.choice("format", self._FORMATS, settings.choice("format", self._FORMATS))
        weights = [group.section("weights") for group in self.groups]
        blocks = {read_block(one, "block_structure") for one in weights if one.get("strategy", None) == "block"}
        if len(blocks) > 1:
            raise settings.error("config_groups", f"has blocks of several sizes, {sorted(blocks)}")
        super().__init__(min(blocks, default=None))

    def format(self, name: str, parts: Collection[str]) -> Format | None:
        weights = self._weights_of(name, parts)
        is_float = weights.choice("type", ("int", "float")) == "float"
        if "weight_packed" not in parts:
            weights.expect(symmetric=True, group_size=None)
            return super().format(name, parts) if is_float else INT8
        if is_float:
            return Format("nvfp4") if "weight_global_scale" in parts else Format("mxfp4", 32)
        kind = f"{'s' if weights.flag('symmetric', True) else 'u'}int{_bits(weights, 'num_bits')}"
        return None if "weight_g_idx" in parts else Format(kind, _group(weights, "group_size"))

    def matrix(self, layer: Layer) -> Foreign:
        format, weights = self.format(layer.name, layer.tensors), self._weights_of(layer.name, layer.tensors)
        if "weight_packed" not in layer:
            return super().matrix(layer)
        if weights.get("type") == "float":
            is_mx = "weight_global_scale" not in layer
            return _mxfp4(layer) if is_mx else _nvfp4(layer, "weight_packed", "weight_global_scale", -1)
        bits, group, symmetric = (
            _bits(weights, "num_bits"),
            _group(weights, "group_size"),
            weights.flag("symmetric", True),
        )
        layer.check("weight_shape", [np.int64, np.int32], (2,))
        outputs, inputs = map(int, layer["weight_shape"])
        layer.check("weight_packed", [np.int32], (outputs, _count(inputs, 32 // bits)))
        layer.check("weight_scale", _FLOATS, (outputs, _count(inputs, group)))
        if not symmetric:
            layer.check("weight_zero_point", [np.int32], (_count(outputs, 32 // bits), _count(inputs, group)))

        def decode(rows: np.ndarray) -> Terms:
            codes, scales = _of_inputs(layer["weight_packed"][rows], bits)[:, :inputs], layer["weight_scale"][rows]
            middle = np.full(scales.shape, 2 ** (bits - 1), np.uint8)
            return Terms(
                codes, scales, zeros=middle if symmetric else _of_outputs(layer["weight_zero_point"], rows, bits)
            )

        return _grouped(layer, "weight_g_idx", Foreign((outputs, inputs), decode, format), group)

    def _weights_of(self, name: str, parts: Collection[str]) -> Fields:
        """Of the groups that could have made these tensors, the one that names the layer most closely."""

        def closeness(group: Fields) -> int:
            targets = [str(target) for target in group.sequence("targets")]
            by_pattern = any(_matches(group, target[3:], name) for target in targets if target.startswith("re:"))
            return 3 if name in targets else 2 if by_pattern else any(target[:1].isupper() for target in targets)

        def fits(weights: Fields) -> bool:
            is_byte, is_float = weights.integer("num_bits") == 8, weights.get("type") == "float"
            return not (is_byte and is_float) if "weight_packed" in parts else is_byte

        if not (groups := [group for group in self.groups if fits(group.section("weights"))]):
            raise CheckpointError(f"{name} is quantised in a way that none of the config_groups describes")
        return max(groups, key=closeness).section("weights")


def _nvfp4(layer: Layer, packed: str, overall: str, power: int) -> Foreign:
    """The publishers' scales for the whole tensor are reciprocals of each other."""
    outputs, pairs = layer.check(packed, [np.uint8], (None, None))
    layer.check("weight_scale", [ml_dtypes.float8_e4m3fn], (outputs, _count(pairs, 8)))
    layer.check(overall, _FLOATS, (1,), ())

    def decode(rows: np.ndarray) -> Terms:
        scales = np.full((len(rows), 1), float(layer[overall].item()) ** power, np.float32)
        return Terms(_of_inputs(layer[packed][rows], 4), scales, factors=layer["weight_scale"][rows])

    return Foreign((outputs, 2 * pairs), decode, Format("nvfp4"))


def _mxfp4(layer: Layer) -> Foreign:
    outputs, pairs = layer.check("weight_packed", [np.uint8], (None, None))
    layer.check("weight_scale", [np.uint8, ml_dtypes.float8_e8m0fnu], (outputs, _count(pairs, 16)))

    def decode(rows: np.ndarray) -> Terms:
        scales = layer["weight_scale"][rows].view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
        return Terms(_of_inputs(layer["weight_packed"][rows], 4), scales)

    return Foreign((outputs, 2 * pairs), decode, Format("mxfp4", 32))


def _grouped(layer: Layer, part: str, matrix: Foreign, group: int | None) -> Foreign:
    """The tensor `part` gives each column's group. Where those are scattered, the matrix has no format."""
    inputs, is_stored = matrix.shape[1], part in layer
    if is_stored or matrix.format is None:
        layer.check(part, [np.int32, np.int64], (inputs,))

    def decode(rows: np.ndarray) -> Any:
        in_order = np.arange(inputs) // (group or inputs)
        terms, groups = matrix.decode(rows), layer[part] if is_stored else in_order
        if not np.array_equal(groups if matrix.format else np.sort(groups), in_order):
            raise CheckpointError(f"{layer.name}.{part} does not give the groups that the config describes")
        if matrix.format:
            return terms
        return (terms.codes.astype(np.float32) - terms.zeros[:, groups]) * terms.scales.astype(np.float32)[:, groups]

    return Foreign(matrix.shape, decode, matrix.format)


def _of_inputs(words: np.ndarray, bits: int) -> np.ndarray:
    """[rows, words] -> [rows, fields], the lowest of a word first."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    return np.stack([octets >> shift & 2**bits - 1 for shift in range(0, 8, bits)], axis=-1).reshape(len(words), -1)


def _of_outputs(words: np.ndarray, rows: np.ndarray, bits: int, fields: np.ndarray | None = None) -> np.ndarray:
    """These rows, of a matrix whose rows share words. `fields` says which of a word's fields each has."""
    word, place = np.divmod(rows, 32 // bits)
    shifts = (bits * (place if fields is None else fields[place])).astype(np.int32)
    return (words[word] >> shifts[:, None]).astype(np.uint8) & 2**bits - 1


def _count(size: int, group: int | None) -> int:
    return -(-size // group) if group else 1


def _bits(settings: Fields, key: str) -> int:
    if (bits := settings.integer(key)) not in (2, 4, 8):
        raise settings.error(key, f"is {bits}, which is not implemented; supported: 2, 4, 8")
    return bits


def _group(settings: Fields, key: str) -> int | None:
    if (group := settings.integer(key, -1, minimum=-1)) > 0 and group % 8:
        raise settings.error(key, f"is {group}, which is no multiple of 8")
    return group if group > 0 else None


def _matches(settings: Fields, pattern: str, name: str) -> bool:
    try:
        return re.match(pattern, name) is not None
    except re.error as error:
        raise settings.error(pattern, f"is no regular expression: {error}") from None
