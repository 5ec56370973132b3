"""One step of any optax optimiser, as a pure function."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from zoo.configs.model import ModelConfig
from zoo.layers.weights import Params
from zoo.training.batch import Batch
from zoo.training.loss import batch_logprobs
from zoo.training.objectives import CROSS_ENTROPY, Figures, Objective, predicted_weights
from zoo.training.trainable import Trainable, combine, global_norm

# A loss scale halves at each overflow, and doubles every so many steps up to this.
_DOUBLING_STEPS, _LARGEST_LOSS_SCALE = 100, 2.0**24


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class TrainState:
    """All that a step changes. A `loss_scale`, which float16 needs, follows the gradients' size."""

    step: jax.Array
    trainable: Trainable
    optimizer: Any
    loss_scale: jax.Array | None = None

    @classmethod
    def start(
        cls, trainable: Trainable, optimizer: optax.GradientTransformation, *, loss_scale: float | None = None
    ) -> "TrainState":
        leaves, structure = jax.tree.flatten(optimizer.init(trainable))
        # Some optimisers keep the very weights, or one array twice, and such a state could not be donated.
        for index in range(len(leaves)):
            leaves[index] = jnp.copy(leaves[index])
        scale = None if loss_scale is None else jnp.asarray(loss_scale, jnp.float32)
        return cls(jnp.zeros((), jnp.int32), trainable, jax.tree.unflatten(structure, leaves), scale)


class Metrics(NamedTuple):
    """Scalars. `loss` is the objective's plus the weighted `balance`; a step that is not `finite` learnt nothing."""

    loss: jax.Array
    cross_entropy: jax.Array
    balance: jax.Array
    tokens: jax.Array
    gradient_norm: jax.Array
    finite: jax.Array


class Totals(NamedTuple):
    """What a step's sums are divided by: the weight of its predicted tokens, and the objective's count."""

    tokens: jax.Array
    units: jax.Array


def gradients(
    config: ModelConfig,
    trainable: Trainable,
    frozen: Params,
    batches: Batch | Sequence[Batch],
    *,
    balance_weight: float = 0.0,
    remat: bool = True,
    loss_scale: float | jax.Array = 1.0,
) -> tuple[Trainable, Metrics]:
    """Of the mean loss over all tokens. Several batches of one shape run in turn, and their gradients add up.

    The backward pass runs on the loss times `loss_scale`, which keeps small gradients within float16's range.
    """
    options: Any = {"balance_weight": balance_weight, "remat": remat, "loss_scale": loss_scale}
    return objective_gradients(CROSS_ENTROPY, config, trainable, frozen, batches, **options)[:2]


def objective_gradients(
    objective: Objective,
    config: ModelConfig,
    trainable: Trainable,
    frozen: Params,
    batches: Batch | Sequence[Batch],
    *,
    balance_weight: float = 0.0,
    remat: bool = True,
    loss_scale: float | jax.Array = 1.0,
) -> tuple[Trainable, Metrics, Figures]:
    """As `gradients`, for any objective. Last come the means of its other figures."""
    batches = [batches] if isinstance(batches, Batch) else batches
    totals = totals_of(objective, batches)

    def gradient(batch: Batch) -> tuple[Trainable, Figures]:
        options: Any = {"balance_weight": balance_weight, "remat": remat}
        return batch_gradient(objective, config, trainable, frozen, totals, loss_scale, batch, **options)

    def accumulate(total: Trainable, batch: Batch) -> tuple[Trainable, Figures]:
        own, terms = gradient(batch)
        return jax.tree.map(jnp.add, total, own), terms

    if len(batches) == 1:
        return summarized(gradient(batches[0]), totals, loss_scale)
    shares = lax.scan(accumulate, jax.tree.map(jnp.zeros_like, trainable), _stacked(batches))
    return summarized(shares, totals, loss_scale)


def totals_of(objective: Objective, batches: Sequence[Batch]) -> Totals:
    stacked = _stacked(batches)
    return Totals(predicted_weights(stacked).sum(), objective.count(stacked))


def _stacked(batches: Sequence[Batch]) -> Batch:
    return jax.tree.map(lambda *parts: jnp.stack(parts), *batches)


def batch_gradient(
    objective: Objective,
    config: ModelConfig,
    trainable: Trainable,
    frozen: Params,
    totals: Totals,
    loss_scale: float | jax.Array,
    batch: Batch,
    *,
    balance_weight: float = 0.0,
    remat: bool = True,
) -> tuple[Trainable, Figures]:
    """One batch's share of a step's scaled gradient, and of its figures."""

    def scaled_loss(trainable: Trainable, shift: float) -> tuple[jax.Array, Figures]:
        options: Any = {"remat": remat, "temperature": objective.temperature, "shift": shift}
        logprobs, balance = batch_logprobs(config, combine(trainable, frozen), batch, **options)
        terms = terms_of(objective, totals, batch, logprobs, balance)
        terms["loss"] += balance_weight * terms["balance"]
        return loss_scale * terms["loss"], terms

    # With a gradient for its input, the first layer is like the others of its kind, and shares their programs.
    (gradient, _), terms = jax.grad(scaled_loss, (0, 1), has_aux=True)(trainable, 0.0)
    return gradient, terms


def terms_of(objective: Objective, totals: Totals, batch: Batch, logprobs: jax.Array, balance: jax.Array) -> Figures:
    tokens, units = (jnp.where(total > 0, total, 1) for total in totals)
    shares = predicted_weights(batch) / tokens
    terms = {name: one / units for name, one in objective.sums(logprobs, batch).items()}
    return terms | {"cross_entropy": -jnp.sum(logprobs * shares), "balance": balance * shares.sum()}


def summarized(
    shares: tuple[Trainable, Figures], totals: Totals, loss_scale: float | jax.Array
) -> tuple[Trainable, Metrics, Figures]:
    """The results of `objective_gradients`, from the sum of those of `batch_gradient`."""
    total, terms = jax.tree.map(lambda part: part / loss_scale, shares[0]), jax.tree.map(jnp.sum, shares[1])
    (loss, *parts), norm = map(terms.pop, ("loss", "cross_entropy", "balance")), global_norm(total)
    finite = jnp.isfinite(loss) & jnp.isfinite(norm)
    return total, Metrics(loss, parts[0], parts[1], totals.tokens, norm, finite), terms


def train_step(
    config: ModelConfig,
    optimizer: optax.GradientTransformation,
    state: TrainState,
    frozen: Params,
    batches: Batch | Sequence[Batch],
    *,
    balance_weight: float = 0.0,
    remat: bool = True,
    loss_scale: float = 1.0,
) -> tuple[TrainState, Metrics]:
    """Apply `gradients`. Bind the first two arguments and any options, and `jax.jit` the rest.

    After a step that is not finite, the state's own loss scale is lower, so the same batches may be tried again.
    """
    options: Any = {"balance_weight": balance_weight, "remat": remat, "loss_scale": loss_scale}
    return objective_step(CROSS_ENTROPY, config, optimizer, state, frozen, batches, **options)[:2]


def objective_step(
    objective: Objective,
    config: ModelConfig,
    optimizer: optax.GradientTransformation,
    state: TrainState,
    frozen: Params,
    batches: Batch | Sequence[Batch],
    *,
    loss_scale: float = 1.0,
    **options: Any,
) -> tuple[TrainState, Metrics, Figures]:
    """As `train_step`, for any objective."""
    scale = loss_scale if state.loss_scale is None else loss_scale * state.loss_scale

    def at(trainable: Trainable) -> tuple[Trainable, Metrics, Figures]:
        return objective_gradients(objective, config, trainable, frozen, batches, loss_scale=scale, **options)

    total, metrics, figures = at(state.trainable)
    return *updated(optimizer, state, total, metrics, lambda trainable: at(trainable)[1].loss), figures


def updated(
    optimizer: optax.GradientTransformation,
    state: TrainState,
    total: Trainable,
    metrics: Metrics,
    loss_at: Callable[[Trainable], jax.Array],
) -> tuple[TrainState, Metrics]:
    """The state after the gradient `total`, or as it was if anything is not finite."""
    # Polyak's step, schedules that watch the loss and line searches need these; the others pass over them.
    extra = {"value": metrics.loss, "grad": total, "value_fn": loss_at}
    update = optax.with_extra_args_support(optimizer).update
    updates, optimizer_state = update(total, state.optimizer, state.trainable, **extra)
    stepped = TrainState(
        state.step + 1, optax.apply_updates(state.trainable, updates), optimizer_state, state.loss_scale
    )
    finite = metrics.finite & jnp.isfinite(global_norm(updates))
    # Chosen here, because a caller that donates the state has no old one to go back to.
    state = jax.tree.map(functools.partial(jnp.where, finite), stepped, state)
    if state.loss_scale is not None:
        factor = jnp.where(finite, jnp.where(state.step % _DOUBLING_STEPS, 1, 2), 0.5)
        state = dataclasses.replace(state, loss_scale=jnp.minimum(state.loss_scale * factor, _LARGEST_LOSS_SCALE))
    return state, metrics._replace(finite=finite)
