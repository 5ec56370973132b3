"""Writing a checkpoint folder. Its config appears last, and the host holds one shard at a time.

If the model lies on several processes, gathering a weight takes all of them, and the first one writes.
"""

import contextlib
import dataclasses
import functools
import json
import os
import re
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from safetensors import SafetensorError
from safetensors.numpy import save_file

from zoo.checkpoint.origin import Origin, layouts
from zoo.checkpoint.source import SMALL_FILES
from zoo.checkpoint.tensors import FORMAT_KEY, FORMAT_VERSION
from zoo.display import byte_bar
from zoo.errors import CheckpointError
from zoo.files import remove_leftovers, staged, uninterrupted
from zoo.layers.quantized import bytes_of
from zoo.layers.weights import Params, leaves_of, nest

# What the first process announces, besides the number of the weight to gather next.
_DONE, _FAILED = -1, -2

SHARD_BYTES = 2_000_000_000


def write_checkpoint(
    folder: str | os.PathLike[str],
    origin: Origin,
    params: Params,
    *,
    overwrite: bool = False,
    shard_bytes: int = SHARD_BYTES,
    progress: bool | None = None,
) -> None:
    """With `overwrite`, an earlier checkpoint in the folder is replaced, and the folder's other files stay."""
    origin.check(params)
    files = origin.files_for(params)
    target = Path(folder).expanduser().resolve()
    if target.exists() and not target.is_dir():
        raise CheckpointError(f"{folder} is a file, not a folder")
    remove_leftovers(target)
    is_new = not target.exists()
    if not is_new and not overwrite and any(target.iterdir()):
        raise CheckpointError(f"{folder} is not empty; choose another folder, or pass overwrite=True")
    try:
        with staged(target, directory=True) as staging:
            for name, content in files.items():
                (staging / name).parent.mkdir(exist_ok=True)
                (staging / name).write_bytes(content)
            # Quantising changes the size. Otherwise the weights go back to the types they were stored in.
            stored_bytes = sum(tensor.nbytes for tensor in origin.tensors.values()) if files is origin.files else 0
            total = stored_bytes or bytes_of(layouts(params))
            with byte_bar("Saving weights", total, progress) as bar:
                _write_shards(staging, origin.stem, origin.tensors_of(params), shard_bytes, bar.update)
            with uninterrupted():
                _publish(staging, target, origin.stem)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"cannot save to {folder}: {error}") from None
    finally:
        if is_new:
            with contextlib.suppress(OSError):
                target.rmdir()  # Only if nothing was saved.


def _write_shards(
    folder: Path,
    stem: str,
    tensors: Iterable[tuple[str, np.ndarray]],
    shard_bytes: int,
    report: Callable[[int], object],
) -> None:
    shards: list[list[str]] = []
    pending: dict[str, np.ndarray] = {}
    pending_bytes = total = 0

    def flush() -> None:
        save_file(pending, folder / str(len(shards)), metadata={"format": "pt", FORMAT_KEY: str(FORMAT_VERSION)})
        # The library writes a private file, which others on a shared disk could not load.
        shutil.copymode(folder / "config.json", folder / str(len(shards)))
        shards.append(list(pending))
        pending.clear()

    for name, tensor in tensors:
        if pending and pending_bytes + tensor.nbytes > shard_bytes:
            flush()
            pending_bytes = 0
        pending[name] = tensor
        pending_bytes += tensor.nbytes
        total += tensor.nbytes
        report(tensor.nbytes)
    flush()

    if len(shards) == 1:
        (folder / "0").rename(folder / f"{stem}.safetensors")
        return
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards):
        file = f"{stem}-{number + 1:05d}-of-{len(shards):05d}.safetensors"
        (folder / str(number)).rename(folder / file)
        weight_map |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _publish(staging: Path, target: Path, stem: str) -> None:
    weights = re.compile(rf"{re.escape(stem)}(\.safetensors)?(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
    written = {file.relative_to(staging).as_posix() for file in staging.rglob("*") if file.is_file()}
    # The config goes last, so that a first save into this folder never looks complete too early.
    for name in sorted(written, key=lambda name: name == "config.json"):
        (target / name).parent.mkdir(exist_ok=True)
        (staging / name).replace(target / name)
    earlier = {*SMALL_FILES, *(file.name for file in target.iterdir() if weights.fullmatch(file.name))}
    for name in earlier - written:
        (target / name).unlink(missing_ok=True)


def write_together(folder: str | os.PathLike[str], origin: Origin, params: Params, **options: Any) -> None:
    """As `write_checkpoint`, for `params` whose leaves are all `Deferred`. All return, or all raise."""
    paths, leaves = zip(*leaves_of(params), strict=True)
    # All compile the announcement here. With jax 0.12 on CPUs it never ends if they first reach it by different calls.
    _announced(0)
    if jax.process_index():
        while (number := _announced(0)) >= 0:
            leaves[number].fetch()
        if number == _FAILED:
            raise CheckpointError(f"the first process could not save to {folder}; its error says why")
        return

    def fetch(number: int) -> Any:
        return leaves[_announced(number)].fetch()

    led = (dataclasses.replace(leaf, fetch=functools.partial(fetch, number)) for number, leaf in enumerate(leaves))
    outcome = _FAILED
    try:
        write_checkpoint(folder, origin, nest(dict(zip(paths, led, strict=True))), **options)
        outcome = _DONE
    finally:
        _announced(outcome)


def _announced(number: int) -> int:
    """The first process's number, on every process."""
    return int(multihost_utils.broadcast_one_to_all(number))
