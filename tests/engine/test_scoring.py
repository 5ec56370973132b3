"""Scoring many pairs at once gives each the score that a plain pass over it gives."""

import itertools

import jax
import numpy as np
import pytest

import zoo
from tests.support.compare import assert_close
from tests.support.tiny import token_ids
from zoo.engine.room import Room
from zoo.engine.scoring import score_pairs
from zoo.engine.sharing import tree_of


def ids(length, seed):
    return token_ids(length, seed=seed).tolist()


def run_by(parts, before=()):
    """Continuation number -> [(what precedes a judged token, that token)], and how many tokens are run."""
    seen, count = {}, 0
    for part in parts:
        assert part.start == len(before) and part.token_ids
        for number, column, judged in part.judged:
            assert column + len(judged) <= len(part.token_ids)
            steps = [((*before, *part.token_ids[: at + 1]), token) for at, token in enumerate(judged, column)]
            seen.setdefault(number, []).extend(steps)
        below, more = run_by(part.children, (*before, *part.token_ids))
        for number, steps in below.items():
            seen.setdefault(number, []).extend(steps)
        count += len(part.token_ids) + more
    return seen, count


def test_a_tree_judges_each_token_once_after_all_that_precedes_it():
    rng = np.random.default_rng(0)
    for _ in range(200):
        # Of two tokens, so that texts often repeat or begin one another.
        pairs = [[rng.integers(0, 2, rng.integers(1, most)).tolist() for most in (7, 5)] for _ in range(25)]
        expected = {n: [((*a, *b[:i]), token) for i, token in enumerate(b)] for n, (a, b) in enumerate(pairs)}
        assert run_by(tree_of(pairs, 2))[0] == expected


def test_each_subject_keeps_its_own_examples_although_all_share_a_heading():
    subjects = [ids(20, 0) + [subject] * 100 for subject in range(12)]
    pairs = [
        ([*subject, 20 + question, 1], [choice]) for subject in subjects for question in (0, 1) for choice in (5, 6)
    ]
    assert run_by(tree_of(pairs, 16))[1] == 12 * 120 + 24 * 2
    # Where the examples are short, the heading saves more.
    pairs = [([*context[:21], *context[120:]], choice) for context, choice in pairs]
    assert run_by(tree_of(pairs, 16))[1] == 20 + 24 * 3


def test_scores_equal_those_of_plain_passes_and_shared_tokens_run_once(hybrid, passes):
    contexts = [[*ids(20, 0), number, *ids(length, number)] for number, length in enumerate((1, 9, 4, 6, 2))]
    endings = [[7], [8, 9], [8, 10], ids(7, 50)]
    pairs = [*itertools.product(contexts, endings), (ids(3, 60), ids(30, 61)), ([5], [6]), (contexts[0], [7])]
    padded = np.array([(a + b + [0] * 40)[:40] for a, b in pairs])
    logprobs = np.asarray(jax.nn.log_softmax(hybrid.logits(padded)))
    pairs.append((contexts[1], [int(logprobs[4, len(contexts[1]) - 1].argmax())]))
    logprobs = np.concatenate([logprobs, logprobs[4:5]])

    passes.clear()
    engine, reported = hybrid.engine(), []
    scores = score_pairs(engine.runner, engine.room, pairs, 4, lambda number, score: reported.append((number, score)))
    for (context, continuation), score, row in zip(pairs, scores, logprobs, strict=True):
        own = row[len(context) - 1 :][: len(continuation)]
        assert_close(np.array(score.logprobs), own[range(len(own)), continuation])
        assert score.greedy == (own.argmax(axis=1).tolist() == continuation)
    assert scores[-1].greedy and sorted(reported, key=lambda one: one[0]) == list(enumerate(scores))
    assert sum(tokens for *_, tokens in passes) == 20 + (2 + 10 + 5 + 7 + 3) + 5 * (1 + 6) + 32 + 1
    assert max(rows for rows, *_ in passes) == 4


def test_fewer_rows_run_when_memory_is_short(dense, passes):
    engine, pairs = dense.engine(), [([number, 1], [2]) for number in range(12)]
    room = Room(engine.runner, dense.plan(context=1))
    room.free -= room.spare([(4, 64)])
    assert len(score_pairs(engine.runner, room, pairs)) == 12 and {rows for rows, *_ in passes} <= {4, 2}


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        (([], [1]), "context of pair 1 has no tokens"),
        (([1], []), "continuation of pair 1 has no tokens"),
        (([1], [999]), "token id 999 is outside"),
        (([1] * 8192, [1, 2]), "8193 tokens do not fit"),
    ],
)
def test_a_bad_pair_is_refused_before_any_runs(dense, passes, pair, message):
    engine = dense.engine()
    with pytest.raises(zoo.InputError, match=message):
        score_pairs(engine.runner, engine.room, [([1], [2]), pair])
    assert not passes
