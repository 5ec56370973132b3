"""A caller's function, traced afresh for each call.

Keying a program on the function itself would compile it again for every new lambda, and would miss a change in what
a function closes over. So programs are keyed on the computation, and the arrays in it become data.
"""

import dataclasses
import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from zoo.errors import InputError


@dataclasses.dataclass(frozen=True)
class Computation:
    digest: bytes
    jaxpr: Any = dataclasses.field(compare=False)

    def __call__(self, arrays: list[jax.Array], *arguments: Any) -> jax.Array:
        return jax.core.eval_jaxpr(self.jaxpr, arrays, *jax.tree.leaves(arguments))[0]


def trace(what: str, function: Callable[..., jax.Array], *examples: Any) -> tuple[Computation, list[jax.Array]]:
    """The computation for arguments shaped like `examples`, and the arrays to call it with."""
    try:
        traced = jax.make_jaxpr(function)(*examples)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise InputError(f"{what} must be jittable: {str(error).splitlines()[0]}") from error
    digest = hashlib.blake2b(str(traced.jaxpr).encode())
    for value in _embedded_values(traced.jaxpr, outermost=True):
        is_key = jnp.issubdtype(jnp.result_type(value), jax.dtypes.prng_key)
        digest.update(np.asarray(jax.random.key_data(value) if is_key else value).tobytes())
    return Computation(digest.digest(), traced.jaxpr), list(map(jnp.asarray, traced.consts))


def _embedded_values(jaxpr: Any, outermost: bool = False) -> Iterator[Any]:
    """The arrays that are part of a computation but not of its text: literals, and inner functions' constants."""
    if not outermost:
        yield from getattr(jaxpr, "consts", ())
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    operands = [*jaxpr.outvars, *(operand for equation in jaxpr.eqns for operand in equation.invars)]
    yield from (operand.val for operand in operands if isinstance(operand, Literal))
    for parameter in jax.tree.leaves([equation.params for equation in jaxpr.eqns]):
        if hasattr(parameter, "eqns"):
            yield from _embedded_values(parameter)
