"""Contexts and their continuations as a tree, so that the tokens which they share are computed once.

It has up to three levels: a stem that several contexts begin with, such as a task's examples; the rest of each
context; and the rest of each of its continuations.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

Tokens = tuple[int, ...]


class Judged(NamedTuple):
    """Tokens of the continuation with this `number`. The first is predicted at this `column` of a part."""

    number: int
    column: int
    token_ids: Tokens


@dataclasses.dataclass(frozen=True, eq=False)
class Part:
    """Tokens to run, which follow `start` others."""

    start: int
    token_ids: Tokens
    judged: Sequence[Judged] = ()
    children: Sequence["Part"] = ()

    @functools.cached_property
    def reach(self) -> int:
        """The length of the longest sequence that goes through it."""
        return max((child.reach for child in self.children), default=self.start + len(self.token_ids))

    @functools.cached_property
    def levels(self) -> int:
        return 1 + max((child.levels for child in self.children), default=0)


def tree_of(pairs: Iterable[tuple[Sequence[int], Sequence[int]]], shortest_stem: int) -> list[Part]:
    """The roots. Continuations are numbered in the order of the pairs, and neither side of a pair is empty."""
    grouped: dict[Tokens, dict[int, Tokens]] = collections.defaultdict(dict)
    for number, (context, continuation) in enumerate(pairs):
        grouped[tuple(context)][number] = tuple(continuation)
    contexts = sorted(grouped)
    # A context's last token predicts its continuations, so it stays out of the stem.
    shared = [_common_length(first[:-1], second[:-1]) for first, second in itertools.pairwise(contexts)]
    roots = []
    for start, end, length in _best_stems([length if length >= shortest_stem else 0 for length in shared]):
        children = [_trunk(context, length, grouped.pop(context)) for context in contexts[start:end]]
        roots.append(Part(0, contexts[start][:length], (), children))
    return roots + [_trunk(context, 0, continuations) for context, continuations in grouped.items()]


def savings(prompts: Sequence[Sequence[int]], shortest_stem: int) -> list[int]:
    """For each prompt, the tokens that are saved in all by running once what it shares with others."""
    saved = [0] * len(prompts)
    for root in tree_of(((prompt, [0]) for prompt in prompts), shortest_stem):
        numbers = [one.number for part in (root, *root.children) for one in part.judged]
        for number in numbers:
            saved[number] = (len(numbers) - 1) * len(root.token_ids)
    return saved


def branches(start: int, continuations: Mapping[int, Tokens]) -> list[Part]:
    """The parts that judge all but the first token of each. A last token predicts nothing, and so is not run."""
    alike = collections.defaultdict(list)
    for number, token_ids in continuations.items():
        alike[token_ids[:-1]].append(Judged(number, 0, token_ids[1:]))
    return [Part(start, fed, judged) for fed, judged in alike.items() if fed]


def _trunk(context: Tokens, start: int, continuations: Mapping[int, Tokens]) -> Part:
    """The context from `start`, and whatever all its continuations begin with: of a lone one, everything."""
    fed = [token_ids[:-1] for token_ids in continuations.values()]
    common = _common_length(min(fed), max(fed))
    judged = [Judged(number, len(context) - start - 1, ids[: common + 1]) for number, ids in continuations.items()]
    rest = {number: token_ids[common:] for number, token_ids in continuations.items()}
    return Part(start, context[start:] + fed[0][:common], judged, branches(len(context) + common, rest))


@dataclasses.dataclass
class _Run:
    """Neighbours from `start` that share `length` tokens, and the best `stems` among them, which save `saved`."""

    length: int
    start: int
    saved: int = 0
    stems: list[tuple[int, int, int]] = dataclasses.field(default_factory=list)


def _best_stems(shared: Sequence[int]) -> list[tuple[int, int, int]]:
    """The (start, end, length) of the runs of sorted texts that save the most tokens, from what neighbours share.

    Runs nest. One that closes either takes a single stem or keeps those of the runs inside it.
    """
    nested = [_Run(0, 0)]
    for end, length in enumerate([*shared, 0], 1):
        closed = _Run(0, end - 1)
        while nested[-1].length > length:
            inner, closed = closed, nested.pop()
            closed.saved, closed.stems = closed.saved + inner.saved, closed.stems + inner.stems
            if (saved := (end - closed.start - 1) * closed.length) > closed.saved:
                closed.saved, closed.stems = saved, [(closed.start, end, closed.length)]
        if nested[-1].length < length:
            nested.append(_Run(length, closed.start))
        nested[-1].saved += closed.saved
        nested[-1].stems += closed.stems
    return nested[0].stems


def _common_length(first: Tokens, second: Tokens) -> int:
    differences = (place for place, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))
