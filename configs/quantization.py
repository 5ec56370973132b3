"""How a matrix is held in fewer bits, and the `quantization_config` that says so in config.json."""

from dataclasses import dataclass
from typing import Any

from zoo.configs.fields import Fields

KEY = "quantization_config"
# Version 2 adds packed formats, and FP8 beside them. A checkpoint without those is written as version 1.
_OURS, _OUR_VERSION = "zoo", 2
METHODS = ("fp8", "bsgemm-moe", _OURS)


@dataclass(frozen=True)
class Format:
    """Each run of `group` values in a row shares a scale; None is the whole row.

    In a stored FP8 tensor, `stored_rows` neighbouring rows share their scales too.
    """

    kind: str
    group: int | None = None
    stored_rows: int = 1


INT8, INT4 = Format("int8"), Format("int4", group=32)
MIXED4 = Format("fit4", group=1024)
# A `WeightFormat` that can quantise adds itself.
QUANTIZE_OPTIONS = {"int8": INT8, "int4": INT4, "mixed4": MIXED4}


def read_fp8_format(fields: Fields) -> Format | None:
    """The format of the checkpoint's FP8 tensors, if it has any. Other tools' schemes have been translated by now."""
    if "quantization" in fields:
        raise fields.error("quantization", "is set, as in an MLX checkpoint; load the 16-bit one with quantize=")
    if KEY not in fields:
        return None
    section = fields.section(KEY)
    if section.choice("quant_method", METHODS) == _OURS:
        if (version := section.integer("version")) > _OUR_VERSION:
            raise section.error("version", f"is {version}, written by a later zoo; upgrade flax-zoo")
        if (kind := section.get("quantize", "int8")) not in list(QUANTIZE_OPTIONS):
            raise section.error("quantize", f"is {kind!r}, which no weight format has; import the code that defines it")
        if "weight_block_size" not in section:
            return None
    section.expect(fmt="e4m3", activation_scheme="dynamic", routed_experts_quant_method=None)
    rows, columns = read_block(section, "weight_block_size")
    return Format("fp8", group=columns, stored_rows=rows)


def is_ours(fields: Fields) -> bool:
    return fields.section(KEY, {}).get("quant_method", None) == _OURS


def read_block(section: Fields, key: str) -> tuple[int, ...]:
    if len(block := section.integers(key, minimum=1)) != 2:
        raise section.error(key, f"must be rows and columns, not {list(block)}")
    return block


def write_quantization(kind: str | None = None, *, packed: bool, fp8_group: int | None = None) -> dict[str, Any]:
    """`kind` is the format that a reader is least likely to have. Packed formats are named by their tensors."""
    stated = {"quantize": kind, "weight_block_size": fp8_group and [1, fp8_group]}
    section = {"quant_method": _OURS, "version": _OUR_VERSION if packed else 1}
    return {KEY: section | {key: value for key, value in stated.items() if value}}
