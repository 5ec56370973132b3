"""`load` and `random`."""

import os
from collections.abc import Mapping
from typing import Any

from jax.sharding import Mesh
from jax.typing import DTypeLike

from zoo.api.model import Model
from zoo.api.opening import open_checkpoint
from zoo.api.request import Request
from zoo.checkpoint.gguf.files import find_gguf
from zoo.checkpoint.quantized import safetensors_reader
from zoo.checkpoint.reader import Reader, own_reader
from zoo.checkpoint.source import open_file, open_source
from zoo.compiling import keep_programs
from zoo.configs.model import ModelConfig
from zoo.configs.presets import PRESETS
from zoo.configs.vae import VAE_PRESETS, VaeConfig
from zoo.engine.settings import Settings, check_setting
from zoo.errors import InputError
from zoo.families.registry import read_sight
from zoo.inputs.processor import Processor
from zoo.language_model import random_params
from zoo.models.explicit import with_auto_axes
from zoo.vae.loading import load_vae, random_vae


@with_auto_axes
def load(
    model: str | os.PathLike[str],
    *,
    dtype: DTypeLike | None = None,
    mesh: Mesh | str | None = None,
    quantize: str | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    check_memory: bool = True,
    progress: bool | None = None,
    **options: Any,
) -> Any:
    """Open a folder, a hub repository or a GGUF file as a `Model`, or a diffusers checkpoint or single file as a `Vae`.

    Args:
        dtype: "float32", "bfloat16" or "float16". The default suits the device.
        mesh: A `Mesh`, sizes such as "data=2,expert=4", "local" for this host's devices, or "single". By default
            a model is spread over every device.
        quantize: "int8", "mixed4", "int4" or another `WeightFormat`'s kind, to hold the decoder in fewer bits.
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
    keep_programs()
    reader = file_reader(model, revision, subfolder, request)
    if reader is None and (file := open_file(model, revision=revision, subfolder=subfolder)):
        request.refuse_for_vae(file.name)
        return load_vae(file, {}, overrides or {}, dtype=dtype, mesh=request.vae_mesh, progress=progress)
    if reader is None:
        source = open_source(model, revision=revision, subfolder=subfolder, text_only=request.only == "text")
        if is_diffusers(values := source.read_json("config.json")):
            request.refuse_for_vae(source.name)
            return load_vae(source, values, overrides or {}, dtype=dtype, mesh=request.vae_mesh, progress=progress)
        reader = safetensors_reader(source)
    opened = open_checkpoint(os.fspath(model), reader, reader.files(), overrides, request, check_memory=check_memory)
    return opened.model(opened.placement.read(opened.origin.tensors, progress))


@with_auto_axes
def random(
    model: str | ModelConfig | VaeConfig,
    *,
    dtype: DTypeLike | None = None,
    mesh: Mesh | str | None = None,
    quantize: str | None = None,
    seed: int = 0,
) -> Any:
    """A preset or a config with random weights, made on the device. It has no tokenizer, so give it token ids."""
    check_setting("seed", seed)
    request = Request.of(dtype, mesh, quantize=quantize)
    keep_programs()
    presets: dict[str, ModelConfig | VaeConfig] = {**PRESETS, **VAE_PRESETS}
    config = presets.get(model.lower()) if isinstance(model, str) else model
    if isinstance(config, VaeConfig):
        request.refuse_for_vae("this")
        return random_vae(config, dtype=dtype, mesh=request.vae_mesh, seed=seed)
    if not isinstance(config, ModelConfig):
        raise InputError(f"{model!r} is neither a config nor a preset; the presets are {', '.join(presets)}")
    params = random_params(config, seed, request.dtype, request.quantize, request.mesh_for(config))
    return Model(config, params, request.dtype, Processor(config, sight=read_sight(config, {})), Settings(), None)


def file_reader(model: object, revision: str | None, subfolder: str | None, request: Request) -> Reader | None:
    """For a checkpoint that is no folder of safetensors. A user's reader comes first."""
    if (reader := own_reader(model, revision, subfolder)) or (found := find_gguf(model, revision, subfolder)) is None:
        return reader
    from zoo.checkpoint.gguf.reader import GgufReader

    return GgufReader(*found, text_only=request.only == "text")


def is_diffusers(values: Mapping[str, Any]) -> bool:
    return "_class_name" in values and "model_type" not in values
