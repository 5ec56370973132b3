"""Rows that decode together: their state on the device, kept in step with what the host knows of them."""

import functools
import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from zoo.configs.decoder import DecoderConfig
from zoo.generation import loop
from zoo.generation.grammar import permitted_tokens
from zoo.generation.hook import trace_hook
from zoo.generation.recording import Recording
from zoo.generation.row import Row, RowMaker
from zoo.generation.settings import History
from zoo.generation.transcript import Piece
from zoo.layers.mesh import laid_out, mesh_of
from zoo.models.cache import Cache, laid_out_cache
from zoo.models.placing import replicated

# How long the device runs before the host looks: briefly while someone reads along, and else until Ctrl-C should act.
_WATCHED_SECONDS, _UNWATCHED_SECONDS = 0.05, 1.0
_LOCKSTEP_BURST = 16


class Slots:
    """One slot for each row of a cache, which is consumed. `rows[slot]` is None where there is nobody."""

    def __init__(
        self, maker: RowMaker, cache: Cache, rows: Sequence[Row] = (), recording: Recording | None = None
    ) -> None:
        self.cache, self._recording = cache, recording
        self.rows: list[Row | None] = [*rows, *[None] * (cache.batch - len(rows))]
        self._maker, self._engine = maker, maker.engine
        self._state: loop.Rows | None = None
        self._step_seconds: float | None = None
        self._set_program()

    @property
    def running(self) -> list[Row]:
        return [row for row in self.rows if row is not None and row.running]

    def start(self, done: int = 0) -> list[tuple[int, Piece]]:
        """Prefill the rows, whose first `done` tokens the cache already holds, and choose a first token for each."""
        began, rows = time.perf_counter(), self.running
        prompts = [row.prompt.part(done, len(row.prompt)) for row in rows]
        if self._recording is None:
            logits, self.cache = self._engine.prefill(self.cache, prompts)
        else:
            logits, self.cache, recorded = self._engine.probed_prefill(
                self.cache, prompts, self._recording.prefill_probe
            )
            self._recording.add_prefill(recorded)
        self._state, choices = loop.first_tokens(self._variant, self._controls(), self._history(), logits)
        choices = jax.device_get(choices)
        for row in rows:
            row.cached_tokens, row.prefill_seconds = done, time.perf_counter() - began
        return self._take(choices, 0.0)

    def advance(self, *, until_ended: int | None = None, briefly: bool = False) -> list[tuple[int, Piece]]:
        """One burst of the decode loop, which is cut short once `until_ended` rows have ended."""
        began, rows = time.perf_counter(), self.running
        longest = max(row.held for row in rows)
        if longest == self.cache.capacity:
            self.grow(2 * longest)
        patience = _WATCHED_SECONDS if briefly or self._maker.watched else _UNWATCHED_SECONDS
        steps = 4 if self._step_seconds is None else max(int(patience / self._step_seconds), 1)
        steps = _LOCKSTEP_BURST if self._engine.spans_processes else steps
        steps = min(steps, self.cache.capacity - longest, *(row.guide.free_steps for row in rows if row.guide))
        controls = self._controls(quorum=max(len(rows) - (until_ended or len(rows)), 0) + 1)
        if self._recording is not None:
            controls = controls._replace(probe=self._recording.decode_probe)
        steps = min(steps, loop.longest_burst(controls))
        assert self._state is not None
        state = self._state._replace(active=jax.device_put(self._active()))
        self.cache, self._state, choices = self._engine.burst(self._variant, controls, self.cache, state, steps)
        choices = jax.device_get(choices)
        self._step_seconds = (time.perf_counter() - began) / int((choices.token_ids >= 0).any(axis=1).sum())
        if self._recording is not None and choices.recorded:
            self._recording.add_burst(choices.recorded, choices.token_ids)
        return self._take(choices, self._step_seconds)

    def adopt(self, slot: int, source: "Slots", source_slot: int) -> None:
        """Move a started row here from slots of no greater capacity. Only that row's memory is written."""
        if self._state is None:
            empty = loop.no_rows(self.cache.batch, self.cache.capacity, self._engine.config.decoder.vocab_size)
            self._state = replicated(empty, self._engine.mesh)
        self.cache, self._state = _move_row(
            self._engine.config.decoder, (self.cache, self._state), slot, (source.cache, source._state), source_slot
        )
        self.rows[slot], source.rows[source_slot] = source.rows[source_slot], None

    def grow(self, capacity: int) -> None:
        if self._state is not None:
            history = self._state.history
            token_ids = jnp.pad(history.token_ids, ((0, 0), (0, capacity - self.cache.capacity)))
            self._state = self._state._replace(history=history._replace(token_ids=token_ids))
        self.cache = self.cache.grown(capacity)
        self._set_program()

    def _active(self) -> np.ndarray:
        return np.array([row is not None and row.running for row in self.rows])

    def _set_program(self) -> None:
        settings, grammar, vocab = self._maker.settings, self._maker.grammar, self._engine.config.decoder.vocab_size
        hook, hook_arrays = trace_hook(settings.logits_processor, self._history(), vocab)
        # A guided row pauses when its reasoning ends, since from there on each token needs a new mask.
        pauses = () if grammar is None or grammar.end_think is None else (grammar.end_think,)
        ending = np.zeros(vocab, bool)
        ending[[token for token in (*settings.ending_token_ids, *pauses) if 0 <= token < vocab]] = True
        shared: Any = (
            ending,
            np.float32(settings.temperature),
            np.int32(min(settings.top_k, vocab)),
            *map(np.float32, (settings.top_p, settings.min_p, settings.repetition_penalty, settings.presence_penalty)),
        )
        self._variant, self._shared = loop.Variant(settings.logprobs, hook), jax.device_put((*shared, hook_arrays))

    def _controls(self, quorum: int = 1) -> loop.Controls:
        keys, budgets = np.zeros((len(self.rows), 2), np.uint32), np.zeros(len(self.rows), np.int32)
        for slot, row in enumerate(self.rows):
            if row is not None:
                keys[slot], budgets[slot] = row.key, row.budget
        permitted = None
        if (grammar := self._maker.grammar) is not None:
            permitted = permitted_tokens(grammar, [row.guide if row and row.running else None for row in self.rows])
        return loop.Controls(*jax.device_put((keys, budgets, permitted, np.int32(quorum))), *self._shared)

    def _history(self) -> History:
        """Of the prompts alone."""
        token_ids = np.zeros((self.cache.batch, self.cache.capacity + 1), np.int32)
        lengths = np.zeros(self.cache.batch, np.int32)
        for slot, row in enumerate(self.rows):
            if row is not None:
                token_ids[slot, : len(row.prompt)], lengths[slot] = row.prompt.token_ids, len(row.prompt)
        return History(token_ids, lengths, lengths)  # type: ignore[arg-type]

    def _take(self, choices: loop.Choice, step_seconds: float) -> list[tuple[int, Piece]]:
        present = [(slot, row) for slot, row in enumerate(self.rows) if row is not None]
        return [(slot, piece) for slot, row in present for piece in row.take(choices, slot, step_seconds)]


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _move_row(config: DecoderConfig, target: Any, slot: int, source: Any, source_slot: int) -> Any:
    """Both have leaves [batch, ...]. The whole slot is overwritten: a NaN left in it would survive any mask."""

    def move(many: jax.Array, few: jax.Array) -> jax.Array:
        row = lax.dynamic_index_in_dim(few, source_slot)
        row = jnp.pad(row, [(0, many.shape[axis] - size if axis else 0) for axis, size in enumerate(row.shape)])
        return lax.dynamic_update_index_in_dim(many, row, slot, 0)

    leaves, structure = jax.tree.flatten(target)
    cache, rows = jax.tree.unflatten(structure, map(move, leaves, jax.tree.leaves(source)))
    return laid_out_cache(config, cache, mesh_of(target)), laid_out(rows, mesh_of(target))
