"""An SDXL-shaped VAE with random weights, beside diffusers.

python -m benchmarks.vae                 one GPU, bfloat16: 1024 px whole, and 4096 px by tiles
python -m benchmarks.vae --cpu           float32 at 512 px
python -m benchmarks.vae --sides tiles   the error of tiled against whole decoding, on any device
"""

import argparse
import os
import tempfile
from collections.abc import Callable, Iterator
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
    return (args.side or 512, "float32", 3) if args.cpu else (args.side or 1024, "bfloat16", 21)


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


def zoo_side(args: argparse.Namespace) -> Iterator[Figures]:
    vae, (side, _, repeats) = our_vae(args), plan(args)
    import jax

    latents = jax.device_put(noise(side))
    yield harness.jax_setting() | time_of(f"decode {side} px", lambda: vae.decode(latents), repeats)
    yield our_peak("decode")
    pixels = jax.device_put(photograph(side))
    yield time_of(f"encode {side} px", lambda: vae.encode(pixels), repeats)


def zoo_large_side(args: argparse.Namespace) -> Figures:
    if args.cpu:
        return {"skipped": "needs a GPU"}
    vae, latents, label = our_vae(args), noise(args.large), f"decode {args.large} px, tile={args.tile}"
    return time_of(label, lambda: vae.decode(latents, tile=args.tile), 1) | our_peak(label)


def peer_figures(label: str, function: Any, given: Any, repeats: int) -> Figures:
    import torch

    if not given.is_cuda:
        return time_of(label, lambda: function(given), repeats)
    torch.cuda.reset_peak_memory_stats()
    figures = time_of(label, lambda: (function(given), torch.cuda.synchronize()), repeats)
    return figures | {f"{label}, peak memory, GiB": torch.cuda.max_memory_allocated() / GIB}


def diffusers_side(args: argparse.Namespace) -> Iterator[Figures]:
    import diffusers
    import torch

    from zoo.configs.vae import VAE_PRESETS
    from zoo.vae.checkpoint import write_config

    yield {"versions": f"torch {torch.__version__}, diffusers {diffusers.__version__}"}
    (side, dtype, repeats), device = plan(args), "cuda" if torch.cuda.is_available() and not args.cpu else "cpu"
    with torch.device(device):
        vae = diffusers.AutoencoderKL.from_config(write_config(VAE_PRESETS[PRESET]))
    vae.eval().requires_grad_(False).type(getattr(torch, dtype))

    def placed(array: np.ndarray, layout: Any) -> Any:
        return torch.tensor(array).permute(0, 3, 1, 2).to(device, vae.dtype).contiguous(memory_format=layout)

    for form in args.forms or (["eager", "channels-last"] if args.cpu else ["eager", "tiled", "compiled"]):
        layout = torch.contiguous_format if form == "eager" else torch.channels_last
        vae.to(memory_format=layout)
        if form == "tiled":
            vae.tile_latent_min_size, vae.tile_sample_min_size = args.tile, 8 * args.tile
            yield peer_figures(f"decode {args.large} px, tiled", vae.tiled_decode, placed(noise(args.large), layout), 1)
            continue
        for half, array in (("encode", photograph(side)), ("decode", noise(side))):
            function = torch.compile(getattr(vae, half)) if form == "compiled" else getattr(vae, half)
            yield peer_figures(f"{half} {side} px, {form}", function, placed(array, layout), repeats)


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

    from zoo.layers import conv as upsampling
    from zoo.vae import layers as vae_blocks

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
    parser.add_argument("--side", type=int, help="of the whole picture")
    parser.add_argument(
        "--forms", nargs="+", choices=["eager", "channels-last", "tiled", "compiled"], help="diffusers'"
    )
    parser.add_argument("--large", type=int, default=4096, help="the side of the tiled picture")
    parser.add_argument("--tile", type=int, default=128)
    parser.add_argument("--tiled-sides", type=int, nargs="+", default=[128, 256, 512], help="for the side `tiles`")
    sides = {"zoo": zoo_side, "zoo-large": zoo_large_side, "diffusers": diffusers_side}
    harness.compare(parser, sides, extra={"tiles": tiles_side, "upsampling": upsampling_side})
