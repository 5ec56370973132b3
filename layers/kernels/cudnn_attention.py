"""Flash attention through cuDNN, on Ampere and later."""

import jax
import jax.numpy as jnp

from zoo.layers.kernels.dispatch import kernel_generation

# Below this, reading the keys is the whole cost and XLA does it as fast.
_FEWEST_QUERIES = 16


def supports(queries: jax.Array, values: jax.Array) -> bool:
    generation = kernel_generation(queries.dtype)
    length, dim = queries.shape[1], queries.shape[-1]
    return (
        generation >= 8
        and dim == values.shape[-1]
        and dim % 8 == 0
        and dim <= (256 if generation == 9 else 128)
        and length >= _FEWEST_QUERIES
        and length % 8 == 0
        and values.shape[1] % 8 == 0
    )


def attend(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    key_counts: jax.Array,
    visible: jax.Array | None,
    scale: float,
) -> jax.Array:
    """As `zoo.layers.attend.attend`, with `visible` [batch, queries, keys]. Keys past the count cost nothing."""
    return jax.nn.dot_product_attention(
        queries,
        keys,
        values,
        mask=None if visible is None else visible[:, None],
        scale=scale,
        query_seq_lengths=jnp.full(key_counts.shape, queries.shape[1], jnp.int32),
        # A row with no keys is padding, but must stay finite.
        key_value_seq_lengths=jnp.maximum(key_counts, 1).astype(jnp.int32),
        implementation="cudnn",
    )
