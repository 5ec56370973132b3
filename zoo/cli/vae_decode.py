"""`zoo vae decode`."""

import argparse
import io
import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from zoo.cli.file_jobs import FileJob
from zoo.cli.vae import format_1_checksum, half_digest, load_vae
from zoo.errors import InputError
from zoo.models.fingerprint import digest
from zoo.vae.latent_files import RECORD_VERSION, SUFFIXES, read_latents, read_record, same_normalization
from zoo.vae.model import Vae

_RECORD_KEY = "zoo_decoded"


def run(args: argparse.Namespace) -> None:
    job = FileJob(args.input, args.output, SUFFIXES, ".png", overwrite=args.overwrite)
    if not job.is_folder:
        if args.output.suffix.lower() != ".png":
            raise InputError(f"OUT must be a file name that ends in .png, not {args.output}")
        # Before any weight is fetched.
        for file in _pictures(args.input, args.output, args.channels_first):
            job.claim(args.input, file)
    vae = load_vae(args)
    decoder = half_digest(vae, "decoder")
    with job.running("Decoding"):
        for source, target in job.pairs:
            with job.attempt(source):
                job.finish(written=_decode(job, vae, decoder, source, target, args))


def _pictures(source: Path, target: Path, channels_first: bool) -> dict[Path, np.ndarray]:
    """The pictures that a file gives, each with its latents [h, w, c]."""
    latents = read_latents(source, channels_first=channels_first)
    digits = len(str(len(latents) - 1))
    numbered = [target.with_stem(f"{target.stem}-{index:0{digits}}") for index in range(len(latents))]
    return dict(zip(numbered if len(latents) > 1 else [target], latents, strict=True))


def _decode(job: FileJob, vae: Vae, decoder: str, source: Path, target: Path, args: argparse.Namespace) -> bool:
    """Whether any picture was still to be made. One at a time, so that memory does not grow with the batch."""
    pictures, raw = _pictures(source, target, args.channels_first), _is_raw(vae, source, args.raw)
    pending = {file for file in pictures if job.claim(source, file)}
    normalization = None if raw else vae.normalization()
    for file, latents in pictures.items():
        content = digest(str(latents.shape).encode(), latents.tobytes())
        record = {"version": RECORD_VERSION, "latents": content, "decoder": decoder, "normalization": normalization}
        if file in pending:
            _check_axes(vae.config.latent_cell(raw)[2], latents, source, args.channels_first)
            job.write(file, _png(vae.to_images(vae.decode(latents[None], tile=args.tile, raw=raw))[0], record))
        elif not _is_same(found := _record_in(file), record) and found != _format_1_record(vae, latents, raw):
            raise InputError(f"{file} was not made from these latents by this VAE; remove it, or add --overwrite")
    return bool(pending)


def _is_same(found: dict[str, Any], record: dict[str, Any]) -> bool:
    """Lets a resumed job tell its own pictures from those of an earlier sample under the same name."""
    same = all(found.get(key) == record[key] for key in ("version", "latents", "decoder"))
    return same and same_normalization(found.get("normalization"), record["normalization"])


def _format_1_record(vae: Vae, latents: np.ndarray, raw: bool) -> dict[str, Any]:
    checksums = {"latents": f"{zlib.crc32(latents.tobytes()):08x}", "decoder": format_1_checksum(vae, "decoder")}
    return {"version": 1, **checksums, "raw": raw}


def _record_in(file: Path) -> dict[str, Any]:
    try:
        with Image.open(file, formats=["PNG"]) as picture:
            return dict(json.loads(picture.info[_RECORD_KEY]))
    except (OSError, ValueError, TypeError, KeyError, Image.DecompressionBombError):
        return {}


def _png(picture: Image.Image, record: dict[str, Any]) -> bytes:
    content, texts = io.BytesIO(), PngInfo()
    texts.add_text(_RECORD_KEY, json.dumps(record))
    picture.save(content, "PNG", pnginfo=texts)
    return content.getvalue()


def _check_axes(channels: int, latents: np.ndarray, source: Path, channels_first: bool) -> None:
    if latents.shape[-1] != channels and latents.shape[1 if channels_first else 0] == channels:
        remedy = "drop" if channels_first else "add"
        raise InputError(f"this VAE's {channels} channels are on another axis of {source}; {remedy} --channels-first")


def _is_raw(vae: Vae, source: Path, asked: bool) -> bool:
    """A file that records its normalisation is believed, and must agree with the VAE."""
    record = read_record(source)
    if record is None:
        return asked
    recorded = record.get("normalization")
    if recorded is None:
        return True
    if asked:
        raise InputError(f"{source} records that its latents are normalised; drop --raw")
    if not same_normalization(recorded, vae.normalization()):
        raise InputError(f"{source} was normalised for another VAE; decode it with {record.get('model')}")
    return False
