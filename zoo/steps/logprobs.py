"""The log-probabilities of given tokens, from a few positions' logits at a time."""

import jax
import jax.numpy as jnp
from jax import lax

from zoo.configs.decoder import DecoderConfig
from zoo.configs.model import ModelConfig
from zoo.inputs.batch import Inputs
from zoo.layers.kernels.dispatch import on_cpu
from zoo.layers.weights import Params
from zoo.models import decoder
from zoo.steps.tokens import forward

# Logits held at once: 64 MB on a CPU and 512 MB elsewhere, in float32.
_CPU_LOGITS, _ACCELERATOR_LOGITS = 2**24, 2**27


def token_logprobs(config: ModelConfig, params: Params, inputs: Inputs) -> jax.Array:
    """As `Model.token_logprobs_fn`."""
    hidden = forward(config, params, inputs).hidden
    return _of_next_tokens(config.decoder, params["decoder"], hidden, inputs.token_ids, inputs.valid)


@jax.jit(static_argnums=0)
def _of_next_tokens(
    config: DecoderConfig, params: Params, hidden: jax.Array, token_ids: jax.Array, valid: jax.Array
) -> jax.Array:
    # Padding may lie between a token and the one that predicts it.
    before = lax.cummax(jnp.where(valid, jnp.arange(valid.shape[1]), -1), axis=1)[:, :-1]
    found = logprobs_of(config, params, hidden[jnp.arange(len(valid))[:, None], before], token_ids[:, 1:])
    return jnp.where(valid[:, 1:] & (before >= 0), found, 0)


def logprobs_of(
    config: DecoderConfig,
    params: Params,
    hidden: jax.Array,
    targets: jax.Array,
    *,
    temperature: float = 1.0,
    most_logits: int | None = None,
) -> jax.Array:
    """Of targets [batch, length] after hidden [batch, length, width]. The gradient too goes by a few columns."""
    (batch, length), vocab = targets.shape, config.head_rows
    most_logits = most_logits or (_CPU_LOGITS if on_cpu() else _ACCELERATOR_LOGITS)
    count = max(min(-(-batch * length * vocab // most_logits), length), 1)

    def of_run(run: tuple[jax.Array, ...]) -> jax.Array:
        hidden, targets = run
        logits = decoder.head(config, params, hidden, whole=False) / temperature
        # A masked sum, not a gather, so that a vocabulary split over devices stays split.
        chosen = jnp.sum(jnp.where(targets[..., None] == jnp.arange(vocab), logits, 0), axis=-1)
        return chosen - jax.nn.logsumexp(logits, axis=-1)

    def in_runs(array: jax.Array) -> jax.Array:
        padded = jnp.pad(array, [(0, -length % count if axis == 1 else 0) for axis in range(array.ndim)])
        return padded.reshape(batch, count, -1, *array.shape[2:]).swapaxes(0, 1)

    if count == 1:
        return of_run((hidden, targets))
    found = lax.map(jax.checkpoint(of_run), (in_runs(hidden), in_runs(targets)))
    return found.swapaxes(0, 1).reshape(batch, -1)[:, :length]
