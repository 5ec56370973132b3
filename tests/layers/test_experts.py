import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.compare import assert_close
from zoo.layers import experts
from zoo.layers.router import top_k_by_rank


def operands(tokens, count, favourites, k=3):
    rng = np.random.default_rng(tokens)
    ids = count - 1 - np.argsort(rng.random((tokens, favourites)), axis=1)[:, :k]
    shapes = (tokens, 10), (tokens, k), (count, 14, 10), (count, 10, 7)
    x, weights, gate_up, down = (rng.normal(size=shape).astype(np.float32) for shape in shapes)
    return x, ids.astype(np.int32), weights, gate_up, down


def every_expert(x, ids, weights, gate_up, down):
    gate, up = jnp.split(jnp.einsum("td,efd->tef", x, gate_up), 2, axis=-1)
    shares = jnp.einsum("tk,tke->te", weights, jax.nn.one_hot(ids, len(down)))
    return jnp.einsum("te,tef,edf->td", shares, jax.nn.silu(gate) * up, down)


@pytest.fixture(params=["cpu tiles", "accelerator tiles", "per token"])
def apply(request, monkeypatch):
    monkeypatch.setattr(experts, "on_cpu", lambda: request.param == "cpu tiles")
    monkeypatch.setattr(experts, "_GATHERED_BYTES", 4000)
    function = experts.apply_per_token if request.param == "per token" else experts.apply_by_tiles
    return lambda *arrays: function(*map(jnp.asarray, arrays))


@pytest.mark.parametrize(("tokens", "favourites"), [(1, 11), (37, 11), (37, 3), (700, 4)])
def test_no_token_is_dropped_under_any_skew(apply, tokens, favourites):
    arrays = operands(tokens, 11, favourites)
    assert_close(jax.jit(apply)(*arrays), jax.jit(every_expert)(*arrays))


def test_gradients(apply):
    def gradient(function):
        return jax.jit(jax.grad(lambda *arrays: jnp.sum(function(*arrays) ** 2), (0, 2, 3, 4)))(*operands(37, 11, 6))

    assert_close(gradient(apply), gradient(every_expert))


@pytest.mark.parametrize("tokens", [1, 50, 2000])
@pytest.mark.parametrize("count", [8, 256, 4096])
def test_work_follows_the_choices_not_the_experts(monkeypatch, tokens, count):
    """Every row that reaches a matmul passes through `run_tiles`."""
    rows = []

    def counting(tiles, *rest, gating):
        rows.append(tiles.shape[0] * tiles.shape[1])
        return tiles

    monkeypatch.setattr(experts, "run_tiles", counting)
    jax.eval_shape(lambda *arrays: experts.apply_by_tiles(*arrays), *operands(tokens, count, 8))
    assert 3 * tokens <= rows[0] <= 3 * (3 * tokens)


def test_top_k_by_rank_equals_top_k_with_ties():
    scores = np.random.default_rng(0).integers(-5, 5, (40, 23)).astype(np.float32)
    scores[0, 4:] = -np.inf
    for ours, expected in zip(top_k_by_rank(scores, 6), jax.lax.top_k(scores, 6), strict=True):
        assert np.array_equal(ours, expected)
    assert top_k_by_rank(np.full(23, np.nan), 6)[1].max() < 23
