"""What a step minimises, as a function of the log-probabilities of a batch's tokens."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from zoo.training.batch import Batch

Figures = dict[str, jax.Array]


def predicted_weights(batch: Batch) -> jax.Array:
    """[..., batch, length - 1]: the weight of each token that follows a real one."""
    return jnp.where(batch.valid[..., :-1] & batch.valid[..., 1:], batch.weights[..., 1:], 0)


@dataclasses.dataclass(frozen=True)
class Objective:
    """This one is the cross-entropy. Others override its methods. Logits are divided by `temperature`."""

    temperature: float = dataclasses.field(default=1.0, kw_only=True)

    @property
    def needs_reference(self) -> bool:
        return False

    def count(self, batch: Batch) -> jax.Array:
        """What the sums are divided by. The batch may have further leading axes."""
        return predicted_weights(batch).sum()

    def sums(self, logprobs: jax.Array, batch: Batch) -> Figures:
        """From [batch, length - 1]: the "loss", and any other figures to report."""
        return {"loss": -jnp.sum(logprobs * predicted_weights(batch))}


@dataclasses.dataclass(frozen=True)
class Dpo(Objective):
    """Direct preference optimisation. Each chosen row of a batch is followed by its rejected one."""

    beta: float = 0.1

    @property
    def needs_reference(self) -> bool:
        return True

    def count(self, batch: Batch) -> jax.Array:
        return _real_pairs(batch).sum()

    def sums(self, logprobs: jax.Array, batch: Batch) -> Figures:
        rewards = self.beta * jnp.sum((logprobs - batch.reference) * predicted_weights(batch), axis=-1)
        margins = rewards[::2] - rewards[1::2]
        each = {"loss": -jax.nn.log_sigmoid(margins), "margin": margins, "accuracy": margins > 0}
        return {name: jnp.sum(values * _real_pairs(batch)) for name, values in each.items()}


@dataclasses.dataclass(frozen=True)
class Grpo(Objective):
    """The policy gradient of rows that these very weights drew, so there is no ratio to clip.

    Every token counts alike. `beta` weighs the divergence from the reference.
    """

    beta: float = 0.0

    @property
    def needs_reference(self) -> bool:
        return self.beta > 0

    def sums(self, logprobs: jax.Array, batch: Batch) -> Figures:
        weights, ratios = predicted_weights(batch), jnp.exp(logprobs - lax.stop_gradient(logprobs))
        loss = -jnp.sum(ratios * batch.advantages[:, None] * weights)
        if not self.needs_reference:
            return {"loss": loss}
        # Masked first, since a prompt's token may be far likelier for one model than for the other.
        gaps = jnp.where(weights > 0, batch.reference - logprobs, 0)
        divergence = jnp.sum(ratios * (jnp.expm1(gaps) - gaps) * weights)
        return {"loss": loss + self.beta * divergence, "kl": divergence}


CROSS_ENTROPY = Objective()


def _real_pairs(batch: Batch) -> jax.Array:
    return batch.valid[..., ::2, :].any(axis=-1).astype(jnp.float32)
