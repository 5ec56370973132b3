"""The vision towers at full size with random weights, in bfloat16 on one GPU.

python -m benchmarks.towers
"""

import argparse
import dataclasses
from typing import Any

import numpy as np

from benchmarks import harness
from benchmarks.harness import Figures, median_seconds, timed

SIDES = {"qwen3.5-35b-a3b": 1024, "qwen2.5-vl-7b": 1008}


def tower_only(name: str) -> Any:
    config = harness.preset(name, layers=0)
    return dataclasses.replace(config, decoder=dataclasses.replace(config.decoder, vocab_size=8))


def measure_zoo(name: str, side: int) -> Figures:
    import jax
    import skimage.data
    from PIL import Image

    import zoo

    model = zoo.random(tower_only(name), dtype="bfloat16")
    photograph = Image.fromarray(skimage.data.astronaut()).resize((side, side))
    patches = jax.device_put(model.prepare_image(photograph))

    def from_image() -> None:
        model.encode_image(photograph).block_until_ready()

    def from_patches() -> None:
        model.encode_image_fn(model.params, patches).block_until_ready()

    figures = {f"{name}: first call, compiling included, s": timed(from_image)}
    from_patches()
    figures[f"{name}: tower at {side} px, ms"] = 1e3 * median_seconds(from_patches, 21)
    figures[f"{name}: from a PIL image, ms"] = 1e3 * median_seconds(from_image, 21)
    return figures


def zoo_side(args: argparse.Namespace) -> Figures:
    import jax

    figures = harness.jax_setting()
    for name, side in SIDES.items():
        figures |= measure_zoo(name, side)
    return figures | {"peak memory, GB": jax.devices()[0].memory_stats()["peak_bytes_in_use"] / 1e9}


def measure_transformers(name: str, side: int) -> Figures:
    import torch
    import transformers

    config = harness.preset(name, layers=4)
    with torch.device("cuda"):
        model = transformers.AutoModel.from_config(harness.peer_config(config), dtype=torch.bfloat16).eval()
    patch, count = config.vision.patch_size, side // config.vision.patch_size
    pixels = torch.tensor(np.random.default_rng(0).normal(size=(count**2, 6 * patch**2))).to("cuda", torch.bfloat16)
    grid = torch.tensor([[1, count, count]], device="cuda")

    @torch.inference_mode()
    def encode() -> None:
        model.visual(pixels, grid_thw=grid)
        torch.cuda.synchronize()

    encode()
    return {f"{name}: tower at {side} px, ms": 1e3 * median_seconds(encode, 11)}


def transformers_side(args: argparse.Namespace) -> Figures:
    figures = harness.torch_setting()
    for name, side in SIDES.items():
        figures |= measure_transformers(name, side)
    return figures


if __name__ == "__main__":
    harness.compare(argparse.ArgumentParser(description=__doc__), {"zoo": zoo_side, "transformers": transformers_side})
