"""Any model, in a format of our own: config.json spells out its config, and tensors are named as in `params`."""

import dataclasses
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from zoo.checkpoint.names import NameTable
from zoo.checkpoint.reader import Listing
from zoo.configs import decoder, rope
from zoo.configs.added import is_unused
from zoo.configs.decoder import (
    AttentionConfig,
    BlockConfig,
    DecoderConfig,
    FeedForwardConfig,
    LatentAttentionConfig,
    MixerConfig,
)
from zoo.configs.fields import Fields
from zoo.configs.model import OWN_FAMILY, EncoderConfig, MediaTokens, ModelConfig
from zoo.configs.rope import RopeConfig
from zoo.encoders.encoder import ENCODERS
from zoo.errors import ConfigError
from zoo.families.family import Family
from zoo.language_model import LanguageModel
from zoo.layers.mixers.mixer import MIXERS, declared

_VERSION = 1
# Where a key can hold one of several classes, "kind" says which. A mixer or an encoder names its own.
_KINDS: dict[type, str] = {
    decoder.MlpConfig: "dense",
    decoder.MoeConfig: "routed",
    rope.LinearScaling: "linear",
    rope.YarnScaling: "yarn",
    rope.Llama3Scaling: "llama3",
    rope.LongRopeScaling: "longrope",
    rope.ProportionalScaling: "proportional",
}


def read_config(fields: Fields) -> ModelConfig:
    if (version := fields.integer("version")) > _VERSION:
        raise fields.error("version", f"is {version}, written by a later zoo; upgrade flax-zoo")
    text = _read(fields, "decoder", decoder.DecoderConfig)
    if "vision" not in fields:
        return ModelConfig(OWN_FAMILY, text)
    tokens = _read_object(fields.section("media_tokens"), MediaTokens, checked=False)
    return ModelConfig(OWN_FAMILY, text, _read(fields, "vision", EncoderConfig), tokens)


def write_config(config: ModelConfig) -> dict[str, Any]:
    parts = {name: _written(part) for name in ("decoder", "vision", "media_tokens") if (part := getattr(config, name))}
    return {"model_type": OWN_FAMILY, "version": _VERSION, **parts}


def name_table(config: ModelConfig, listing: Listing) -> NameTable:
    table = NameTable(LanguageModel(config))
    for path in table.weights:
        dotted = ".".join(map(str, path))
        table.add(dotted, dotted)
    return table


def _kinds_in(registry: Mapping[type, Any]) -> dict[type, str]:
    return {config: declared(module, "kind") for config, module in registry.items()}


def _written(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return list(map(_written, value))
    if not dataclasses.is_dataclass(value):
        return value
    kinds = _KINDS | _kinds_in(MIXERS | ENCODERS)
    kind = {"kind": kinds[type(value)]} if type(value) in kinds else {}
    fields = {field: getattr(value, field.name) for field in dataclasses.fields(value) if not is_unused(value, field)}
    return kind | {field.name: _written(x) for field, x in fields.items() if x is not None or field.default is not None}


def _read(fields: Fields, key: str, hint: Any, *, checked: bool = True) -> Any:
    """The value of a key, as the type that its dataclass declares. Only in our own must numbers be above 0."""
    origin, options = typing.get_origin(hint), typing.get_args(hint)
    if hint in (decoder.MixerConfig, EncoderConfig):
        name, registry = ("encoder", ENCODERS) if hint is EncoderConfig else ("mixer", MIXERS)
        by_kind = {kind: config for config, kind in _kinds_in(registry).items()}
        if (kind := fields.section(key).get("kind")) not in list(by_kind):
            raise fields.error(key, f"is of the kind {kind!r}, which no {name} has; import the code that defines it")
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
        return fields.number(key, positive=key not in ("min_log_decay", "rope_theta"))
    if checked and hint is int:
        return fields.integer(key, minimum=0 if key == "blank_token" else 1)
    return fields.flag(key) if hint is bool else fields.get(key)


def _read_object(fields: Fields, config: Any, *, checked: bool = True) -> Any:
    hints = typing.get_type_hints(config)
    if unknown := sorted(fields.values.keys() - {*hints, "kind"}):
        raise fields.error(unknown[0], f"is not known; the keys here are {', '.join(hints)}")
    keys = [
        one.name
        for one in dataclasses.fields(config)
        if one.name in fields.values or one.default is dataclasses.MISSING
    ]
    is_ours = checked and config.__module__.startswith("zoo.")
    return config(**{key: _read(fields, key, hints[key], checked=is_ours) for key in keys})


CUSTOM = Family((OWN_FAMILY,), read_config, write_config, name_table, in_transformers=False)


def hybrid(
    *,
    vocab_size: int,
    width: int,
    mixers: Sequence[MixerConfig],
    feed_forwards: FeedForwardConfig | Sequence[FeedForwardConfig],
    rope: RopeConfig | None = None,
    context_length: int = 32_768,
    tied_head: bool = False,
    vision: EncoderConfig | None = None,
    media_tokens: MediaTokens | None = None,
) -> ModelConfig:
    """A config for `zoo.random`, with one layer for each of `mixers`.

    Args:
        feed_forwards: One for all layers, or one for each.
        rope: By default as many channels turn as every attention layer allows.
        vision, media_tokens: The config of a `zoo.Encoder`, and the placeholders that its features replace.
    """
    _check_parts("mixers", mixers, tuple(MIXERS))
    if isinstance(feed_forwards, FeedForwardConfig):
        feed_forwards = [feed_forwards] * len(mixers)
    _check_parts("feed_forwards", feed_forwards, typing.get_args(FeedForwardConfig))
    if len(feed_forwards) != len(mixers):
        raise ConfigError(f"there are {len(mixers)} mixers, but {len(feed_forwards)} feed_forwards")
    if not isinstance(rope, RopeConfig | None):
        raise ConfigError(f"rope must be a RopeConfig, not {rope!r}")
    blocks = tuple(map(BlockConfig, mixers, feed_forwards))
    text = DecoderConfig(vocab_size, width, blocks, rope or _rope_for(mixers), context_length, tied_head=tied_head)
    # Reading it back checks every number, and that it can be saved.
    return read_config(Fields(write_config(ModelConfig(OWN_FAMILY, text, vision, media_tokens)), "zoo.hybrid"))


def _check_parts(name: str, parts: Any, allowed: tuple[type, ...]) -> None:
    if not isinstance(parts, list | tuple) or not parts or not all(isinstance(part, allowed) for part in parts):
        classes = ", ".join(option.__name__ for option in allowed)
        raise ConfigError(f"{name} must be a list of one or more of {classes}, not {parts!r}")


def _rope_for(mixers: Sequence[MixerConfig]) -> RopeConfig:
    shared_keys = [mixer.rope_dim for mixer in mixers if isinstance(mixer, LatentAttentionConfig)]
    heads = [mixer.head_dim // 2 * 2 for mixer in mixers if isinstance(mixer, AttentionConfig)]
    return RopeConfig(min(shared_keys or heads, default=2))
