"""Prompts on their way into a cache, one chunk at a time."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from zoo.compiling import Wait, compile_ahead
from zoo.encoders.encoder import encode
from zoo.engine.batch import Batch
from zoo.engine.prefixes import Hit, Prefixes
from zoo.engine.runner import Runner
from zoo.inputs.batch import Inputs
from zoo.inputs.prompt import Piece, Prompt
from zoo.models.decoder import compile_forward
from zoo.models.probe import Probe, Recorded
from zoo.steps.tokens import Prefill


class Group(Batch):
    """A batch that begins with a `hit`, and goes through the rest of `prompts` in chunks of these `sizes`.

    Once it has `logits` [batch, vocab], the cache holds the prompts. A group without requests is a stem: a beginning
    that is computed for the store.
    """

    def __init__(
        self,
        runner: Runner,
        prefixes: Prefixes,
        lane: object,
        shape: tuple[int, int],
        prompts: Sequence[Prompt],
        hit: Hit,
        sizes: Sequence[int],
        probe: Probe | None = None,
    ) -> None:
        super().__init__(runner, lane, *shape)
        self.prompts, self.recorded = prompts, Recorded()
        self.logits: jax.Array | None = None
        # The programs that are being compiled for its passes, for its first tokens and for the loop after them.
        self._for_passes: list[Wait] = []
        self._for_choice: list[Wait] = []
        self._for_loop: list[Wait] = []
        self._sizes, self._pieces = () if probe else sizes, list[Piece]()
        self.cache, known = prefixes.resume(hit, prompts[0], *shape)
        self._prefill: Prefill | None = None
        if not sizes:
            assert known is not None
            self._known = jnp.repeat(known, shape[0], axis=0) if shape[0] > 1 else known
            return
        parts = [prompt.part(hit.length, len(prompt)) for prompt in prompts]
        inputs = Inputs.from_prompts([*parts, *[None] * (shape[0] - len(parts))])

        self._pieces = [picture.patches for picture in inputs.pictures]

        def features(index: int) -> jax.Array:
            patches, row, start, _ = inputs.pictures[index]
            encoded = functools.partial(encode, runner.config.vision, runner.params["tower"], patches)
            if not prefixes.feature_bytes:
                return encoded()
            return prefixes.features(int(prompts[row].contents[hit.length + start, 0]), encoded)

        self._prefill = Prefill(
            runner.config,
            runner.params,
            self.cache,
            inputs,
            sizes,
            probe,
            features=features,
            programs=runner.prefill_programs,
        )

    def compile_ahead(self, home: Batch | None) -> None:
        """Starts on every new program from here to decoding in `home`, the slowest first."""
        runner, config = self._runner, self._runner.config
        self._for_loop = home.compile_loop(self) if home else []
        # On a mesh, a program depends on how its operands lie, which is known only once they exist.
        if runner.mesh is None and self.cache is not None:
            for piece in self._pieces if self._sizes else ():
                if runner.is_new("tower", *map(np.shape, jax.tree.leaves(piece))):
                    self._for_passes.append(compile_ahead(encode, config.vision, runner.params["tower"], piece))
            for size in dict.fromkeys(self._sizes):
                if runner.is_new("pass", self.shape, size):
                    self._for_passes += compile_forward(
                        config.decoder, runner.params["decoder"], self.cache, size, runner.prefill_programs
                    )
        self._for_choice = self.compile_choice() if self.requests else []

    @property
    def compiling(self) -> list[Wait]:
        return [*self._for_passes, *self._for_choice, *self._for_loop]

    def choose_first(self) -> None:
        assert self.logits is not None
        if self.recording:
            self.recording.add_prefill(self.recorded)
        _wait_for(self._for_choice)
        self.choose(self.logits)
        # Now, so that a reply does not stall after its first word.
        if any(request.running for request in self.requests):
            _wait_for(self._for_loop)

    def advance_prefill(self) -> None:
        _wait_for(self._for_passes)
        if (prefill := self._prefill) is None:
            self.logits = self._known
            return
        prefill.advance(donate=True)
        self.cache = prefill.cache
        if prefill.done:
            (self.logits, self.cache, self.recorded), self._prefill = prefill.results(), None


def _wait_for(programs: list[Wait]) -> None:
    while programs:
        programs.pop()()
