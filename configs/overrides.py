"""Applying a caller's changes to the values of a config.json."""

from collections.abc import Mapping
from typing import Any

from zoo.errors import ConfigError

SECTIONS = ("text_config", "vision_config")
# The publisher's configs of Qwen's speech models have the whole model under this key.
THINKER = "thinker_config"
_ROPE_OBJECTS = ("rope_scaling", "rope_parameters")
_ROPE_NUMBERS = ("rope_theta", "partial_rotary_factor")


def apply_overrides(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Objects are merged. In a nested config, a plain key changes `text_config`, and the top level if it is there."""
    if not isinstance(overrides, Mapping):
        raise ConfigError(f"overrides must be a dict of config.json keys, not {overrides!r}")
    if isinstance(thinker := values.get(THINKER), Mapping) and THINKER not in overrides:
        return {**values, THINKER: apply_overrides(thinker, overrides)}
    text = values.get("text_config")
    if not isinstance(text, Mapping):
        return _merged(values, _in_rope_spelling_of(values, overrides))
    outer = {key: value for key, value in overrides.items() if key in values or key in SECTIONS}
    inner = {key: value for key, value in overrides.items() if key not in outer or key in text.keys() - {"model_type"}}
    if isinstance(outer.get("text_config"), Mapping):
        inner |= outer.pop("text_config")
    return _merged({**values, "text_config": _merged(text, _in_rope_spelling_of(text, inner))}, outer)


def _in_rope_spelling_of(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Rotary settings have several spellings, and an override in one must not lose to the file's in another."""
    changes = dict(overrides)
    home = next((key for key in _ROPE_OBJECTS if isinstance(values.get(key), Mapping)), None)
    if home is None:
        return changes
    rope = {key: changes[key] for key in _ROPE_NUMBERS if key in changes and key in values[home]}
    for key in _ROPE_OBJECTS:
        if isinstance(changes.get(key), Mapping):
            rope |= changes.pop(key)
    if kind := rope.get("rope_type", rope.get("type")):
        rope |= {key: kind for key in ("rope_type", "type") if key in values[home]}
    return changes | {home: rope} if rope else changes


def _merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        both_objects = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        merged[key] = _merged(base[key], value) if both_objects else value
    return merged
