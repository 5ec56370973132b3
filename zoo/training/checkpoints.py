"""Orbax checkpoints of a `TrainState` and the position in the data."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from zoo.errors import CheckpointError, ZooError
from zoo.models.fingerprint import digest
from zoo.training.step import TrainState

FORMAT_VERSION = 1
# A step can leave finite weights whose next loss is not, so the one before it stays too.
_KEPT = 2


def save_state(folder: str | os.PathLike[str], state: TrainState, position: int = 0) -> None:
    """Adds `folder/STEP`, whole or not at all, and then removes all but the last two."""
    record = ocp.args.JsonSave({"format": FORMAT_VERSION, "position": position, "arrays": _layout(state)})
    with _manager(folder, "write") as manager:
        arrays = ocp.args.PyTreeSave(_named(state))
        manager.save(int(state.step), args=ocp.args.Composite(state=arrays, record=record), force=True)


def restore_state(folder: str | os.PathLike[str], like: TrainState) -> tuple[TrainState, int] | None:
    """The latest state and its position, if there is one, on whichever devices the arrays of `like` are."""
    if not Path(folder).expanduser().is_dir():
        return None
    with _manager(folder, "read") as manager:
        if (step := manager.latest_step()) is None:
            return None
        record = manager.restore(step, args=ocp.args.Composite(record=ocp.args.JsonRestore())).record
        if record["format"] > FORMAT_VERSION:
            raise CheckpointError(f"{folder} has format version {record['format']}, from a later zoo; upgrade flax-zoo")
        if record["arrays"] != _layout(like):
            raise CheckpointError(f"{folder} holds the state of another optimiser, or of other weights; use the same")
        wanted = _named(like)
        # Each mesh pads the experts with zeros to a count of its own, so their arrays may be cut or padded.
        places = {
            name: ocp.ArrayRestoreArgs(sharding=leaf.sharding, global_shape=leaf.shape, strict=".experts." not in name)
            for name, leaf in wanted.items()
        }
        arrays = ocp.args.PyTreeRestore(wanted, restore_args=places)
        found = manager.restore(step, args=ocp.args.Composite(state=arrays)).state
    return jax.tree.unflatten(jax.tree.structure(like), [found[name] for name in wanted]), record["position"]


def _named(state: TrainState) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def _layout(state: TrainState) -> str:
    """Names only, since shapes differ between meshes."""
    return digest(" ".join(sorted(_named(state))).encode())


@contextlib.contextmanager
def _manager(folder: str | os.PathLike[str], action: str) -> Iterator[ocp.CheckpointManager]:
    options = ocp.CheckpointManagerOptions(
        max_to_keep=_KEPT, enable_async_checkpointing=False, cleanup_tmp_directories=action == "write"
    )
    try:
        with ocp.CheckpointManager(Path(folder).expanduser().resolve(), options=options) as manager:
            yield manager
    except ZooError:
        raise
    except Exception as error:  # Orbax and its stores raise many types, the bare Exception among them.
        advice = (
            "; if the latest is damaged, remove its folder to go back to the one before" if action == "read" else ""
        )
        raise CheckpointError(f"cannot {action} a checkpoint in {folder}: {str(error)[:500]}{advice}") from error
