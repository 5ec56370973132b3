"""An SDXL-shaped VAE with random weights, beside diffusers.

python -m benchmarks.vae                 one GPU, bfloat16: 1024 px whole, and 4096 px by tiles
python -m benchmarks.vae --cpu           float32 at 512 px
python -m benchmarks.vae --sides tiles   the error of tiled against whole decoding, on any device
"""

import argparse
import os
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import harness
from benchmarks.harness import Figures, median_seconds, timed

PRESET = "sdxl-vae"
GIB = 2**30


def photograph(side: int) -> np.ndarray:
    """[1, side, side, 3] in [-1, 1]"""
    import skimage.data
    from PIL import Image

    return np.asarray(Image.fromarray(skimage.data.astronaut()).resize((side, side)), np.float32)[None] / 127.5 - 1


def noise(side: int) -> np.ndarray:
    """Latents for a picture of this side."""
    return np.random.default_rng(0).standard_normal((1, side // 8, side // 8, 4), np.float32)


def time_of(label: str, function: Callable[[], Any], repeats: int) -> Figures:
    first = timed(function)
    return {f"{label}, first call, s": first, f"{label}, ms": 1e3 * median_seconds(function, repeats)}


def plan(args: argparse.Namespace) -> tuple[int, str, int]:
    """The picture's side, the type and the number of timed calls."""
    return (512, "float32", 3) if args.cpu else (1024, "bfloat16", 21)


def our_vae(args: argparse.Namespace) -> Any:
    if args.cpu:
        os.environ["JAX_PLATFORMS"] = "cpu"
    import zoo

    return zoo.random(PRESET, dtype=plan(args)[1])


def our_peak(label: str) -> Figures:
    """Since the process began, so weights and whatever compiling tried out are included."""
    import jax

    stats = jax.devices()[0].memory_stats()
    return {f"{label}, peak memory, GiB": stats["peak_bytes_in_use"] / GIB} if stats else {}


def zoo_side(args: argparse.Namespace) -> Figures:
    vae, (side, _, repeats) = our_vae(args), plan(args)
    import jax

    latents = jax.device_put(noise(side))
    figures = harness.jax_setting() | time_of(f"decode {side} px", lambda: vae.decode(latents), repeats)
    figures |= our_peak("decode")
    if not args.cpu:
        memory = jax.jit(vae.decode_fn).lower(vae.params, latents).compile().memory_analysis()
        planned = memory.argument_size_in_bytes + memory.temp_size_in_bytes + memory.output_size_in_bytes
        figures["decode, memory of the compiled program, GiB"] = planned / GIB
    pixels = jax.device_put(photograph(side))
    return figures | time_of(f"encode {side} px", lambda: vae.encode(pixels), repeats)


def zoo_large_side(args: argparse.Namespace) -> Figures:
    if args.cpu:
        return {"skipped": "needs a GPU"}
    vae, latents, label = our_vae(args), noise(args.large), f"decode {args.large} px, tile={args.tile}"
    return time_of(label, lambda: vae.decode(latents, tile=args.tile), 1) | our_peak(label)


def peer_vae() -> Any:
    import diffusers

    from zoo.configs.vae import VAE_PRESETS
    from zoo.families.autoencoder_kl import write_config

    return diffusers.AutoencoderKL.from_config(write_config(VAE_PRESETS[PRESET])).eval().requires_grad_(False)


def diffusers_side(args: argparse.Namespace) -> Figures:
    try:
        import diffusers
    except ImportError:
        return {"skipped": "diffusers is not installed"}
    import torch

    (side, dtype, repeats), device = plan(args), "cpu" if args.cpu else "cuda"
    vae = peer_vae().to(device).type(getattr(torch, dtype))

    def measure(label: str, function: Callable[[Any], Any], array: np.ndarray, layout: Any, repeats: int) -> Figures:
        given = torch.tensor(array).permute(0, 3, 1, 2).to(device, vae.dtype).contiguous(memory_format=layout)

        def call() -> None:
            function(given)
            getattr(torch, device).synchronize()

        if args.cpu:
            return time_of(label, call, repeats)
        torch.cuda.reset_peak_memory_stats()
        return time_of(label, call, repeats) | {f"{label}, peak memory, GiB": torch.cuda.max_memory_allocated() / GIB}

    figures: Figures = {"versions": f"torch {torch.__version__}, diffusers {diffusers.__version__}"}
    forms = [("", lambda function: function, torch.contiguous_format)]
    forms += [(", channels last", forms[0][1], torch.channels_last)] if args.cpu else []
    forms += [] if args.cpu else [(", compiled", torch.compile, torch.channels_last)]
    for name, wrap, layout in forms:
        vae.to(memory_format=layout)
        figures |= measure(f"decode {side} px{name}", wrap(vae.decode), noise(side), layout, repeats)
        figures |= measure(f"encode {side} px{name}", wrap(vae.encode), photograph(side), layout, repeats)
    if not args.cpu:
        vae.enable_tiling()
        vae.tile_latent_min_size, vae.tile_sample_min_size = args.tile, 8 * args.tile
        figures |= measure(f"decode {args.large} px, tiled", vae.decode, noise(args.large), layout, 1)
    return figures


def tiles_side(args: argparse.Namespace) -> Figures:
    """Each library's tiled decode against its own whole one: float32, with the same weights and latents."""
    import diffusers
    import torch

    import zoo

    ours = zoo.random(PRESET, dtype="float32")
    with tempfile.TemporaryDirectory() as folder:
        ours.save(folder)
        theirs = diffusers.AutoencoderKL.from_pretrained(folder).requires_grad_(False)

    def error(found: Any, expected: Any) -> str:
        found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
        return f"{np.linalg.norm(found - expected) / np.linalg.norm(expected):.1e}"

    figures = harness.jax_setting()
    for side in args.tiled_sides:
        tile, latents = side // 16, ours.encode(photograph(side), raw=True)
        given = torch.tensor(np.asarray(latents)).permute(0, 3, 1, 2)
        whole, their_whole = ours.decode(latents, raw=True), theirs.decode(given).sample
        theirs.tile_latent_min_size, theirs.tile_sample_min_size = tile, 8 * tile
        figures |= {
            f"{side} px, whole, zoo against diffusers": error(whole, their_whole.permute(0, 2, 3, 1)),
            f"{side} px, tile={tile}, zoo": error(ours.decode(latents, tile=tile, raw=True), whole),
            f"{side} px, tile={tile}, diffusers": error(theirs.tiled_decode(given).sample, their_whole),
        }
    return figures


def upsampling_side(args: argparse.Namespace) -> Figures:
    """The decode with each way of computing its upsampling convolutions."""
    vae, (side, _, repeats) = our_vae(args), plan(args)
    from unittest import mock

    import jax
    import jax.numpy as jnp

    from zoo.layers import upsampling, vae_blocks

    def transposed(x: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
        wide = kernel.astype(jnp.float32)
        summed = sum(jnp.pad(wide, ((0, 0), (a, 1 - a), (b, 1 - b), (0, 0))) for a in (0, 1) for b in (0, 1))
        axes = ("NHWC", "OHWI", "NHWC")
        return jax.lax.conv_general_dilated(x, summed.astype(x.dtype), (1, 1), [(2, 2)] * 2, (2, 2), None, axes) + bias

    forms = {"phases": upsampling.upsample_by_phases, "plain": upsampling.upsample_plainly, "transposed": transposed}
    figures, latents = {}, jax.device_put(noise(side))
    for name, form in forms.items():
        jax.clear_caches()
        with mock.patch.object(vae_blocks, "upsample_by_phases", form):
            figures |= time_of(name, lambda: vae.decode(latents), repeats)
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--large", type=int, default=4096, help="the side of the tiled picture")
    parser.add_argument("--tile", type=int, default=128)
    parser.add_argument("--tiled-sides", type=int, nargs="+", default=[128, 256, 512], help="for the side `tiles`")
    sides = {"zoo": zoo_side, "zoo-large": zoo_large_side, "diffusers": diffusers_side}
    harness.compare(parser, sides, extra={"tiles": tiles_side, "upsampling": upsampling_side})
