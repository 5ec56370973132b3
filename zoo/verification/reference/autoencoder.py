"""A VAE beside diffusers', stage by stage. As with a language model, each stage starts from our result so far."""

import functools
import json
from pathlib import Path
from typing import Any

import diffusers
import jax
import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file

from zoo.configs.vae import VaeConfig
from zoo.errors import NoReferenceError
from zoo.layers.weights import Params, bind
from zoo.vae.autoencoder import VaeDecoder, VaeEncoder
from zoo.vae.model import Vae
from zoo.verification.reference.staging import quiet, staged
from zoo.verification.report import Step

_HALVES = {"encoder": VaeEncoder, "decoder": VaeDecoder}


def compare_autoencoder(vae: Vae, picture: Image.Image, file: Path | None) -> list[Step]:
    """`file` is the single file that the VAE came from, if any. Latents are raw: diffusers' class does not scale."""
    pixels = vae.to_pixels(picture, crop="multiple", raw=True)
    posterior = vae.posterior_fn(vae.params, pixels, raw=True)
    steps: list[Step] = []
    with staged(vae.origin) as folder, quiet(diffusers), torch.no_grad():
        theirs = _load(folder, file)
        for half, given in (("encoder", pixels), ("decoder", posterior.mean)):
            results = _each_stage(vae.config, half, vae.params[half], given)
            for (name, module), result in zip(_stages(theirs, half), results, strict=True):
                module.register_forward_hook(functools.partial(_replace, steps, name, result))
        # These two steps are the public calls, which are compiled whole.
        encoded = theirs.encode(_to_torch(pixels)).latent_dist
        both = torch.cat([encoded.mean, encoded.logvar], dim=1)
        steps.append(_step("latents", np.concatenate(posterior, axis=-1), both))
        decoded = theirs.decode(_to_torch(posterior.mean)).sample
        return [*steps, _step("pixels", vae.decode_fn(vae.params, posterior.mean, raw=True), decoded)]


def _load(folder: Path, file: Path | None) -> Any:
    # Reading the config allowed only the two classes that we implement.
    kind = getattr(diffusers, json.loads((folder / "config.json").read_bytes())["_class_name"])
    if file is not None:
        # Given as tensors, because diffusers takes a file with any other suffix for a pickle.
        return kind.from_single_file(load_file(file), config=str(folder), local_files_only=True).float().eval()
    model, found = kind.from_pretrained(folder, use_safetensors=True, output_loading_info=True)
    if missing := sorted(found["missing_keys"]):
        raise NoReferenceError(f"diffusers finds no tensor in this checkpoint for its weight {missing[0]}")
    return model.float().eval()


@functools.partial(jax.jit, static_argnums=(0, 1))
def _each_stage(config: VaeConfig, half: str, params: Params, x: jax.Array) -> list[jax.Array]:
    results = []
    for stage in bind(_HALVES[half], config, params=params).stages():
        results.append(x := stage(x))
    return results


def _stages(model: Any, half: str) -> list[tuple[str, Any]]:
    """diffusers' modules that end where our stages do, in order, by the names of their tensors."""
    own, names = getattr(model, half), {module: name for name, module in model.named_modules()}
    first, last = own.mid_block.resnets
    middle = [first, *own.mid_block.attentions, last]
    if half == "encoder":
        levels = [stage for level in own.down_blocks for stage in (*level.resnets, *(level.downsamplers or ()))]
        stages = [own.conv_in, *levels, *middle, own.conv_out, model.quant_conv]
    else:
        levels = [stage for level in own.up_blocks for stage in (*level.resnets, *(level.upsamplers or ()))]
        stages = [model.post_quant_conv, own.conv_in, *middle, *levels, own.conv_out]
    return [(names[stage], stage) for stage in stages if stage is not None]


def _replace(steps: list[Step], name: str, ours: jax.Array, module: Any, given: Any, theirs: torch.Tensor) -> Any:
    steps.append(_step(name, ours, theirs))
    return _to_torch(ours)


def _step(name: str, ours: Any, theirs: torch.Tensor) -> Step:
    # As one vector, since a grey pixel is all zeros.
    return Step.of_vectors(name, np.ravel(ours), theirs.permute(0, 2, 3, 1).numpy().ravel())


def _to_torch(array: Any) -> torch.Tensor:
    return torch.tensor(np.asarray(array)).permute(0, 3, 1, 2)
