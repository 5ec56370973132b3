"""`load` and `random`."""

import dataclasses
import json
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np
from jax.typing import DTypeLike

from zoo.api.dtypes import resolve_dtype
from zoo.api.head import head_rows_of, read_with_head_rows
from zoo.api.model import Model
from zoo.api.vae import load_vae, random_vae
from zoo.checkpoint.origin import Origin
from zoo.checkpoint.read import read_params
from zoo.checkpoint.shards import open_tensors, read_index
from zoo.checkpoint.source import Source, open_source
from zoo.checkpoint.tensors import StoredTensor
from zoo.configs.fields import parse_json
from zoo.configs.model import ModelConfig
from zoo.configs.overrides import apply_overrides
from zoo.configs.presets import PRESETS
from zoo.configs.processor_files import read_image_settings, read_video_settings
from zoo.configs.vae import VAE_PRESETS, VaeConfig
from zoo.errors import ConfigError, InputError
from zoo.families.prefixes import Prefixes
from zoo.families.registry import PATCH_SIZES, default_sight, read_config
from zoo.generation.settings import Settings, check_setting, read_defaults
from zoo.inputs.chat import read_chat_template
from zoo.inputs.processor import Processor, Sight
from zoo.inputs.tokenizer import read_tokenizer
from zoo.layers.weights import initialize
from zoo.models.weights import ModelWeights

_PARTS = {"text": "decoder", "vision": "tower"}


def load(
    model: str | os.PathLike[str],
    *,
    dtype: DTypeLike | None = None,
    mesh: None = None,
    quantize: None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    only: Literal["text", "vision"] | None = None,
    lm_head_token_ids: Sequence[int] | None = None,
    weight_prefix: str | None = None,
    lm_head_prefix: str | None = None,
    progress: bool | None = None,
) -> Any:
    """Open a folder or a hub repository as a `Model`, or as a `Vae` if it is a diffusers checkpoint.

    Args:
        dtype: "float32", "bfloat16" or "float16". The default suits the device.
        mesh, quantize: Not implemented yet. A model runs unquantised on the default device.
        overrides: Keys of config.json to change, such as {"rope_scaling": {"rope_type": "yarn", "factor": 4}}.
        only: Fetch and load the decoder alone, or the vision tower alone.
        lm_head_token_ids: Keep only these tokens' rows of the head. Logits then come in this order.
        weight_prefix, lm_head_prefix: Where the decoder's and the head's tensors are, if under unusual names.
        progress: Whether to show a progress bar. By default terminals and notebooks get one.
    """
    held_in = resolve_dtype(dtype)
    for name, value in (("mesh", mesh), ("quantize", quantize)):
        if value is not None:
            raise InputError(f"{name}={value!r} is not implemented; a model runs unquantised on the default device")
    if only not in (None, *_PARTS):
        raise InputError(f'only must be "text" or "vision", not {only!r}')
    if only == "vision" and lm_head_token_ids is not None:
        raise InputError('lm_head_token_ids applies to the decoder, which only="vision" leaves out')
    prefixes = Prefixes(weight_prefix, lm_head_prefix)
    source = open_source(model, revision=revision, subfolder=subfolder)
    files = source.small_files()
    values = parse_json(files["config.json"], "config.json")
    if is_diffusers(values):
        for name, option in {"only": only, "lm_head_token_ids": lm_head_token_ids, **vars(prefixes)}.items():
            if option is not None:
                raise InputError(f"{name}={option!r} applies to language models, and {source.name} is a VAE")
        return load_vae(source, apply_overrides(values, overrides or {}), dtype=dtype, progress=progress)

    # Everything small is checked before any weight is fetched.
    config = read_config(values, overrides)
    if only == "vision" and config.vision is None:
        raise InputError(f"{source.name} has no vision tower")
    head_rows = head_rows_of(config.decoder, lm_head_token_ids)
    if overrides:
        files["config.json"] = json.dumps(apply_overrides(values, overrides), indent=2).encode()
    tokenizer = read_tokenizer(files)
    defaults = read_defaults(files, tokenizer.eos_token_id if tokenizer else None)
    processor = Processor(
        config, tokenizer, read_chat_template(files), None if only == "text" else _read_sight(config, files)
    )

    tensors = _open_part(source, config, prefixes, only)
    config, twins = _settle_tied_head(config, prefixes, tensors)
    listing = {name: tensor.shape for name, tensor in tensors.items()}
    table = prefixes.name_table(config, listing)
    if only is not None:
        table.keep(_PARTS[only])
    table.check(listing, source.name)
    if head_rows is None:
        params = read_params(table, tensors, held_in, progress=progress)
    else:
        config, params = read_with_head_rows(config, table, tensors, held_in, head_rows, progress=progress)
    origin = Origin(files, table, tensors, twins=twins, head_reduced=head_rows is not None)
    return Model(config, params, held_in, processor, defaults, origin)


def random(model: str | ModelConfig | VaeConfig, *, dtype: DTypeLike | None = None, seed: int = 0) -> Any:
    """A preset or a config with random weights, made on the device. It has no tokenizer, so give it token ids."""
    check_setting("seed", seed)
    presets: dict[str, ModelConfig | VaeConfig] = {**PRESETS, **VAE_PRESETS}
    config = presets.get(model.lower()) if isinstance(model, str) else model
    if isinstance(config, VaeConfig):
        return random_vae(config, dtype=dtype, seed=seed)
    if not isinstance(config, ModelConfig):
        raise InputError(f"{model!r} is neither a config nor a preset; the presets are {', '.join(presets)}")
    held_in, processor = resolve_dtype(dtype), Processor(config, sight=default_sight(config))
    params = initialize(ModelWeights(config), key=jax.random.key(seed), dtype=held_in)
    return Model(config, params, held_in, processor, Settings(), None)


def is_diffusers(values: Mapping[str, Any]) -> bool:
    return "_class_name" in values and "model_type" not in values


def _read_sight(config: ModelConfig, files: Mapping[str, bytes]) -> Sight | None:
    sight = default_sight(config)
    if sight is None:
        return None
    images, videos = read_image_settings(files, sight.images), read_video_settings(files, sight.videos)
    for key in PATCH_SIZES:
        if wrong := {getattr(images, key), getattr(videos, key)} - {getattr(config.vision, key)}:
            raise ConfigError(
                f"the preprocessor's {key} is {wrong.pop()}, but the tower's is {getattr(config.vision, key)}"
            )
    return dataclasses.replace(sight, images=images, videos=videos)


def _open_part(source: Source, config: ModelConfig, prefixes: Prefixes, only: str | None) -> dict[str, StoredTensor]:
    if only is None:
        return open_tensors(source, "model")
    names = read_index(source, "model") or open_tensors(source, "model")
    table = prefixes.name_table(config, dict.fromkeys(names))
    others = {entry.name for path, entries in table.entries.items() if path[0] != _PARTS[only] for entry in entries}
    return open_tensors(
        source, "model", lambda name: name not in others and (only == "text" or not table.skipped.match(name))
    )


def _settle_tied_head(
    config: ModelConfig, prefixes: Prefixes, tensors: Mapping[str, StoredTensor]
) -> tuple[ModelConfig, dict[str, str]]:
    """The config, and `Origin.twins`, for a tied model that may store a head too.

    Fine-tunes often train their own head but leave `tie_word_embeddings` set. As in transformers, it is used.
    """
    if not config.decoder.tied_head or not any(name.endswith(prefixes.head_name) for name in tensors):
        return config, {}
    untied = dataclasses.replace(config, decoder=dataclasses.replace(config.decoder, tied_head=False))
    entries = prefixes.name_table(untied, dict.fromkeys(tensors)).entries
    embedding, head = (tensors.get(entries["decoder", part, "weight"][0].name) for part in ("embedding", "head"))
    if embedding is None or head is None:
        return config, {}
    if np.array_equal(embedding.read(), head.read()):
        return config, {embedding.name: head.name}
    warnings.warn(f"tie_word_embeddings is set, but {head.name} differs from the embedding; using both", stacklevel=3)
    return untied, {}
