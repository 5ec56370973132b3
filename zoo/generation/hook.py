"""A caller's logits processor, traced afresh for each generation.

Keying the decode loop on the function itself would compile it again for every new lambda, and would miss a change
in what a function closes over. So the loop is keyed on the computation, and the arrays in it become data.
"""

import dataclasses
import hashlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from zoo.errors import InputError
from zoo.generation.settings import History, LogitsProcessor


@dataclasses.dataclass(frozen=True)
class Hook:
    digest: bytes
    jaxpr: Any = dataclasses.field(compare=False)

    def __call__(self, arrays: list[jax.Array], logits: jax.Array, history: History) -> jax.Array:
        return jax.core.eval_jaxpr(self.jaxpr, arrays, logits, *history)[0]


def trace_hook(processor: LogitsProcessor | None, history: History, vocab: int) -> tuple[Hook | None, list[jax.Array]]:
    """The hook for a history of this shape, and the arrays to call it with."""
    if processor is None:
        return None, []
    logits = jax.ShapeDtypeStruct((len(history.lengths), vocab), jnp.float32)

    def process(logits: jax.Array, history: History) -> jax.Array:
        result = processor(logits, history)
        if getattr(result, "shape", None) != logits.shape:
            raise InputError(f"logits_processor must return an array of shape {list(logits.shape)}")
        return jnp.asarray(result, jnp.float32)

    try:
        traced = jax.make_jaxpr(process)(logits, history)
    except jax.errors.JAXTypeError as error:
        raise InputError(f"logits_processor must be jittable: {str(error).splitlines()[0]}") from error
    digest = hashlib.blake2b(str(traced.jaxpr).encode())
    for value in _embedded_values(traced.jaxpr, outermost=True):
        is_key = jnp.issubdtype(jnp.result_type(value), jax.dtypes.prng_key)
        digest.update(np.asarray(jax.random.key_data(value) if is_key else value).tobytes())
    return Hook(digest.digest(), traced.jaxpr), list(map(jnp.asarray, traced.consts))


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
