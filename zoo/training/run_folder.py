"""A run's folder: what its result depends on, which is the same on any mesh; its losses, checkpoints and result."""

import contextlib
import dataclasses
import functools
import json
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import optax

from zoo.configs.fields import parse_json
from zoo.configs.model import ModelConfig
from zoo.data.jsonl import encode_line, read_lines
from zoo.data.storage import is_local
from zoo.errors import CheckpointError, ZooError
from zoo.files import locked, remove_leftovers
from zoo.layers.adapted import Adapted
from zoo.layers.weights import Params, leaves_of
from zoo.models.fingerprint import bit_sum_fingerprint, digest, fingerprint, format_1_repr
from zoo.training.buckets import discard, in_bucket, make_folder, put, run_path, upload
from zoo.training.dataset import Dataset
from zoo.training.hosts import leads, on_first_process
from zoo.training.recipe import Recipe
from zoo.training.trainable import Trainable

# These decide how a run is done, and not what comes of it.
_INCIDENTAL = ("remat", "save_every", "max_length", "validate_every", "pack")

FORMAT_VERSION = 2
# The manifest goes last when a run is removed, so that what is left is never mistaken for someone else's.
_OWN_NAMES = ("checkpoints", "loss.jsonl", "model", "adapter", "run.json")
# A checkpoint means nothing under other values of these.
_FIXED = ("base model", "trained weights", "objective")
# An object cannot grow, so in a bucket the whole log is written this often, and before each checkpoint.
_LOG_SECONDS = 60


class RunFolder:
    """Files with other names than ours are left alone. Of several processes, only the first writes."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.path = run_path(folder)
        self.checkpoints, self.log, self._manifest = (self.path / n for n in ("checkpoints", "loss.jsonl", "run.json"))
        self._unsent, self._sent_at = bytearray(), time.monotonic()
        with self._writing():
            if self.path.exists() and not self.path.is_dir():
                raise CheckpointError(f"{folder} is a file, not a folder")

    @contextlib.contextmanager
    def claimed(
        self,
        settings: Mapping[str, Any],
        in_format_1: Callable[[], Mapping[str, Any]],
        *,
        resume: bool,
        overwrite: bool,
    ) -> Iterator[list[str]]:
        """Makes the folder this run's for the length of the block. Gives the names of the settings that changed."""
        changed: list[str] = []

        def claim(held: contextlib.ExitStack) -> None:
            make_folder(self.path)
            if not in_bucket(self.path):
                if not held.enter_context(locked(self.path)):
                    raise CheckpointError(f"another run is using {self.path}")
                remove_leftovers(self.path)
            changed.extend(self._claim(settings, in_format_1, resume, overwrite))

        with contextlib.ExitStack() as held:
            with self._writing():
                on_first_process(functools.partial(claim, held))
            held.callback(self.flush_log)
            yield changed

    def owns(self, file: str | os.PathLike[str]) -> bool:
        """Whether `overwrite` would remove this file."""
        if in_bucket(self.path) or not is_local(os.fspath(file)):
            return any(f"{os.fspath(file)}/".startswith(f"{self.path / name}/") for name in _OWN_NAMES)
        return any(run_path(file).resolve().is_relative_to(self.path.resolve() / name) for name in _OWN_NAMES)

    def has(self, name: str) -> bool:
        with self._writing():
            return (self.path / name).exists() if in_bucket(self.path) else os.path.lexists(self.path / name)

    @contextlib.contextmanager
    def receiving(self, name: str, last: str) -> Iterator[Path]:
        """A local folder to write the result of this name to. Its file `last` marks it as whole."""
        if not in_bucket(self.path):
            yield self.path / name
            return
        with tempfile.TemporaryDirectory() as local:
            yield Path(local)
            with self._writing():
                on_first_process(lambda: upload(Path(local), self.path / name, last))

    @property
    def saved_step(self) -> int | None:
        """The step whose weights the result holds."""
        return self._read().get("saved_step")

    def note_saved(self, step: int | None) -> None:
        if leads():
            self._write(self._read() | {"saved_step": step})

    def rewind_log(self, step: int) -> None:
        """Drops the steps that will be done again, and a line that a kill cut short."""
        records = [line.value for line in read_lines(str(self.log))] if leads() and self.has(self.log.name) else []
        kept = [record for record in records if isinstance(record, dict) and record.get("step", 0) <= step]
        if len(kept) < len(records):
            with self._writing():
                put(self.log, b"".join(map(encode_line, kept)))

    def append_log(self, record: Mapping[str, Any]) -> None:
        self._unsent += encode_line(record)
        if not in_bucket(self.path) or time.monotonic() - self._sent_at >= _LOG_SECONDS:
            self.flush_log()

    def flush_log(self) -> None:
        lines, self._unsent, self._sent_at = bytes(self._unsent), bytearray(), time.monotonic()
        with self._writing():
            if lines and in_bucket(self.path):
                put(self.log, (self.log.read_bytes() if self.log.exists() else b"") + lines)
            elif lines:
                with self.log.open("ab") as file:
                    file.write(lines)

    def _claim(
        self, settings: Mapping[str, Any], in_format_1: Callable[[], Mapping[str, Any]], resume: bool, overwrite: bool
    ) -> list[str]:
        present = [self.path / name for name in _OWN_NAMES if self.has(name)]
        manifest = {} if overwrite else self._read()
        if overwrite:
            for path in present:
                discard(path)
        elif present and not isinstance(manifest.get("settings"), dict):
            raise CheckpointError(f"{present[0]} is in the way; choose another folder, or pass overwrite (--overwrite)")
        now = json.loads(json.dumps(in_format_1() if manifest.get("format") == 1 else settings))
        earlier = manifest.get("settings", now)
        changed = [name for name in {**earlier, **now} if earlier.get(name) != now.get(name)]
        fixed = [name for name in changed if name in _FIXED]
        if fixed or (changed and not resume):
            differences = "; ".join(f"whose {name} was {earlier.get(name)}, not {now.get(name)}" for name in changed)
            what = " (a base model's dtype, quantisation and starting adapter count)" if "base model" in fixed else ""
            carry_on = "" if fixed else "pass resume (--resume) to carry on with the change, "
            raise CheckpointError(
                f"{self.path} holds a run {differences}{what}; "
                f"{carry_on}choose another folder, or pass overwrite (--overwrite) to start again"
            )
        if changed or manifest.get("format") != FORMAT_VERSION:
            self._write(manifest | {"format": FORMAT_VERSION, "settings": settings})
        return changed

    def _read(self) -> dict[str, Any]:
        with self._writing():
            content = self._manifest.read_bytes() if self._manifest.exists() else b"{}"
        manifest = dict(parse_json(content, str(self._manifest)))
        if isinstance(version := manifest.get("format"), int) and version > FORMAT_VERSION:
            raise CheckpointError(f"{self.path} has format version {version}, from a later zoo; upgrade flax-zoo")
        return manifest

    def _write(self, manifest: Mapping[str, Any]) -> None:
        with self._writing():
            put(self._manifest, json.dumps(manifest, indent=2).encode())

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # A bucket's client has exception types of its own.
            if isinstance(error, ZooError) or not (isinstance(error, OSError) or in_bucket(self.path)):
                raise
            raise CheckpointError(f"cannot write to {self.path}: {error}") from None


def run_settings(
    config: ModelConfig, params: Params, trained: list[str], dataset: Dataset, recipe: Recipe, *, format_1: bool = False
) -> dict[str, Any]:
    adapted = [leaf for _, leaf in leaves_of(params) if isinstance(leaf, Adapted)]
    updates = sorted({(update.b.shape[-1], update.scale) for leaf in adapted for update in leaf.updates})
    lora = "".join(f", LoRA of rank {rank} and alpha {rank * scale:g}" for rank, scale in updates)
    if format_1:
        model, data = digest(format_1_repr(config), bit_sum_fingerprint(params).encode()), dataset.format_1_digest()
    else:
        model, data = fingerprint([config, params]), dataset.digest
    return {
        "base model": f"{model} ({config.family})",
        "trained weights": f"{digest(repr(sorted(trained)).encode())} ({len(trained)} arrays{lora})",
        "data": f"{data} ({len(dataset)} rows)",
        **{name: value for name, value in dataclasses.asdict(recipe).items() if name not in _INCIDENTAL},
    }


def optimizer_digest(optimizer: optax.GradientTransformation, trainable: Trainable) -> str:
    """An optimiser is a pair of closures, so it is known by the numbers in its program: rates, decays and steps."""

    def first_step(weights: Trainable, loss: jax.Array) -> Any:
        extra = {"value": loss, "grad": weights, "value_fn": optax.tree.norm}
        return optax.with_extra_args_support(optimizer).update(weights, optimizer.init(weights), weights, **extra)

    shapes = jax.tree.map(lambda weight: jax.ShapeDtypeStruct(weight.shape, weight.dtype), trainable)
    program = jax.jit(first_step).lower(shapes, jax.ShapeDtypeStruct((), "float32")).as_text()
    return fingerprint(sorted(set(re.findall(r"dense<([^>]+)> : tensor<(?:\d+x)*[fi]32>", program))))
