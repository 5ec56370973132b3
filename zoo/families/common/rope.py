"""The rotary keys of config.json, in the spellings of transformers 4 (`rope_scaling`) and 5 (`rope_parameters`)."""

import math
import warnings
from typing import Any

from zoo.configs.decoder import MAX_CONTEXT
from zoo.configs.fields import Fields
from zoo.configs.rope import (
    LinearScaling,
    Llama3Scaling,
    LongRopeScaling,
    RopeConfig,
    RopeLayout,
    RopeScaling,
    YarnScaling,
)

_PLAIN = ("default", "mrope")


def read_rope(
    text: Fields,
    head_dim: int,
    *,
    theta: float = 10_000.0,
    fraction: float | None = None,
    sections: tuple[int, ...] | None = None,
    layout: RopeLayout = "interleaved",
) -> RopeConfig:
    """The keywords are the family's defaults. One without a `fraction` turns whole heads, and one without
    `sections` has a single position axis."""
    rope = _section(text)
    theta = rope.number("rope_theta", text.number("rope_theta", theta))
    if fraction is None:
        for fields in (text, rope):
            fields.expect(partial_rotary_factor=1.0)
    dim = int(head_dim * rope.number("partial_rotary_factor", text.number("partial_rotary_factor", fraction or 1.0)))
    if sections is not None:
        rope.expect(mrope_interleaved=layout == "interleaved")
        sections = rope.integers("mrope_section", sections)
        if len(sections) != 3 or (layout != "interleaved" and sum(sections) != dim // 2):
            raise rope.error("mrope_section", f"must be 3 numbers that add up to {dim // 2}, not {list(sections)}")
    scaling = _read_scaling(rope, text, dim // 2)
    for key in list(rope.values):
        if rope.prefix + key not in rope.consulted and key in rope:
            raise rope.error(key, "is not implemented for this kind of rotary embedding")
    return RopeConfig(dim, theta, scaling, sections, layout)


def _read_scaling(rope: Fields, text: Fields, pairs: int) -> RopeScaling | None:
    # A re-saved file can have both spellings, as "mrope" beside "yarn".
    kinds = [
        rope.choice(key, (*_PLAIN, "linear", "yarn", "llama3", "longrope"), "default") for key in ("rope_type", "type")
    ]
    kind = next((kind for kind in kinds if kind not in _PLAIN), None)
    key = "original_max_position_embeddings"
    rope.ignore(key)
    if kind is None:
        return None
    if kind == "linear":
        return LinearScaling(rope.number("factor"))
    original = (rope if key in rope else text).integer(key if key in rope or key in text else "max_position_embeddings")
    if kind == "llama3":
        fast, slow = rope.number("high_freq_factor"), rope.number("low_freq_factor")
        return Llama3Scaling(rope.number("factor"), original, fast, slow)

    factor = rope.number("factor") if "factor" in rope else text.integer("max_position_embeddings") / original
    if kind == "longrope":
        magnitude = math.sqrt(1 + math.log(max(factor, 1), max(original, 2)))
        short, _ = (_factors(rope, f"{length}_factor", pairs) for length in ("short", "long"))
        return LongRopeScaling(short, original, rope.number("attention_factor", magnitude))
    gain = 0.1 * math.log(max(factor, 1))
    above, below = (rope.number(key, 0, positive=False) for key in ("mscale", "mscale_all_dim"))
    magnitude = (1 + gain * above) / (1 + gain * below) if above and below else 1 + gain
    return YarnScaling(
        factor,
        original,
        rope.number("attention_factor", magnitude),
        rope.number("beta_fast", 32),
        rope.number("beta_slow", 1),
        rope.flag("truncate", True),
    )


def _factors(rope: Fields, key: str, pairs: int) -> tuple[float, ...]:
    if len(factors := rope.numbers(key)) != pairs or min(factors) <= 0:
        raise rope.error(key, f"must be {pairs} numbers above 0, one for each pair of channels")
    return factors


def context_of(text: Fields, rope: RopeConfig) -> int:
    context = text.integer("max_position_embeddings", 32_768, maximum=MAX_CONTEXT)
    if isinstance(rope.scaling, YarnScaling):
        return max(context, int(rope.scaling.factor * rope.scaling.original_context))
    if not isinstance(rope.scaling, LongRopeScaling) or context <= (original := rope.scaling.original_context):
        return context
    if _section(text).numbers("long_factor") == rope.scaling.factors:
        return context
    # The reference turns all of a longer sequence by the other factors, so no cache of its beginning would hold.
    warnings.warn(
        f"LongRoPE's two lists differ, so the context is {original:,} tokens, not {context:,}; "
        "to go further, override short_factor with the values of long_factor",
        stacklevel=2,
    )
    return original


def _section(text: Fields) -> Fields:
    newer, older = text.section("rope_parameters", {}), text.section("rope_scaling", {})
    merged = Fields({**newer.values, **older.values}, text.source, (older if older.values else newer).prefix)
    merged.consulted |= text.consulted
    return merged


def write_rope(rope: RopeConfig, head_dim: int) -> dict[str, Any]:
    values: dict[str, Any] = {"rope_type": "default", "rope_theta": rope.theta}
    if rope.dim != head_dim:
        values["partial_rotary_factor"] = rope.dim / head_dim
    if rope.sections is not None:
        values |= {"mrope_section": list(rope.sections), "mrope_interleaved": rope.layout == "interleaved"}
    match rope.scaling:
        case LinearScaling():
            values["rope_type"] = "linear"
        case Llama3Scaling(fast_turns=fast, slow_turns=slow):
            values |= {"rope_type": "llama3", "high_freq_factor": fast, "low_freq_factor": slow}
        case YarnScaling(fast_turns=fast, slow_turns=slow, magnitude=magnitude, truncate=truncate):
            values |= {"rope_type": "yarn", "beta_fast": fast, "beta_slow": slow}
            values |= {"attention_factor": magnitude, "truncate": truncate}
        case LongRopeScaling(factors=factors, magnitude=magnitude):
            values |= {"rope_type": "longrope", "attention_factor": magnitude}
            values |= {f"{length}_factor": list(factors) for length in ("short", "long")}
    if isinstance(rope.scaling, LinearScaling | Llama3Scaling | YarnScaling):
        values["factor"] = rope.scaling.factor
    if isinstance(rope.scaling, Llama3Scaling | YarnScaling | LongRopeScaling):
        values["original_max_position_embeddings"] = rope.scaling.original_context
    return {"rope_parameters": values}
