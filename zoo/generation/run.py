"""One generation: rows that start together, and the replies that they add up to."""

import collections
import dataclasses
import zlib
from collections.abc import Generator, Iterator, Sequence

import numpy as np

from zoo.generation.engine import Engine
from zoo.generation.recording import Recording
from zoo.generation.reply import Reply
from zoo.generation.row import RowMaker
from zoo.generation.settings import Settings
from zoo.generation.slots import Slots
from zoo.generation.transcript import Piece
from zoo.inputs.buckets import power_of_two
from zoo.inputs.prompt import Prompt
from zoo.models.cache import Cache


def row_keys(prompts: Sequence[Prompt], seed: int | None) -> np.ndarray:
    """Key data [rows, 2] from the seed and the row's own tokens and pixels, so that batching changes no reply.

    A prompt that is repeated gets a new key each time, which is how to draw several replies to it.
    """
    if seed is None:
        return np.random.default_rng().integers(0, 2**32, (len(prompts), 2), dtype=np.uint32)
    repeats: collections.Counter[bytes] = collections.Counter()
    keys = []
    for content in (prompt.fingerprints().tobytes() for prompt in prompts):
        keys.append(
            np.random.SeedSequence(int(seed), spawn_key=(zlib.crc32(content), repeats[content])).generate_state(2)
        )
        repeats[content] += 1
    return np.array(keys, np.uint32)


class Run:
    """Iterate over it for (row, piece of text); then `replies` has the results and `cache` what was computed.

    A given `cache`, which is consumed, already holds the first `done` tokens of the one prompt.
    The prompts are `numbers` among the `count` that the caller gave.
    """

    def __init__(
        self,
        engine: Engine,
        prompts: Sequence[Prompt],
        settings: Settings,
        *,
        keys: np.ndarray | None = None,
        streaming: bool = False,
        cache: Cache | None = None,
        done: int = 0,
        numbers: Sequence[int] = (0,),
        count: int = 1,
    ) -> None:
        self.cache, self._done = cache, done
        self._maker = RowMaker(engine, settings, streaming=streaming)
        keys = engine.shared_keys(row_keys(prompts, settings.seed) if keys is None else keys)
        self._rows = [self._maker(prompt, key) for prompt, key in zip(prompts, keys, strict=True)]
        self._recording = None
        if settings.probed:
            self._recording = Recording(engine, settings, self._rows, power_of_two(len(prompts)), numbers, count)

    def __iter__(self) -> Iterator[tuple[int, Piece]]:
        maker, prompts = self._maker, [row.prompt for row in self._rows]
        slots = Slots(maker, maker.engine.cache_for(prompts, maker.settings, self.cache), self._rows, self._recording)
        self.cache = None
        yield from self._checked(slots.start(self._done))
        while slots.running:
            yield from self._checked(slots.advance())
        self.cache = slots.cache

    def replies(self) -> list[Reply]:
        replies = [row.reply() for row in self._rows]
        if (recording := self._recording) is None:
            return replies
        return [dataclasses.replace(reply, recorded=recording.results(slot)) for slot, reply in enumerate(replies)]

    def follow(self) -> Generator[Piece, None, Reply]:
        """The pieces of a run with one row, and at the end its reply."""
        for _, piece in self:
            yield piece
        return self.replies()[0]

    def complete(self) -> list[Reply]:
        collections.deque(self, maxlen=0)
        return self.replies()

    def _checked(self, pieces: list[tuple[int, Piece]]) -> list[tuple[int, Piece]]:
        for row in self._rows:
            if row.error is not None:
                raise row.error
        return pieces
