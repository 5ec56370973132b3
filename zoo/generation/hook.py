"""A caller's logits processor, as a computation that the decode loop can be keyed on."""

import jax
import jax.numpy as jnp

from zoo.errors import InputError
from zoo.generation.settings import History, LogitsProcessor
from zoo.models.computation import Computation, trace

Hook = Computation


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

    return trace("logits_processor", process, logits, history)
