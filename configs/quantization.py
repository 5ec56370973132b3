"""How a matrix is held in fewer bits, and the `quantization_config` that says so in config.json."""

from dataclasses import dataclass
from typing import Any

from zoo.configs.fields import Fields

KEY = "quantization_config"
_OURS, _OUR_VERSION = "zoo", 1
_FP8_METHODS = ("fp8", "bsgemm-moe")


@dataclass(frozen=True)
class Format:
    """Each run of `group` values in a row shares a scale; None is the whole row.

    In a stored FP8 tensor, `stored_rows` neighbouring rows share their scales too.
    """

    kind: str
    group: int | None = None
    stored_rows: int = 1


INT8, INT4 = Format("int8"), Format("int4", group=32)
# A `WeightFormat` that can quantise adds itself.
QUANTIZE_OPTIONS = {"int8": INT8, "int4": INT4}


def read_fp8_format(fields: Fields) -> Format | None:
    """The format of the checkpoint's FP8 tensors, if it has any. Quantisation of any other kind but ours is refused."""
    if "quantization" in fields:
        raise fields.error("quantization", "is set, as in an MLX checkpoint; load the 16-bit one with quantize=")
    if KEY not in fields:
        return None
    section = fields.section(KEY)
    if section.choice("quant_method", (*_FP8_METHODS, _OURS)) == _OURS:
        if (version := section.integer("version")) > _OUR_VERSION:
            raise section.error("version", f"is {version}, written by a later zoo; upgrade flax-zoo")
        if (kind := section.get("quantize", "int8")) not in list(QUANTIZE_OPTIONS):
            raise section.error("quantize", f"is {kind!r}, which no weight format has; import the code that defines it")
        return None
    section.expect(fmt="e4m3", activation_scheme="dynamic")
    block = section.integers("weight_block_size", minimum=1)
    if len(block) != 2:
        raise section.error("weight_block_size", f"must be rows and columns, not {list(block)}")
    return Format("fp8", group=block[1], stored_rows=block[0])


def write_quantization(kind: str) -> dict[str, Any]:
    return {KEY: {"quant_method": _OURS, "version": _OUR_VERSION, "quantize": kind}}
