"""A run's folder: what its result depends on, which is the same on any mesh; its losses, checkpoints and result."""

import contextlib
import dataclasses
import functools
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import optax

from zoo.configs.fields import parse_json
from zoo.configs.model import ModelConfig
from zoo.data.jsonl import encode_line, read_lines
from zoo.data.storage import scheme_of
from zoo.errors import CheckpointError
from zoo.files import locked, remove, remove_leftovers, write_whole
from zoo.layers.adapted import Adapted
from zoo.layers.weights import Params, leaves_of
from zoo.models.fingerprint import bit_sum_fingerprint, digest, fingerprint, format_1_repr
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


class RunFolder:
    """Files with other names than ours are left alone. Of several processes, only the first writes."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        if scheme_of(os.fspath(folder)):
            raise CheckpointError(f"{folder} is a URL, and a run needs a local folder; mount the bucket")
        self.path = Path(folder).expanduser()
        self.checkpoints, self.log, self._manifest = (self.path / n for n in ("checkpoints", "loss.jsonl", "run.json"))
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
            self.path.mkdir(parents=True, exist_ok=True)
            if not held.enter_context(locked(self.path)):
                raise CheckpointError(f"another run is using {self.path}")
            remove_leftovers(self.path)
            changed.extend(self._claim(settings, in_format_1, resume, overwrite))

        with contextlib.ExitStack() as held:
            with self._writing():
                on_first_process(functools.partial(claim, held))
            yield changed

    def owns(self, file: str | os.PathLike[str]) -> bool:
        """Whether `overwrite` would remove this file."""
        resolved = Path(file).expanduser().resolve()
        return any(resolved.is_relative_to(self.path.resolve() / name) for name in _OWN_NAMES)

    @property
    def saved_step(self) -> int | None:
        """The step whose weights the result holds."""
        return self._read().get("saved_step")

    def note_saved(self, step: int | None) -> None:
        if leads():
            self._write(self._read() | {"saved_step": step})

    def rewind_log(self, step: int) -> None:
        """Drops the steps that will be done again, and a line that a kill cut short."""
        records = [line.value for line in read_lines(str(self.log))] if leads() and self.log.exists() else []
        kept = [record for record in records if isinstance(record, dict) and record.get("step", 0) <= step]
        if len(kept) < len(records):
            with self._writing():
                write_whole(self.log, map(encode_line, kept))

    def append_log(self, record: Mapping[str, Any]) -> None:
        with self._writing(), self.log.open("ab") as file:
            file.write(encode_line(record))

    def _claim(
        self, settings: Mapping[str, Any], in_format_1: Callable[[], Mapping[str, Any]], resume: bool, overwrite: bool
    ) -> list[str]:
        present = [self.path / name for name in _OWN_NAMES if os.path.lexists(self.path / name)]
        manifest = {} if overwrite else self._read()
        if overwrite:
            for path in present:
                remove(path)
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
        manifest = dict(parse_json(self._manifest.read_bytes(), str(self._manifest))) if self._manifest.exists() else {}
        if isinstance(version := manifest.get("format"), int) and version > FORMAT_VERSION:
            raise CheckpointError(f"{self.path} has format version {version}, from a later zoo; upgrade flax-zoo")
        return manifest

    def _write(self, manifest: Mapping[str, Any]) -> None:
        with self._writing():
            write_whole(self._manifest, [json.dumps(manifest, indent=2).encode()])

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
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
