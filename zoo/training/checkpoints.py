"""Orbax checkpoints of a `TrainState` and the position in the data."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from jax.experimental import multihost_utils

from zoo.errors import CheckpointError, ZooError
from zoo.models.fingerprint import digest
from zoo.training.buckets import discard, in_bucket, make_folder, run_path
from zoo.training.hosts import leads
from zoo.training.step import TrainState

# Format 2 may have a loss scale.
FORMAT_VERSION = 2
# A step can leave finite weights whose next loss is not, so the one before it stays too.
_KEPT = 2
# `STEP.partial` lies beside a step that is being written or removed. Orbax would rename the step's directory.
_PARTIAL = ".partial"


def save_state(folder: str | os.PathLike[str], state: TrainState, position: int = 0) -> None:
    """Adds `folder/STEP`, whole or not at all, and then removes all but the last two."""
    record = ocp.args.JsonSave({"format": FORMAT_VERSION, "position": position, "arrays": _layout(state)})
    root, step = _root(folder), int(state.step)
    with _explained(folder, "write"):
        if step in _steps(root):
            raise CheckpointError(f"{folder} has a checkpoint of step {step} already")
        if jax.process_count() > 1:
            multihost_utils.sync_global_devices("zoo: checkpoint")
        if leads():
            make_folder(root)
            for unfinished in [*root.glob(f"*{_PARTIAL}"), *root.glob("*.orbax-checkpoint-tmp*")]:
                _discard(root, unfinished.name.removesuffix(_PARTIAL))
            (root / f"{step}{_PARTIAL}").touch()
        with _checkpointer(ocp.path.atomicity.CommitFileTemporaryPath) as checkpointer:
            arrays = ocp.args.PyTreeSave(_named(state))
            checkpointer.save(root / str(step), args=ocp.args.Composite(state=arrays, record=record))
        if leads():
            (root / f"{step}{_PARTIAL}").unlink()
            for old in _steps(root)[:-_KEPT]:
                _discard(root, str(old))
        if jax.process_count() > 1:
            multihost_utils.sync_global_devices("zoo: checkpoint")


def restore_state(folder: str | os.PathLike[str], like: TrainState) -> tuple[TrainState, int] | None:
    """The latest state and its position, if there is one, on whichever devices the arrays of `like` are."""
    root = _root(folder)
    with _explained(folder, "read"), _checkpointer(None) as checkpointer:
        if not (steps := _steps(root)):
            return None
        latest = root / str(steps[-1])
        record = checkpointer.restore(latest, args=ocp.args.Composite(record=ocp.args.JsonRestore())).record
        if record["format"] > FORMAT_VERSION:
            raise CheckpointError(f"{folder} has format version {record['format']}, from a later zoo; upgrade flax-zoo")
        # A state that was stored without a loss scale starts from that of `like`.
        unscaled = dataclasses.replace(like, loss_scale=None)
        if record["arrays"] not in (_layout(like), _layout(unscaled)):
            raise CheckpointError(f"{folder} holds the state of another optimiser, or of other weights; use the same")
        wanted = _named(like if record["arrays"] == _layout(like) else unscaled)
        # Each mesh pads the experts with zeros to a count of its own, so their arrays may be cut or padded.
        places = {
            name: ocp.ArrayRestoreArgs(sharding=leaf.sharding, global_shape=leaf.shape, strict=".experts." not in name)
            for name, leaf in wanted.items()
        }
        arrays = ocp.args.PyTreeRestore(wanted, restore_args=places)
        found = _named(like) | dict(checkpointer.restore(latest, args=ocp.args.Composite(state=arrays)).state)
    return jax.tree.unflatten(jax.tree.structure(like), list(found.values())), record["position"]


def _root(folder: str | os.PathLike[str]) -> Path:
    return path if in_bucket(path := run_path(folder)) else path.resolve()


def _named(state: TrainState) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def _layout(state: TrainState) -> str:
    """Names only, since shapes differ between meshes."""
    return digest(" ".join(sorted(_named(state))).encode())


def _steps(root: Path) -> list[int]:
    """The whole ones, in order."""
    names = {path.name for path in root.glob("*")}
    return sorted(int(name) for name in names if name.isdecimal() and f"{name}{_PARTIAL}" not in names)


def _discard(root: Path, name: str) -> None:
    (marker := root / f"{name}{_PARTIAL}").touch()
    discard(root / name)
    marker.unlink()


def _checkpointer(temporary: Any) -> ocp.Checkpointer:
    handler = ocp.CompositeCheckpointHandler(composite_options=ocp.CompositeOptions(temporary_path_class=temporary))
    return ocp.Checkpointer(handler, temporary_path_class=temporary)


@contextlib.contextmanager
def _explained(folder: str | os.PathLike[str], action: str) -> Iterator[None]:
    try:
        yield
    except ZooError:
        raise
    except Exception as error:  # Orbax and its stores raise many types, the bare Exception among them.
        advice = (
            "; if the latest is damaged, remove its folder to go back to the one before" if action == "read" else ""
        )
        raise CheckpointError(f"cannot {action} a checkpoint in {folder}: {str(error)[:500]}{advice}") from error
