import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.compare import assert_close
from zoo.layers import attend as module
from zoo.layers.kernels import cudnn_attention

COUNTS, STARTS = np.array([77, 130]), np.array([0, 53])


def operands():
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(np.float32) for shape in ((2, 77, 6, 8), (2, 140, 2, 8), (2, 140, 2, 8))]


def expected(queries, keys, values, causal, window):
    key, query = np.arange(140), (STARTS[:, None] + np.arange(77))[..., None]
    visible = (key < COUNTS[:, None, None]) & ((key <= query) | (not causal)) & (key > query - (window or 999))
    return jax.nn.dot_product_attention(queries, keys, values, mask=visible[:, None])


@pytest.mark.parametrize(("causal", "window"), [(False, None), (True, None), (True, 9)])
@pytest.mark.parametrize("path", ["whole", "blocks", "masks for cudnn"])
def test_values_and_gradients(monkeypatch, path, causal, window):
    monkeypatch.setattr(module, "_CPU_KEYS", 999 if path == "whole" else 32)
    if path != "whole":
        monkeypatch.setattr(module, "_CPU_SCORES", 1)
        monkeypatch.setattr(module, "_ACCELERATOR_SCORES", 1)
    if path == "masks for cudnn":
        on_xla = functools.partial(jax.nn.dot_product_attention)
        monkeypatch.setattr(cudnn_attention, "supports", lambda *_: True)
        monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *a, implementation=None, **k: on_xla(*a, **k))

    def ours(*arrays):
        return module.attend(*arrays, jnp.asarray(COUNTS), jnp.asarray(STARTS) if causal else None, window=window)

    def with_gradient(function):
        return jax.jit(lambda *arrays: (function(*arrays), jax.vjp(function, *arrays)[1](arrays[0])))(*operands())

    assert_close(with_gradient(ours), with_gradient(lambda *arrays: expected(*arrays, causal, window)))


def test_memory_is_linear_in_length_in_the_gradient_too():
    def scratch(length):
        x = jax.ShapeDtypeStruct((1, length, 4, 16), jnp.float32)
        gradient = jax.grad(lambda x: module.attend(x, x, x, jnp.array([length]), jnp.array([0])).sum())
        return jax.jit(gradient).lower(x).compile().memory_analysis().temp_size_in_bytes

    assert scratch(2**17) < 4.5 * scratch(2**15)
