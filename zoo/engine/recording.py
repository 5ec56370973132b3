"""The probes of one generation, and the values that they send to the host."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from zoo.engine.request import Request
from zoo.engine.runner import Runner
from zoo.models.placing import replicated
from zoo.models.probe import TOWER_VALUES, Recorded
from zoo.probing.plan import Plan, Values
from zoo.probing.requests import Extent


class Recording:
    """For `rows` at the front of a cache of `batch`. They are `numbers` among the `count` that the caller gave."""

    def __init__(self, runner: Runner, rows: Sequence[Request], batch: int, numbers: Sequence[int], count: int) -> None:
        self._runner, self._rows, settings = runner, rows, rows[0].settings
        # A spare slot holds no token, so it can borrow the last row's numbers.
        slots = np.minimum(np.arange(batch), len(rows) - 1)
        prompts, budgets = np.array([(len(row.prompt), row.budget) for row in rows])[slots].T
        extent = Extent(prompts, prompts + budgets, int(max(prompts + budgets)), np.array(numbers)[slots], count)
        seeing = any(row.prompt.pictures for row in rows) or len(rows) < count
        self._plan = Plan(runner.config, runner.dtype, extent, settings.record, settings.edit, has_pictures=seeing)
        self._wanted = {one.name: extent.wanted(one.name, one.positions) for one in settings.record}
        # For each name and row: indexes among its wanted positions, and each layer's values there.
        self._found: dict[tuple[str, int], list[tuple[np.ndarray, dict[int, np.ndarray]]]] = {}

        self._in_prompt = {name: _before(wanted, prompts) for name, wanted in self._wanted.items()}
        self.prefill_probe = self._plan.probe(self._in_prompt)
        later = [name for name, wanted in self._wanted.items() if (wanted >= prompts[:, None]).any()]
        steps = self._plan.probe(dict.fromkeys(later, np.zeros((batch, 1), np.int32)))
        self.decode_probe = {key: site for key, site in steps.items() if key[0] not in TOWER_VALUES}

    def add_prefill(self, recorded: Recorded) -> None:
        on_host = jax.device_get(replicated(recorded, self._runner.mesh))
        for name, positions in self._in_prompt.items():
            for slot in range(len(self._rows)):
                self._add(name, slot, positions[slot], {key: array[slot] for key, array in on_host.items()})

    def add_burst(self, recorded: Any, token_ids: np.ndarray) -> None:
        """From host arrays [steps, batch, 1, ...] and ids [steps, batch], before the rows have taken those ids."""
        for name in self._wanted:
            for slot, row in enumerate(self._rows):
                positions = row.held + np.arange(np.count_nonzero(token_ids[:, slot] >= 0))
                self._add(name, slot, positions, {key: array[:, slot, 0] for key, array in recorded.items()})

    def results(self, slot: int) -> Values:
        """Each value [positions, ...] at those of the wanted positions that the row's tokens reached."""
        arrays, real = {}, {}
        for name, layers in self._plan.layers.items():
            wanted = self._wanted[name][slot]
            reached = (wanted >= 0) & (wanted < self._rows[slot].held)
            places, real[name] = np.cumsum(reached) - 1, reached[reached]
            for layer in layers:
                array = arrays[name, layer] = self._plan.zeros(name, layer, len(real[name]))
                for indexes, values in self._found.get((name, slot), ()):
                    array[places[indexes[reached[indexes]]]] = values[layer][reached[indexes]]
        return jax.device_get(self._plan.results(self._runner.params, arrays, real))

    def _add(self, name: str, slot: int, positions: np.ndarray, recorded: Any) -> None:
        """Keeps what is wanted of one row's values at `positions`, which rise and may end in -1."""
        layers, wanted = self._plan.layers[name], self._wanted[name][slot]
        positions = positions[positions >= 0]
        if (name, layers[0]) in recorded and (indexes := np.flatnonzero(np.isin(wanted, positions))).size:
            entries = np.searchsorted(positions, wanted[indexes])
            values = {layer: recorded[name, layer][entries] for layer in layers}
            self._found.setdefault((name, slot), []).append((indexes, values))


def _before(wanted: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Each row's positions [batch, n] that lie before its end, rising, and then -1."""
    rows = [np.unique(row[(row >= 0) & (row < end)]) for row, end in zip(wanted, ends, strict=True)]
    most = max(1, *map(len, rows))
    return np.stack([np.pad(row, (0, most - len(row)), constant_values=-1) for row in rows])
