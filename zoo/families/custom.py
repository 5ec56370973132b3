"""Any text decoder, in a format of our own: config.json spells out its config, and tensors are named as in `params`."""

import dataclasses
import types
import typing
from typing import Any, Literal

from zoo.checkpoint.names import NameTable
from zoo.checkpoint.shards import Listing
from zoo.configs import decoder, rope
from zoo.configs.fields import Fields
from zoo.configs.model import OWN_FAMILY, ModelConfig
from zoo.families.family import Family
from zoo.layers.mixers.mixer import MIXERS, declared
from zoo.models.weights import LanguageModel

_VERSION = 1
# Where a key can hold one of several classes, "kind" says which. A mixer names its own.
_KINDS: dict[type, str] = {
    decoder.MlpConfig: "dense",
    decoder.MoeConfig: "routed",
    rope.LinearScaling: "linear",
    rope.YarnScaling: "yarn",
    rope.Llama3Scaling: "llama3",
}


def read_config(fields: Fields) -> ModelConfig:
    if (version := fields.integer("version")) > _VERSION:
        raise fields.error("version", f"is {version}, written by a later zoo; upgrade flax-zoo")
    return ModelConfig(OWN_FAMILY, _read(fields, "decoder", decoder.DecoderConfig))


def write_config(config: ModelConfig) -> dict[str, Any]:
    return {"model_type": OWN_FAMILY, "version": _VERSION, "decoder": _written(config.decoder)}


def name_table(config: ModelConfig, listing: Listing) -> NameTable:
    table = NameTable(LanguageModel(config))
    for path in table.weights:
        dotted = ".".join(map(str, path))
        table.add(dotted, dotted)
    return table


def _mixer_kinds() -> dict[type, str]:
    return {config: declared(mixer, "kind") for config, mixer in MIXERS.items()}


def _written(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return list(map(_written, value))
    if not dataclasses.is_dataclass(value):
        return value
    kinds = _KINDS | _mixer_kinds()
    kind = {"kind": kinds[type(value)]} if type(value) in kinds else {}
    fields = {field: getattr(value, field.name) for field in dataclasses.fields(value)}
    return kind | {field.name: _written(x) for field, x in fields.items() if x is not None or field.default is not None}


def _read(fields: Fields, key: str, hint: Any, *, checked: bool = True) -> Any:
    """The value of a key, as the type that its dataclass declares. Only in our own must numbers be above 0."""
    origin, options = typing.get_origin(hint), typing.get_args(hint)
    if hint is decoder.MixerConfig:
        by_kind = {kind: config for config, kind in _mixer_kinds().items()}
        if (kind := fields.section(key).get("kind")) not in list(by_kind):
            raise fields.error(key, f"is of the kind {kind!r}, which no mixer has; import the code that defines it")
        return _read_object(fields.section(key), by_kind[kind])
    if origin is Literal:
        return fields.choice(key, options)
    if origin is tuple and options[0] is int:
        return fields.integers(key)
    if origin is tuple:
        listed = {f"{key}[{index}]": item for index, item in enumerate(fields.sequence(key))}
        if checked and not listed:
            raise fields.error(key, "is empty")
        items = Fields(listed, fields.source, fields.prefix)
        return tuple(_read(items, name, options[0], checked=checked) for name in listed)
    if origin in (types.UnionType, typing.Union):
        classes = [option for option in options if option is not types.NoneType]
        if key not in fields and len(classes) < len(options):
            return None
        if len(classes) == 1 or not all(option in _KINDS for option in classes):
            return _read(fields, key, classes[0] if len(classes) == 1 else Any, checked=checked)
        by_kind = {_KINDS[option]: option for option in classes}
        return _read(fields, key, by_kind[fields.section(key).choice("kind", by_kind)])
    if dataclasses.is_dataclass(hint):
        return _read_object(fields.section(key), hint)
    if checked and hint is float:
        return fields.number(key, positive=key != "min_log_decay")
    if checked and hint is int:
        return fields.integer(key)
    return fields.flag(key) if hint is bool else fields.get(key)


def _read_object(fields: Fields, config: Any) -> Any:
    hints = typing.get_type_hints(config)
    if unknown := sorted(fields.values.keys() - {*hints, "kind"}):
        raise fields.error(unknown[0], f"is not known; the keys here are {', '.join(hints)}")
    keys = [
        one.name
        for one in dataclasses.fields(config)
        if one.name in fields.values or one.default is dataclasses.MISSING
    ]
    is_ours = config.__module__.startswith("zoo.")
    return config(**{key: _read(fields, key, hints[key], checked=is_ours) for key in keys})


CUSTOM = Family((OWN_FAMILY,), read_config, write_config, name_table, in_transformers=False)
