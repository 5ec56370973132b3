"""A kernel's own backward pass serves gradients, and leaves every other derivative to the plain version."""

import jax
import jax.numpy as jnp
import pytest

from tests.support.compare import assert_close
from zoo.layers.kernels.backward import with_backward

X, IDS, SCALE = jnp.array([0.3, -1.2, 2.0]), jnp.array([2, 0, 0]), jnp.array([1.5, 0.5, -1.0])


def plain(x, ids, scale):
    return jnp.sin(x[ids]) * scale


def backward(cotangent, x, ids, scale):
    return (jnp.zeros_like(x).at[ids].add(cotangent * scale * jnp.cos(x[ids])),)


def loss(function):
    return lambda x, scale=SCALE: jnp.sum(function(x, IDS, scale) ** 2)


TRANSFORMS = {
    "gradient": lambda f: jax.grad(f)(X),
    "rematerialised": lambda f: jax.jit(jax.grad(jax.checkpoint(f)))(X),
    "of another operand too": lambda f: jax.grad(f, (0, 1))(X, SCALE),
    "forward mode": lambda f: jax.jit(jax.jacfwd(f))(X),
    "forward twice": lambda f: jax.jacfwd(jax.jacfwd(f))(X),
    "hessian": lambda f: jax.hessian(f)(X),
    "backward twice": lambda f: jax.jacrev(jax.grad(f))(X),
    "backward of forward": lambda f: jax.jacrev(jax.jacfwd(f))(X),
    "gradient of vmap": lambda f: jax.grad(lambda x: jax.vmap(jax.jit(f))(x).sum())(jnp.stack([X, -X])),
    "vmap of gradient": lambda f: jax.vmap(jax.grad(f))(jnp.stack([X, -X])),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_derivatives_equal_the_plain_ones(name, quick_collections):
    with jax.checking_leaks():
        found = TRANSFORMS[name](loss(with_backward(plain, plain, backward, (0,))))
    assert_close(found, TRANSFORMS[name](loss(plain)))


def test_a_gradient_is_that_of_the_backward_pass():
    marked = with_backward(plain, plain, lambda *arrays: (3 * backward(*arrays)[0],), (0,))
    assert_close(jax.jit(jax.grad(jax.checkpoint(loss(marked))))(X), 3 * jax.grad(loss(plain))(X))
