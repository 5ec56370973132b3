import jax
import jax.numpy as jnp
import numpy as np
import pytest

import zoo
from zoo.engine import sampling

SHARES = np.array([0.05, 0.4, 0.1, 0.3, 0.15])
WAYS = sampling.reach_among_few, sampling.reach_by_search
filter_by = jax.jit(sampling.filtered_logits, static_argnums=5)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, SHARES),
        ({"temperature": 0.5}, SHARES**2),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e-6}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, SHARES * [0, 1, 0, 1, 0]),
        ({"top_p": 0.8}, SHARES * [0, 1, 0, 1, 1]),
        ({"top_p": 0.0}, [0, 1, 0, 0, 0]),
        ({"min_p": 0.2}, SHARES * [0, 1, 1, 1, 1]),
        ({"top_k": 2, "top_p": 0.5}, [0, 1, 0, 0, 0]),
    ],
)
def test_frequencies(options, weights):
    tokens = zoo.sample(jax.random.key(0), np.tile(np.log(SHARES), (20_000, 1)), **options)
    found, expected = np.bincount(tokens, minlength=5) / 20_000, np.divide(weights, np.sum(weights))
    assert np.array_equal(found > 0, expected > 0)
    assert np.abs(found - expected).max() < 0.012


@pytest.mark.parametrize("cpu", [True, False])
def test_the_search_keeps_what_a_sort_keeps(monkeypatch, cpu):
    monkeypatch.setattr(sampling, "on_cpu", lambda: cpu)
    logits = np.random.default_rng(0).normal(0, 4, 5003).astype(np.float32)
    logits[::7] = -np.inf
    order = np.argsort(-logits)
    filtered = jax.jit(lambda *settings: sampling.filtered_logits(jnp.asarray(logits), *settings))
    for top_k, top_p in [(1, 1.0), (777, 1.0), (0, 0.9), (50, 0.6), (9999, 0.99)]:
        shares = np.exp(logits[order[: top_k or None]].astype(np.float64))
        kept = order[: np.sum((np.cumsum(shares) - shares) / shares.sum() < top_p)]
        assert set(np.flatnonzero(np.isfinite(filtered(1.0, top_k, top_p, 0.0)))) == set(kept)


@pytest.mark.parametrize("vocab", [5, 2049, 70_001])
@pytest.mark.parametrize("step", [1e-6, 0.5, 8], ids=["distinct", "some ties", "thousands of ties"])
def test_a_small_top_k_keeps_what_the_search_keeps(vocab, step):
    logits = np.round(np.random.default_rng(0).normal(0, 2, vocab) / step).astype(np.float32) * step
    logits[1::7], logits[-1] = -np.inf, logits.max()
    for settings in [(1.0, 1, 1.0, 0.0), (0.7, 20, 0.95, 0.0), (2.0, 64, 0.6, 0.01), (1.0, 64, 1.0, 0), (1.0, 9, 0, 0)]:
        short, searched = (filter_by(logits, *map(np.float32, settings), way) for way in WAYS)
        np.testing.assert_array_equal(short, searched)


def test_settings_and_keys_for_each_row():
    logits, keys = np.zeros((2, 1000), np.float32), jax.random.split(jax.random.PRNGKey(1))
    logits[:, 7] = 1
    together = zoo.sample(keys, logits, np.array([0.0, 1.0]))
    assert together.tolist() == [7, zoo.sample(keys[1], logits[1])] != [7, 7]


def test_penalties():
    in_prompt, in_reply = np.array([1, 1, 0, 0], bool), np.array([0, 0, 1, 0], bool)
    assert sampling.penalize(jnp.array([4.0, -4, 6, 6]), in_prompt, in_reply, 2, 0.5).tolist() == [2, -8, 2.5, 6]


def test_a_negative_temperature_is_refused():
    with pytest.raises(zoo.InputError, match="temperature must be 0 or more"):
        zoo.sample(jax.random.key(0), np.zeros(3), -1.0)
