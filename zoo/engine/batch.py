"""Requests that lie in the rows of one cache, and the steps that give them tokens."""

import time
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import jax
import numpy as np

from zoo.compiling import Wait, compile_ahead
from zoo.engine import loop
from zoo.engine.drafts import Drafting, drafting_for, look_up
from zoo.engine.grammar import Guide, follower, permitted_along, permitted_tokens
from zoo.engine.request import Gang, Request
from zoo.engine.runner import Runner
from zoo.engine.settings import History
from zoo.inputs.buckets import power_of_two
from zoo.layers.kernels import mosaic
from zoo.layers.kernels.mailbox import Mailbox
from zoo.models.cache import Cache, copy_rows, gather_rows
from zoo.steps.tokens import probed_decode_step

_FEWEST_ENDING_TOKENS = 16
# A guess, until a burst has been timed. Other devices differ too much for one.
_HOPPER_STEP_SECONDS = 0.0039


class Batch:
    """`rows[slot]` is None where there is nobody. All are of one `lane`. The cache is made when it is first needed."""

    def __init__(self, runner: Runner, lane: object, slots: int, capacity: int) -> None:
        self.lane, self.capacity = lane, capacity
        self.rows: list[Request | None] = [None] * slots
        self.cache: Cache | None = None
        self.step_seconds = _HOPPER_STEP_SECONDS if mosaic.available(runner.dtype) else None
        # Steps that a larger batch has taken since this one's last turn.
        self.owed = 0
        self._runner, self._vocab = runner, runner.config.decoder.vocab_size
        self._hooks: dict[tuple[int, int], Any] = {}
        self._mailboxes: dict[tuple[int, int], Mailbox] = {}

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.capacity

    @property
    def requests(self) -> list[Request]:
        return [request for request in self.rows if request is not None]

    @property
    def recording(self) -> Any:
        return self.lane.recording if isinstance(self.lane, Gang) else None

    # Moving rows

    def adopt(self, source: "Batch", requests: Sequence[Request]) -> None:
        """Moves requests here, with their caches. There must be a free slot for each."""
        if source.shape == self.shape and not self.requests and len(requests) == len(source.requests):
            self.cache, self.rows, source.cache, source.rows = source.cache, source.rows, None, self.rows
            return
        assert source.cache is not None
        free = (slot for slot, request in enumerate(self.rows) if request is None)
        targets = np.full(len(source.rows), len(self.rows), np.int32)
        for request, slot in zip(requests, free, strict=False):
            targets[index := source.rows.index(request)] = slot
            self.rows[slot], source.rows[index] = request, None
        self.cache = copy_rows(self._runner.config.decoder, self._allocated(), source.cache, targets)

    def resize(self, slots: int, capacity: int) -> None:
        """With as many slots as before, each request keeps its own."""
        kept = [slot for slot, request in enumerate(self.rows) if request is not None or slots == len(self.rows)]
        cache, self.cache = self.cache, None
        if cache is not None and self.requests:
            sources = np.array(kept + kept[:1] * (slots - len(kept)), np.int32)
            config, mesh = self._runner.config.decoder, self._runner.mesh
            self.cache = gather_rows(config, cache, sources, capacity, mesh, spent=jax.tree.leaves(cache.layers))
        self.rows, self.capacity = [self.rows[slot] for slot in kept] + [None] * (slots - len(kept)), capacity

    def cache_of(self, request: Request, capacity: int) -> Cache:
        """A copy of its row."""
        row = np.array([self.rows.index(request)], np.int32)
        return gather_rows(self._runner.config.decoder, self._allocated(), row, capacity, self._runner.mesh)

    # Choosing tokens

    def choose(self, logits: jax.Array) -> None:
        """One token for each request, from the logits [batch, vocab] that end its prefill."""
        self._take(_on_host([loop.choose(*self._choosing(), logits)[1]]), 0.0)

    def compile_choice(self) -> list[Wait]:
        if self._runner.mesh is not None or not self._runner.is_new("choice", len(self.rows)):
            return []
        logits = jax.ShapeDtypeStruct((len(self.rows), self._vocab), np.float32)
        return [compile_ahead(loop.choose, *self._choosing(), logits)]

    def compile_loop(self, prefilling: "Batch") -> list[Wait]:
        """Starts on the loop that requests which are being prefilled will need here."""
        coming = [request for request in prefilling.requests if request.capacity <= self.capacity]
        if self.recording or not any(request.budget > 1 for request in coming):
            return []
        rows = [*coming, *[None] * len(self.rows)][: len(self.rows)]
        drafting = self._drafting(coming)
        variant, controls, *arguments = self._arguments(rows, drafting, self._mailbox_for(coming, drafting))
        cache = prefilling.cache if prefilling.shape == self.shape else self._allocated()
        assert cache is not None
        return self._runner.compile_burst(variant, cache, controls, *arguments, None, np.zeros(3, np.int32))

    def advance(self, steps: int, until_ended: int | None = None) -> int:
        """About `steps` tokens for each request, or until so many requests have ended. Returns the steps taken."""
        requests, probe = self.requests, self.recording and self.recording.decode_probe
        room = self.capacity - max(request.held for request in requests)
        left = max(request.budget - len(request.token_ids) for request in requests)
        guides = [request.guide for request in requests if request.guide]
        most = min(room, left, loop.longest_burst(probe), *(guide.free_steps for guide in guides if guide.reasoning))
        drafting = self._drafting(requests)
        mailbox = self._mailbox_for(requests, drafting)
        steps = min(steps, most, *(guide.free_steps for guide in guides if mailbox is None))
        fewest = max(len(requests) - (until_ended or len(requests)), 0) + 1
        began = time.perf_counter()
        if self._runner.needs_host:
            choices = self._step_by_step(steps, fewest, probe)
        else:
            variant, *arguments = self._arguments(self.rows, drafting, mailbox)
            limits = np.array([steps, fewest, most], np.int32)
            with mailbox.answering(follower(guides[0].grammar.words, _guides(self.rows))) if mailbox else nullcontext():
                self.cache, choices = self._runner.burst(variant, self._allocated(), *arguments, probe, limits)
                choices = jax.device_get(choices)
        taken = max(int((choices.token_ids >= 0).any(axis=1).sum()), 1)
        self.step_seconds = (time.perf_counter() - began) / taken
        self._take(jax.tree.map(lambda leaf: leaf[:taken], choices), self.step_seconds)
        return taken

    def _step_by_step(self, steps: int, fewest: int, probe: Any) -> loop.Choice:
        """As a burst, for a model whose experts need the host."""
        runner, (variant, controls, rows), choices = self._runner, self._choosing(), list[loop.Choice]()
        while not choices or (len(choices) < steps and rows.active.sum() >= fewest):
            logits, self.cache, recorded = probed_decode_step(
                runner.config, runner.params, self._allocated(), rows.latest, rows.active, probe, donate=True
            )
            rows, choice = loop.choose(variant, controls, rows, logits)
            choices.append(choice._replace(recorded=recorded or None))
        return _on_host(choices)

    def _choosing(self) -> tuple[loop.Variant, loop.Controls, loop.Rows]:
        variant, controls, history, active = self._arguments(self.rows)
        rows = loop.begin(self._vocab, history, active)
        # Only a hook reads the tokens, and without them one program serves every capacity.
        unread = rows.history._replace(token_ids=history.token_ids[:, :1])
        return variant, controls, rows if variant.hook else rows._replace(history=unread)

    def _allocated(self) -> Cache:
        if self.cache is None:
            self.cache = self._runner.empty_cache(*self.shape)
        return self.cache

    def _drafting(self, requests: Sequence[Request]) -> Drafting | None:
        """Wrong drafts would be recorded by a probe, and would fetch offloaded experts for nothing."""
        wanted = all(request.settings.speculate for request in requests)
        suits = not self.recording and not self._runner.offloads
        # A grammar's masks are made on the host, along drafts that it has to know.
        by_head = any(r.settings.speculate == "mtp" for r in requests) and not any(r.guide for r in requests)
        return drafting_for(self._runner.config.decoder, len(self.rows), by_head) if wanted and suits else None

    def _mailbox_for(self, requests: Sequence[Request], drafting: Drafting | None) -> Mailbox | None:
        """Without one, the loop is left for each new mask of a grammar."""
        words = next((request.guide.grammar.words for request in requests if request.guide), None)
        if words is None or drafting or not self._runner.can_ask_host:
            return None
        if (sizes := (len(self.rows), len(self.rows) * (1 + words))) not in self._mailboxes:
            self._mailboxes = {sizes: Mailbox(*sizes)}
        return self._mailboxes[sizes]

    def _arguments(
        self, rows: Sequence[Request | None], drafting: Drafting | None = None, mailbox: Mailbox | None = None
    ) -> tuple[loop.Variant, loop.Controls, History, np.ndarray]:
        size, present = len(rows), {slot: request for slot, request in enumerate(rows) if request is not None}
        token_ids, keys = np.zeros((size, self.capacity + 1), np.int32), np.zeros((size, 2), np.uint32)
        (lengths, prompt_lengths, budgets, top_k), active = np.zeros((4, size), np.int32), np.zeros(size, bool)
        most = max(len(request.settings.ending_token_ids) + 1 for request in present.values())
        ending = np.full((size, max(power_of_two(most), _FEWEST_ENDING_TOKENS)), -1, np.int32)
        reals = np.tile(np.array([[0], [1], [0], [1], [0]], np.float32), size)
        for slot, request in present.items():
            settings, given, length = request.settings, len(request.prompt), request.length
            token_ids[slot, :given], token_ids[slot, given:length] = request.prompt.token_ids, request.token_ids
            lengths[slot], prompt_lengths[slot], budgets[slot] = length, given, request.budget
            keys[slot], top_k[slot], active[slot] = request.key, min(settings.top_k, self._vocab), request.running
            reals[:, slot] = settings.reals
            # A guided row pauses when its reasoning ends, since from there on each token needs a new mask.
            pause = request.guide.grammar.end_think if request.guide else None
            ends = [token for token in (*settings.ending_token_ids, pause) if token is not None and token < self._vocab]
            ending[slot, : len(ends)] = ends
        history = History(token_ids, lengths, prompt_lengths)  # type: ignore[arg-type]
        if self.shape not in self._hooks:
            processor = next(iter(present.values())).settings.logits_processor
            self._hooks[self.shape] = loop.trace_hook(processor, history, self._vocab)
        hook, hook_arrays = self._hooks[self.shape]
        wanted = [request.settings.logprobs for request in present.values() if request.settings.logprobs is not None]
        permitted, drafts = _masks(rows, history, drafting)
        credit = drafting and np.array([request.credit if request else 0 for request in rows], np.float32)
        address = mailbox and mailbox.address
        controls = loop.Controls(keys, budgets, ending, top_k, reals, permitted, hook_arrays, credit, drafts, address)
        return loop.Variant(max(wanted, default=None), hook, drafting), controls, history, active

    def _take(self, choices: loop.Choice, step_seconds: float) -> None:
        if choices.recorded:
            self.recording.add_burst(choices.recorded, choices.token_ids)
        for slot, request in enumerate(self.rows):
            if request is not None:
                request.take(choices, slot, step_seconds)


def _masks(rows: Sequence[Request | None], history: History, drafting: Drafting | None) -> tuple[Any, Any]:
    """The `permitted` and `drafts` of the controls."""
    words = next((request.guide.grammar.words for request in rows if request and request.guide), None)
    if words is None:
        return None, None
    guides = _guides(rows)
    if drafting is None:
        return permitted_tokens(words, guides)[None], None
    return permitted_along(words, guides, look_up(history, drafting.depth))


def _guides(rows: Sequence[Request | None]) -> list[Guide | None]:
    return [request.guide if request and request.running else None for request in rows]


def _on_host(choices: Sequence[loop.Choice]) -> loop.Choice:
    """With a leading axis of steps."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *jax.device_get(choices))
