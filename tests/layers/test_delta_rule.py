import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.compare import assert_close
from zoo.layers.mixers.delta_rule import chunked_delta_rule, recurrent_delta_rule
from zoo.layers.norms import l2_normalize


def operands(case, length=130):
    rng = np.random.default_rng(0)
    queries, keys = (l2_normalize(rng.normal(size=(2, length, 2, 10))) for _ in range(2))
    values, state = rng.normal(size=(2, length, 6, 7)), rng.normal(size=(2, 6, 10, 7))
    log_decay, beta = -np.exp(rng.normal(-3, 1.5, (2, length, 6))), rng.random((2, length, 6))
    if case == "fast decay":
        log_decay[:] = -30
    if case == "one key":
        keys, log_decay[:], beta[:] = np.broadcast_to(keys[:, :1], keys.shape), 0, 0.99
    if case == "sudden forgetting":
        log_decay[:, 3::20] = -3000
    return [jnp.asarray(x, jnp.float32) for x in (queries, keys, values, log_decay, beta, state)]


def by_definition(queries, keys, values, log_decay, beta, state):
    queries, keys = np.repeat(queries, 3, axis=2), np.repeat(keys, 3, axis=2)
    outputs = []
    for t in range(values.shape[1]):
        state = state * np.exp(log_decay[:, t])[..., None, None]
        error = values[:, t] - np.einsum("bhkv,bhk->bhv", state, keys[:, t])
        state = state + np.einsum("bh,bhk,bhv->bhkv", beta[:, t], keys[:, t], error)
        outputs.append(np.einsum("bhkv,bhk->bhv", state, queries[:, t]))
    return np.stack(outputs, axis=1), state


CASES = ["ordinary", "fast decay", "one key", "sudden forgetting"]
RULES = [jax.jit(chunked_delta_rule), jax.jit(recurrent_delta_rule)]
GRADIENTS = [jax.jit(jax.grad(lambda args, rule=rule: sum(jnp.sum(x**2) for x in rule(*args)))) for rule in RULES]


@pytest.mark.parametrize("case", CASES)
def test_both_forms_follow_the_definition(case):
    expected = by_definition(*(np.asarray(x, np.float64) for x in operands(case)))
    for rule in RULES:
        assert_close(rule(*operands(case)), expected, 1e-5)


@pytest.mark.parametrize("case", CASES)
def test_gradients_are_finite_and_agree(case):
    chunked, recurrent = (np.concatenate([g.ravel() for g in grad(operands(case))]) for grad in GRADIENTS)
    assert_close(chunked, recurrent)
