"""Prompts on their way into a cache, one chunk at a time."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from zoo.encoders.encoder import encode
from zoo.engine.batch import Batch
from zoo.engine.prefixes import Hit, Prefixes
from zoo.engine.runner import Runner
from zoo.inputs.batch import Inputs
from zoo.inputs.prompt import Prompt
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
        self.wait_for_loop: Callable[[], None] | None = None
        self.cache, known = prefixes.resume(hit, prompts[0], *shape)
        self._prefill: Prefill | None = None
        if not sizes:
            assert known is not None
            self._known = jnp.repeat(known, shape[0], axis=0) if shape[0] > 1 else known
            return
        parts = [prompt.part(hit.length, len(prompt)) for prompt in prompts]
        inputs = Inputs.from_prompts([*parts, *[None] * (shape[0] - len(parts))])

        def features(index: int) -> jax.Array:
            patches, row, start, _ = inputs.pictures[index]
            encoded = functools.partial(encode, runner.config.vision, runner.params["tower"], patches)
            if not prefixes.feature_bytes:
                return encoded()
            return prefixes.features(int(prompts[row].contents[hit.length + start, 0]), encoded)

        self._prefill = Prefill(runner.config, runner.params, self.cache, inputs, sizes, probe, features=features)

    def advance_prefill(self) -> None:
        if (prefill := self._prefill) is None:
            self.logits = self._known
            return
        prefill.advance(donate=True)
        self.cache = prefill.cache
        if prefill.done:
            (self.logits, self.cache, self.recorded), self._prefill = prefill.results(), None
