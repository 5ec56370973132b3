"""`zoo vae encode`."""

import argparse
import collections
import contextlib
import functools
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from zoo.cli.file_jobs import FileJob
from zoo.cli.vae import format_1_checksum, half_digest, load_vae
from zoo.data.folders import PICTURES
from zoo.errors import InputError, NumericsError
from zoo.jobs.media import MediaFiles
from zoo.models.fingerprint import fingerprint
from zoo.vae.latent_files import LATENTS_KEY, RECORD_VERSION, SUFFIXES, read_record, same_normalization, serialize
from zoo.vae.model import Vae, explaining_memory
from zoo.vae.pixels import check_framing

_READERS = 8


class _Picture(NamedTuple):
    source: Path
    target: Path
    pixels: np.ndarray
    identity: dict[str, str]


def run(args: argparse.Namespace) -> None:
    job = FileJob(args.input, args.output, PICTURES, _suffix(args), overwrite=args.overwrite)
    if not job.is_folder:
        # Before any weight is fetched.
        job.claim(args.input, args.output)
    vae = load_vae(args)
    check_framing(vae.size_multiple(raw=args.raw), args.resize, args.crop)
    record = _record(vae, args)
    with job.running("Encoding"):
        for batch in _batches(_read_ahead(job, vae, record, args), args.batch_size):
            # One picture that is too large for the device is a bad file. A batch that is, is a bad setting.
            with job.attempt(batch[0].source) if len(batch) == 1 else contextlib.nullcontext():
                _encode(job, vae, batch, record, args)


def _suffix(args: argparse.Namespace) -> str:
    suffix = f".{args.format or 'safetensors'}" if args.input.is_dir() else args.output.suffix.lower()
    if suffix not in SUFFIXES or (args.format and suffix != f".{args.format}"):
        endings = f".{args.format}" if args.format else " or ".join(SUFFIXES)
        raise InputError(f"OUT must be a file name that ends in {endings}, not {args.output}")
    if args.moments and suffix == ".npy":
        raise InputError("a .npy file holds the latents alone, so --moments needs .safetensors")
    return suffix


def _record(vae: Vae, args: argparse.Namespace) -> dict[str, Any]:
    return {
        "model": args.model,
        "encoder": half_digest(vae, "encoder"),
        "normalization": None if args.raw else vae.normalization(),
        "resize": args.resize,
        "crop": list(args.crop) if isinstance(args.crop, tuple) else args.crop,
        "moments": args.moments,
    }


def _read_ahead(job: FileJob, vae: Vae, record: dict[str, Any], args: argparse.Namespace) -> Iterator[_Picture]:
    """The pictures still to be encoded, in order. Threads read the next few while the device works."""
    reading: collections.deque[tuple[Path, Future[_Picture | None]]] = collections.deque()
    earlier = record | {"encoder": format_1_checksum(vae, "encoder")}

    def read(source: Path, target: Path) -> _Picture:
        # These come first, so that a file which changes meanwhile counts as changed.
        identity = {"source_stamp": _stamp(source), "source_sha256": MediaFiles().digest(source.absolute())}
        return _Picture(
            source, target, vae.to_pixels(source, resize=args.resize, crop=args.crop, raw=args.raw)[0], identity
        )

    def until(remaining: int) -> Iterator[_Picture]:
        while len(reading) > remaining:
            source, future = reading.popleft()
            picture = None
            with job.attempt(source):
                if (picture := future.result()) is None:
                    job.finish(written=False)
            if picture is not None:
                yield picture

    with ThreadPoolExecutor(_READERS) as pool:
        for source, target in job.pairs:
            with job.attempt(source):
                check = functools.partial(_check_made_alike, records={1: earlier, RECORD_VERSION: record})
                reading.append((source, pool.submit(read if job.claim(source, target) else check, source, target)))
            yield from until(max(_READERS, args.batch_size))
        yield from until(0)


def _check_made_alike(source: Path, target: Path, records: dict[int, dict[str, Any]]) -> None:
    """A cache must never become a mixture of two settings, or of old and new pictures. `records` is by version."""
    found = read_record(target)
    if found is None or (record := records.get(found["version"])) is None:
        raise InputError(f"{target} exists, but this command did not make it; add --overwrite to replace it")
    if found.get("crop") is None and record["crop"] == "multiple":
        # A picture that could be encoded untrimmed loses nothing to trimming.
        found["crop"] = "multiple"
    changed = [key for key in ("encoder", "resize", "crop", "moments") if found.get(key) != record[key]]
    if not same_normalization(found.get("normalization"), record["normalization"]):
        changed.append("normalization")
    if changed:
        raise InputError(f"{target} differs in its {' and '.join(changed)}; choose another folder, or add --overwrite")
    if not _is_source_of(found, source):
        raise InputError(f"{source} has changed since {target} was made; remove that file, or add --overwrite")


def _is_source_of(record: dict[str, Any], source: Path) -> bool:
    if record["version"] == 1:
        return source.exists() and record.get("source_bytes") == source.stat().st_size
    if record.get("source_stamp") == _stamp(source):
        return True
    return record.get("source_sha256") == MediaFiles().digest(source.absolute())


def _stamp(source: Path) -> str:
    return fingerprint(str(MediaFiles().stamp(source.absolute())))


def _batches(pictures: Iterator[_Picture], size: int) -> Iterator[list[_Picture]]:
    batch: list[_Picture] = []
    for picture in pictures:
        if batch and picture.pixels.shape != batch[0].pixels.shape:
            yield batch
            batch = []
        batch.append(picture)
        if len(batch) == size:
            yield batch
            batch = []
    if batch:
        yield batch


def _encode(job: FileJob, vae: Vae, batch: list[_Picture], record: dict[str, Any], args: argparse.Namespace) -> None:
    # A short batch is filled to a power of two, so that few shapes compile.
    rows = min(1 << (len(batch) - 1).bit_length(), args.batch_size)
    pixels = np.stack([batch[index % len(batch)].pixels for index in range(rows)])
    with explaining_memory():
        means, log_variances = map(np.asarray, vae.posterior_fn(vae.params, pixels, tile=args.tile, raw=args.raw))
    for picture, mean, log_variance in zip(batch, means, log_variances, strict=False):
        with job.attempt(picture.source):
            if not np.isfinite(mean + log_variance).all():
                raise NumericsError(f"the latents are not finite in {vae.dtype}; try --dtype float32")
            tensors = {LATENTS_KEY: mean} | ({"mean": mean, "log_variance": log_variance} if args.moments else {})
            job.write(picture.target, serialize(picture.target.suffix, tensors, record | picture.identity))
            job.finish(written=True)
