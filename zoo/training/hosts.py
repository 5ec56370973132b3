"""Several processes that train one model. The first one keeps the run's files."""

import dataclasses
import zlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from zoo.errors import CheckpointError, InputError
from zoo.layers.mesh import ROW_AXES, dividing
from zoo.training.batch import Batch


def leads() -> bool:
    return jax.process_index() == 0


def on_first_process(action: Callable[[], Any]) -> bool:
    """Every process waits for the action, and then learns whether its result is true, or raises."""
    if jax.process_count() == 1:
        return bool(action())
    outcome = -1
    try:
        outcome = int(leads() and bool(action()))
    finally:
        outcome = int(multihost_utils.broadcast_one_to_all(np.int32(outcome)))
    if outcome < 0:
        raise CheckpointError("the first process failed; its error says why")
    return bool(outcome)


def check_agreement(settings: dict[str, Any]) -> None:
    if jax.process_count() > 1:
        own = np.array([zlib.crc32(repr(value).encode()) for value in settings.values()], np.uint32)
        for name, values in zip(settings, multihost_utils.process_allgather(own).T, strict=True):
            if len(set(values)) > 1:
                raise InputError(f"the processes differ in their {name}; give each the same")


def own_rows(mesh: Mesh | None, rows: int) -> set[int]:
    """Those of a batch that this process's devices work on."""
    if mesh is None:
        return set(range(rows))
    shares = NamedSharding(mesh, P(dividing(mesh, rows, ROW_AXES))).addressable_devices_indices_map((rows,))
    return {row for (share,) in shares.values() for row in range(rows)[share]}  # type: ignore[misc]


def from_own_rows(mesh: Mesh, batch: Batch) -> Batch:
    """The whole of a text batch of which each process has filled its `own_rows`."""
    rows = dividing(mesh, len(batch.valid), ROW_AXES)

    def joined(array: np.ndarray, *axes: Any) -> jax.Array:
        return jax.make_array_from_callback(array.shape, NamedSharding(mesh, P(*axes)), array.__getitem__)

    by_row = jax.tree.map(lambda array: joined(array, rows), dataclasses.replace(batch, positions=None))
    return dataclasses.replace(by_row, positions=joined(batch.positions, None, rows))
