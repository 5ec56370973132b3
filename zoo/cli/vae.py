"""The arguments of `zoo vae`. Its two commands are imported only when they run, so that --help stays quick."""

import argparse
import hashlib
import importlib
import zlib
from pathlib import Path
from typing import Any

import zoo
from zoo.cli.options import add_model_arguments, load_model
from zoo.errors import InputError


def add_parser(subparsers: Any) -> None:
    actions = subparsers.add_parser("vae", help="turn pictures into diffusion latents and back").add_subparsers(
        metavar="ACTION", required=True
    )
    decode = _add_action(
        actions,
        "decode",
        "latents to PNG",
        ".npy or .safetensors, [h, w, c] or [batch, h, w, c]",
        "a .png file (a batch gives NAME-0.png, NAME-1.png...)",
    )
    decode.add_argument("--channels-first", action="store_true", help="the latents are [c, h, w] or [batch, c, h, w]")
    encode = _add_action(actions, "encode", "pictures to latents", "a picture", "a .safetensors or .npy file")
    encode.add_argument("--resize", type=_count, metavar="N", help="first scale the shorter side to N pixels")
    encode.add_argument("--crop", type=_crop, metavar="SIZE", help="keep the centre: N, WxH, or `multiple` to trim")
    encode.add_argument("--moments", action="store_true", help="also store `mean` and `log_variance`")
    encode.add_argument("--format", choices=("safetensors", "npy"), help="of a folder's files; safetensors by default")
    encode.add_argument("--batch-size", type=_count, default=1, metavar="N", help="pictures of one size at a time")


def load_vae(args: argparse.Namespace) -> "zoo.Vae":
    vae = load_model(args)
    if not isinstance(vae, zoo.Vae):
        raise InputError(f"{args.model} is a language model, not a VAE")
    return vae


def half_digest(vae: "zoo.Vae", half: str) -> str:
    """Of the encoder's or the decoder's weights as they are stored, so that it is the same under every dtype."""
    whole, origin = hashlib.sha256(str(vae.config.norm_groups).encode()), vae.read_from
    assert origin is not None
    for path in sorted((path for path in origin.table.entries if path[0] == half), key=str):
        for entry in origin.table.entries[path]:
            whole.update(entry.to_region(origin.tensors[entry.name].read()).astype("float32").tobytes())
    return whole.hexdigest()[:16]


def format_1_checksum(vae: "zoo.Vae", half: str) -> str:
    """Of the last norm's gains alone."""
    return f"{zlib.crc32(vae.params[half]['head']['norm']['weight'].tobytes()):08x}"


def _add_action(actions: Any, name: str, summary: str, source: str, target: str) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = actions.add_parser(name, help=summary)
    add_model_arguments(parser)
    parser.add_argument("input", metavar="IN", type=Path, help=f"{source}; or a folder of them")
    parser.add_argument("output", metavar="OUT", type=Path, help=f"{target}; or a folder, if IN is one")
    parser.add_argument("--raw", action="store_true", help="the latents are the VAE's own, not normalised")
    parser.add_argument("--tile", type=_count, metavar="N", help="bound memory to about N x N latent pixels")
    parser.add_argument("--overwrite", action="store_true", help="replace files that exist")
    parser.set_defaults(run=lambda args: importlib.import_module(f"zoo.cli.vae_{name}").run(args))
    return parser


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _crop(text: str) -> tuple[int, int] | str:
    if text == "multiple":
        return text
    width, separator, height = text.lower().partition("x")
    return _count(width), _count(height if separator else width)
