"""A caller's logits processor, traced afresh for each generation.

Keying the decode loop on the function itself would compile it again for every new lambda, and would miss a change
in what a function closes over. So the loop is keyed on the computation, and the arrays in it become data.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from zoo.errors import InputError
from zoo.generation.settings import History, LogitsProcessor


@dataclasses.dataclass(frozen=True)
class Hook:
    program: str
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
    arrays, hook = list(map(jnp.asarray, traced.consts)), Hook("", traced.jaxpr)
    # The jaxpr's text names callbacks, and the lowered text spells out the constants of inner jitted functions.
    lowered = jax.jit(hook.__call__).trace(arrays, logits, history).lower().as_text()
    return Hook(f"{traced.jaxpr}{lowered}", traced.jaxpr), arrays
