"""`load` and `random`."""

import dataclasses
import json
import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from zoo.api.head import with_head_rows
from zoo.api.model import Model
from zoo.api.remedies import check_fit
from zoo.api.request import PARTS, Request
from zoo.api.vae_loading import load_vae, random_vae
from zoo.checkpoint.formats import as_unquantized
from zoo.checkpoint.names import NameTable
from zoo.checkpoint.origin import Origin
from zoo.checkpoint.shards import open_tensors, read_index
from zoo.checkpoint.source import open_file, open_source
from zoo.checkpoint.tensors import StoredTensor
from zoo.configs.fields import Fields, parse_json
from zoo.configs.model import ModelConfig
from zoo.configs.overrides import apply_overrides
from zoo.configs.presets import PRESETS
from zoo.configs.processor_files import read_image_settings, read_video_settings
from zoo.configs.quantization import read_fp8_format
from zoo.configs.vae import VAE_PRESETS, VaeConfig
from zoo.errors import ConfigError, InputError
from zoo.families.prefixes import Prefixes
from zoo.families.registry import PATCH_SIZES, default_sight, read_config
from zoo.generation.settings import Settings, check_setting, read_defaults
from zoo.inputs.chat import read_chat_template
from zoo.inputs.processor import Processor, Sight
from zoo.inputs.tokenizer import read_tokenizer
from zoo.models.explicit import with_auto_axes
from zoo.models.weights import random_params


@with_auto_axes
def load(
    model: str | os.PathLike[str],
    *,
    dtype: DTypeLike | None = None,
    mesh: Mesh | str | None = None,
    quantize: Literal["int8", "int4"] | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    check_memory: bool = True,
    progress: bool | None = None,
    **options: Any,
) -> Any:
    """Open a folder or a hub repository as a `Model`, or a diffusers checkpoint or single file as a `Vae`.

    Args:
        dtype: "float32", "bfloat16" or "float16". The default suits the device.
        mesh: A `Mesh`, sizes such as "data=2,expert=4", "local" for this host's devices, or "single". By default
            a model is spread over every device.
        quantize: Hold the decoder's matrices in 8 or 4 bits.
        overrides: Keys of config.json to change, such as {"rope_scaling": {"rope_type": "yarn", "factor": 4}}.
        check_memory: Refuse a model whose memory plan does not fit, before any weight is read.
        progress: Whether to show a progress bar. By default terminals and notebooks get one.
        options: For language models:
            only: "text" or "vision", to fetch and load the decoder alone or the tower alone.
            lm_head_token_ids: Keep only these tokens' rows of the head. Logits then come in this order.
            weight_prefix, lm_head_prefix: Where the decoder's and the head's tensors are, if under unusual names.
            cpu_expert_layers: Keep and compute the routed experts of this many first layers on the CPU.
            disk_experts: Leave the other routed experts in the checkpoint, behind a cache on the device.
            expert_cache_size, pin_experts, disk_expert_read_threads: That cache's experts in each layer, whether
                it is fed from a copy in pinned host memory, and otherwise by how many threads.
            context, batch, pixels: The workload that the memory plan is for. They limit nothing.
    """
    request = Request.of(dtype, mesh, quantize=quantize, **options)
    if file := open_file(model, revision=revision, subfolder=subfolder):
        request.refuse_for_vae(file.name)
        return load_vae(file, {}, overrides or {}, dtype=dtype, mesh=request.vae_mesh, progress=progress)
    source = open_source(model, revision=revision, subfolder=subfolder)
    files = source.small_files()
    values = parse_json(files["config.json"], "config.json")
    if is_diffusers(values):
        request.refuse_for_vae(source.name)
        return load_vae(source, values, overrides or {}, dtype=dtype, mesh=request.vae_mesh, progress=progress)

    # Everything small is checked before any weight is fetched.
    config, fp8 = read_config(values, overrides), read_fp8_format(Fields(values))
    request.check(config, source.name)
    if overrides:
        files["config.json"] = json.dumps(apply_overrides(values, overrides), indent=2).encode()
    tokenizer = read_tokenizer(files)
    defaults = read_defaults(files, tokenizer.eos_token_id if tokenizer else None)
    sight = None if request.only == "text" else _read_sight(config, files)
    processor = Processor(config, tokenizer, read_chat_template(files), sight)

    names = read_index(source, "model") or open_tensors(source, "model")
    table = request.prefixes.name_table(config, dict.fromkeys(names), fp8)
    wanted = _wanted_tensors(table, request.only)
    if check_memory:
        placement = request.placement(config, table)
        check_fit(source.name, placement, request.plan(config, placement))

    tensors = open_tensors(source, "model", wanted)
    config, twins = _settle_tied_head(config, request.prefixes, tensors)
    listing = {name: tensor.shape for name, tensor in tensors.items()}
    placement = request.placement(config, request.prefixes.name_table(config, listing, fp8))
    placement.table.check(listing, source.name)
    params = placement.read(tensors, progress)
    origin = Origin(files, placement.table, tensors, twins=twins, head_reduced=placement.head_rows is not None)
    config = with_head_rows(config, placement.head_rows)
    return Model(config, params, request.dtype, processor, defaults, origin, offload=request.offload)


@with_auto_axes
def random(
    model: str | ModelConfig | VaeConfig,
    *,
    dtype: DTypeLike | None = None,
    mesh: Mesh | str | None = None,
    quantize: Literal["int8", "int4"] | None = None,
    seed: int = 0,
) -> Any:
    """A preset or a config with random weights, made on the device. It has no tokenizer, so give it token ids."""
    check_setting("seed", seed)
    request = Request.of(dtype, mesh, quantize=quantize)
    presets: dict[str, ModelConfig | VaeConfig] = {**PRESETS, **VAE_PRESETS}
    config = presets.get(model.lower()) if isinstance(model, str) else model
    if isinstance(config, VaeConfig):
        request.refuse_for_vae("this")
        return random_vae(config, dtype=dtype, mesh=request.vae_mesh, seed=seed)
    if not isinstance(config, ModelConfig):
        raise InputError(f"{model!r} is neither a config nor a preset; the presets are {', '.join(presets)}")
    params = random_params(config, seed, request.dtype, request.quantize, request.mesh_for(config))
    return Model(config, params, request.dtype, Processor(config, sight=default_sight(config)), Settings(), None)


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


def _wanted_tensors(table: NameTable, only: str | None) -> Callable[[str], bool]:
    if only is None:
        return lambda name: True
    entries = (entry for path, group in table.entries.items() if path[0] != PARTS[only] for entry in group)
    others = {name for entry in entries for name in entry.stored_shapes()}
    return lambda name: name not in others and (only == "text" or not table.skipped.match(name))


def _settle_tied_head(
    config: ModelConfig, prefixes: Prefixes, tensors: Mapping[str, StoredTensor]
) -> tuple[ModelConfig, dict[str, str]]:
    """The config, and `Origin.twins`, for a tied model that may store a head too.

    Fine-tunes often train their own head but leave `tie_word_embeddings` set. As in transformers, it is used.
    """
    names, quantized = as_unquantized(dict.fromkeys(tensors), None)
    if not config.decoder.tied_head or not any(name.endswith(prefixes.head_name) for name in names):
        return config, {}
    untied = dataclasses.replace(config, decoder=dataclasses.replace(config.decoder, tied_head=False))
    entries = prefixes.name_table(untied, names).entries
    embedding, head = (entries["decoder", part, "weight"][0].name for part in ("embedding", "head"))
    if embedding not in names or head not in names:
        return config, {}
    # `save` writes a quantised head only if it is the model's own.
    if not quantized.keys() & {embedding, head} and np.array_equal(tensors[embedding].read(), tensors[head].read()):
        return config, {embedding: head}
    warnings.warn(f"tie_word_embeddings is set, but {head} differs from the embedding; using both", stacklevel=3)
    return untied, {}
