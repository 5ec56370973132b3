"""Making a model with random weights say what a test needs, through the logits-processor hook."""

import functools

import jax.numpy as jnp


@functools.cache
def saying(*parts):
    """A processor that forces these token ids and these strings' bytes, and then repeats the last."""
    script = [token for part in parts for token in (part.encode() if isinstance(part, str) else [part])]

    def force(logits, history):
        wanted = jnp.take(jnp.array(script), history.lengths - history.prompt_lengths, mode="clip")
        return jnp.where(jnp.arange(logits.shape[-1]) == wanted[:, None], 0.0, -jnp.inf)

    return force
