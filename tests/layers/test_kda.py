"""The delta rule with a decay for each key channel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.compare import assert_close
from zoo.layers.kernels import delta_chunks, mosaic
from zoo.layers.mixers.delta_rule import CHUNK, chunked_delta_rule, recurrent_delta_rule

KEY_DIM = 10


def make_inputs(case, length=130, key_dim=KEY_DIM, value_dim=7):
    rng = np.random.default_rng(0)
    queries, keys = rng.normal(size=(2, 2, length, 2, key_dim))
    keys /= np.linalg.norm(keys, axis=-1, keepdims=True)
    values, state = rng.normal(size=(2, length, 4, value_dim)), rng.normal(size=(2, 4, key_dim, value_dim))
    beta, shape = rng.uniform(size=(2, length, 4)), (2, length, 4, key_dim)
    log_decay = {
        "spread": -5 * 10 ** rng.uniform(-4, 0, (4, key_dim)) * rng.uniform(size=shape),
        "at the bound": np.full(shape, -5.0),
        "far past the bound": np.full(shape, -30.0),
        "all or nothing": np.where(rng.uniform(size=shape) < 0.1, -200.0, 0),
        "repeated key": np.zeros(shape),
    }[case]
    if case == "repeated key":
        keys, beta = np.broadcast_to(keys[:, :1], keys.shape), np.full_like(beta, 0.99)
    return [x.astype(np.float32) for x in (queries, keys, values, log_decay, beta, state)]


@jax.jit(static_argnums=0)
def results_and_gradients(rule, inputs):
    results, pull_back = jax.vjp(rule, *inputs)
    rng = np.random.default_rng(1)
    return results, pull_back(tuple(rng.normal(size=part.shape).astype(np.float32) for part in results))


@pytest.mark.parametrize("case", ["spread", "at the bound", "far past the bound", "all or nothing", "repeated key"])
def test_chunked_equals_recurrent_in_results_and_gradients(case):
    inputs = make_inputs(case)
    assert_close(results_and_gradients(chunked_delta_rule, inputs), results_and_gradients(recurrent_delta_rule, inputs))


def test_equal_channels_give_the_rule_with_one_decay_for_each_head():
    *qkv, log_decay, beta, state = make_inputs("spread")
    by_channel, _ = results_and_gradients(
        chunked_delta_rule, [*qkv, log_decay[..., :1].repeat(KEY_DIM, -1), beta, state]
    )
    assert_close(by_channel, jax.jit(chunked_delta_rule)(*qkv, log_decay[..., 0], beta, state))


@pytest.mark.parametrize("rule", [chunked_delta_rule, recurrent_delta_rule])
def test_padding_leaves_the_state_exactly_as_it_was(rule):
    *qkv, log_decay, beta, state = make_inputs("spread")
    (_, after), _ = results_and_gradients(rule, [*qkv, 0 * log_decay, 0 * beta, state])
    assert np.array_equal(after, state)


def test_float16_does_not_overflow_at_the_bound():
    queries, keys, values, *rest = inputs = make_inputs("at the bound")
    narrow = jax.jit(chunked_delta_rule)(queries, keys, values.astype(np.float16), *rest)
    assert_close(narrow, results_and_gradients(recurrent_delta_rule, inputs)[0], 2e-3)


def test_no_array_has_a_key_for_each_pair_of_tokens():
    inputs = make_inputs("spread", length=4 * CHUNK, key_dim=128)

    def largest(jaxpr):
        own = [variable.aval.size for equation in jaxpr.eqns for variable in equation.outvars]
        inner = [getattr(value, "jaxpr", value) for equation in jaxpr.eqns for value in equation.params.values()]
        return max([0, *own, *(largest(value) for value in inner if hasattr(value, "eqns"))])

    # A gradient stacks one set of keys for each of the 6 run lengths; a key for each pair would be 64 sets.
    assert largest(results_and_gradients.trace(chunked_delta_rule, inputs).jaxpr.jaxpr) <= 6 * inputs[3].size


def test_the_kernel_takes_a_decay_by_channel_only_if_no_key_is_shared(monkeypatch):
    monkeypatch.setattr(mosaic, "available", lambda dtype: True)
    tokens = jnp.zeros((1, CHUNK, 2, 64), jnp.bfloat16)
    assert delta_chunks.supports(tokens, tokens, log_decay=tokens[..., 0])
    assert delta_chunks.supports(tokens, tokens, log_decay=tokens)
    assert not delta_chunks.supports(tokens[:, :, :1], tokens, log_decay=tokens)
