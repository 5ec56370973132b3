"""`zoo vae`: latents to pictures. Heavy modules are imported inside functions, so that --help stays quick."""

import argparse
import os
import uuid
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zoo.cli.options import add_model_arguments, load_model
from zoo.errors import InputError

if TYPE_CHECKING:
    import numpy as np

_LATENTS_KEY = "latents"
_MOST_PNG_CHANNELS = 4


def add_parser(subparsers: Any) -> None:
    actions = subparsers.add_parser("vae", help="turn diffusion latents into pictures").add_subparsers(
        metavar="ACTION", required=True
    )
    parser = actions.add_parser("decode", help="decode a file of latents to PNG")
    add_model_arguments(parser)
    parser.add_argument("input", metavar="IN", type=Path, help=".npy or .safetensors: [h, w, c] or [batch, h, w, c]")
    parser.add_argument("output", metavar="OUT", type=Path, help="a .png file; a batch gives NAME-0.png, NAME-1.png...")
    parser.add_argument("--channels-first", action="store_true", help="the latents are [c, h, w] or [batch, c, h, w]")
    parser.add_argument("--raw", action="store_true", help="the latents are the VAE's own, not shifted or scaled")
    parser.add_argument("--overwrite", action="store_true", help="replace pictures that exist")
    parser.set_defaults(run=decode)


def decode(args: argparse.Namespace) -> None:
    import numpy as np

    from zoo.api.vae import Vae

    latents = _read_latents(args.input, args.channels_first)
    targets = _output_paths(args.output, len(latents))
    for target in targets:
        _check_free(target, args.overwrite)
    vae = load_model(args)
    if not isinstance(vae, Vae):
        raise InputError(f"{args.model} is a language model, not a VAE")
    if vae.config.out_channels > _MOST_PNG_CHANNELS:
        raise InputError(f"this VAE makes {vae.config.out_channels} channels, too many for a PNG; use Python's decode")
    channels = vae.config.latent_channels
    if latents.shape[-1] != channels and latents.shape[2 if args.channels_first else 1] == channels:
        remedy = "drop" if args.channels_first else "add"
        raise InputError(
            f"this VAE's {channels} channels are on another axis of {args.input}; {remedy} --channels-first"
        )
    # One at a time, so that memory does not grow with the batch.
    for row, target in zip(latents, targets, strict=True):
        _write_png(np.asarray(vae.decode(row[None], raw=args.raw))[0], target, args.overwrite)
        print(target)


def _read_latents(file: Path, channels_first: bool) -> "np.ndarray":
    """Finite float32 [batch, h, w, c]."""
    import jax.numpy as jnp
    import numpy as np

    stored = _read_array(file)
    if not jnp.issubdtype(stored.dtype, jnp.floating):
        raise InputError(f"{file} holds {stored.dtype} values; save the latents as float32")
    if stored.ndim not in (3, 4) or stored.size == 0:
        raise InputError(f"{file} has shape {list(stored.shape)}; latents are [h, w, c] or [batch, h, w, c]")
    with np.errstate(over="ignore"):
        latents = np.array(stored, np.float32, ndmin=4)
    if not np.isfinite(latents).all():
        raise InputError(f"{file} contains NaN or infinity; if float16 code made it, run that in bfloat16 or float32")
    return latents.transpose(0, 2, 3, 1) if channels_first else latents


def _read_array(file: Path) -> "np.ndarray":
    from numpy.lib.format import open_memmap

    from zoo.checkpoint.tensors import read_header

    if file.suffix.lower() == ".safetensors":
        tensors = read_header(file)
        if len(tensors) != 1 and _LATENTS_KEY not in tensors:
            raise InputError(f"{file} must hold one tensor, or one named {_LATENTS_KEY!r}; it has {list(tensors)[:8]}")
        return tensors.get(_LATENTS_KEY, next(iter(tensors.values()))).read()
    if file.suffix.lower() != ".npy":
        raise InputError(f"{file} is neither .npy nor .safetensors; save the latents with numpy.save")
    try:
        # Mapping never unpickles, and never allocates what a damaged header claims.
        return open_memmap(file, mode="r")
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    except Exception as error:  # NumPy passes on the errors of Python's parser, among others.
        raise InputError(f"{file} is damaged or pickled, not a plain .npy array ({error})") from None


def _output_paths(output: Path, count: int) -> list[Path]:
    if output.suffix.lower() != ".png":
        raise InputError(f"OUT must be a file name that ends in .png, not {output}")
    if count == 1:
        return [output]
    digits = len(str(count - 1))
    return [output.with_stem(f"{output.stem}-{index:0{digits}}") for index in range(count)]


def _check_free(target: Path, overwrite: bool) -> None:
    if not overwrite and os.path.lexists(target):
        raise InputError(f"{target} exists; choose another name, or add --overwrite")


def _write_png(pixels: "np.ndarray", target: Path, overwrite: bool) -> None:
    """[h, w, channels] in [-1, 1]. The file appears whole or not at all."""
    from PIL import Image

    levels = ((pixels.clip(-1, 1) + 1) * 127.5).round().astype("uint8")
    picture = Image.fromarray(levels[..., 0] if levels.shape[-1] == 1 else levels)
    staging = target.with_name(f".saving-{uuid.uuid4().hex}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            picture.save(staging, "PNG")
            # Again, because loading and decoding take a while.
            _check_free(target, overwrite)
            staging.replace(target)
        finally:
            staging.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror or error}") from None
