"""`zoo vae decode`."""

import argparse
import io
from pathlib import Path

import numpy as np

from zoo.api.vae import Vae
from zoo.cli.file_jobs import FileJob
from zoo.cli.vae import load_vae
from zoo.errors import InputError
from zoo.inputs.latent_files import SUFFIXES, read_latents, read_record, same_normalization


def run(args: argparse.Namespace) -> None:
    job = FileJob(args.input, args.output, SUFFIXES, ".png", overwrite=args.overwrite)
    if not job.is_folder:
        if args.output.suffix.lower() != ".png":
            raise InputError(f"OUT must be a file name that ends in .png, not {args.output}")
        # Before any weight is fetched.
        _pending(job, args.input, args.output, args.channels_first)
    vae = load_vae(args)
    with job.running("Decoding"):
        for source, target in job.pairs:
            with job.attempt(source):
                pending = _pending(job, source, target, args.channels_first)
                # One at a time, so that memory does not grow with the batch.
                for file, latents in pending.items():
                    job.write(file, _png(vae, latents, source, args))
                job.finish(written=bool(pending))


def _pending(job: FileJob, source: Path, target: Path, channels_first: bool) -> dict[Path, np.ndarray]:
    """The pictures that are still to be made from a file, each with its latents [h, w, c]."""
    latents = read_latents(source, channels_first=channels_first)
    digits = len(str(len(latents) - 1))
    numbered = [target.with_stem(f"{target.stem}-{index:0{digits}}") for index in range(len(latents))]
    files = numbered if len(latents) > 1 else [target]
    return {file: row for file, row in zip(files, latents, strict=True) if job.claim(source, file)}


def _png(vae: Vae, latents: np.ndarray, source: Path, args: argparse.Namespace) -> bytes:
    raw = _is_raw(vae, source, args.raw)
    channels = vae.config.latent_cell(raw)[2]
    if latents.shape[-1] != channels and latents.shape[1 if args.channels_first else 0] == channels:
        remedy = "drop" if args.channels_first else "add"
        raise InputError(f"this VAE's {channels} channels are on another axis of {source}; {remedy} --channels-first")
    content = io.BytesIO()
    vae.to_images(vae.decode(latents[None], tile=args.tile, raw=raw))[0].save(content, "PNG")
    return content.getvalue()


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
