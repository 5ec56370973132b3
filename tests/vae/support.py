"""Tiny diffusers VAEs with every weight random, and a real photograph."""

import json

import diffusers
import numpy as np
import torch
from safetensors.torch import load_file, save_file
from skimage import data

WEIGHTS = "diffusion_pytorch_model.safetensors"
HALF_WEIGHTS = "diffusion_pytorch_model.fp16.safetensors"
MEAN, STD = [0.3, -1.2, 0.8, 0.1, -0.4], [0.5, 2.0, 1.3, 0.9, 3.1]

# diffusers' options, and the offset and scale that its pipelines apply to raw latents.
VARIANTS = {
    "plain": ({"block_out_channels": (6, 12), "shift_factor": None}, 0.0, 0.18215),
    "shifted": (
        {
            "block_out_channels": (6, 9, 15, 15),
            "use_quant_conv": False,
            "use_post_quant_conv": False,
            "scaling_factor": 2.0,
            "shift_factor": 0.25,
        },
        0.25,
        2.0,
    ),
    "per-channel": (
        {
            "block_out_channels": (9, 6),
            "layers_per_block": 2,
            "mid_block_add_attention": False,
            "use_quant_conv": False,
            "scaling_factor": 0.5,
            "latents_mean": MEAN,
            "latents_std": STD,
        },
        np.float32(MEAN),
        0.5 / np.float32(STD),
    ),
}
PHOTO = data.chelsea()[::4, ::5][:72, :88].astype(np.float32) / 127.5 - 1
PIXELS = np.stack([PHOTO, PHOTO[::-1, :, ::-1]])
# As large as LATENTS decode to. Tests keep to few shapes, since each one compiles.
SMALL = PIXELS[:1, 20:34, 30:48]
LATENTS = np.random.default_rng(0).normal(size=(1, 7, 9, 5)).astype(np.float32)


def build_reference(folder, options, kind=diffusers.AutoencoderKL):
    levels = len(options["block_out_channels"])
    reference = kind(
        down_block_types=("DownEncoderBlock2D",) * levels,
        up_block_types=("UpDecoderBlock2D",) * levels,
        latent_channels=5,
        norm_num_groups=3,
        **options,
    )
    generator = torch.Generator().manual_seed(0)
    for name, tensor in reference.requires_grad_(False).named_parameters():
        tensor.normal_(0, tensor[0].numel() ** -0.5 if tensor.ndim > 1 else 0.3, generator=generator)
        tensor += "norm" in name and name.endswith("weight")
    if hasattr(reference, "bn"):
        reference.bn.running_mean.normal_(generator=generator)
        reference.bn.running_var.uniform_(0.01, 3, generator=generator)
    reference.save_pretrained(folder)
    return reference.eval()


def to_torch(array):
    return torch.tensor(np.asarray(array)).permute(0, 3, 1, 2)


def from_torch(tensor):
    return tensor.detach().permute(0, 2, 3, 1).numpy()


def edited(folder, target, *, tensors=None, file=WEIGHTS, **config):
    target.mkdir()
    (target / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    save_file(tensors or load_file(folder / WEIGHTS), target / file)
    return target


def assert_same_tensors(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert found[name].dtype == tensor.dtype and torch.equal(found[name], tensor), name


def with_one(array, value):
    changed = array.copy()
    changed[0, -1, -1, -1] = value
    return changed
