"""A step for calls from the host, which compiles in a fraction of the time that `jax.jit(train_step)` takes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from zoo.compiling import compile_ahead
from zoo.configs.model import ModelConfig
from zoo.layers.weights import Params
from zoo.models.placing import mesh_of_params
from zoo.steps.tokens import programs_for_passes
from zoo.training.batch import Batch
from zoo.training.objectives import CROSS_ENTROPY, Figures, Objective
from zoo.training.staged import Staged
from zoo.training.step import (
    Metrics,
    Totals,
    TrainState,
    batch_gradient,
    objective_gradients,
    objective_step,
    summarized,
    totals_of,
    updated,
)
from zoo.training.trainable import Trainable, combine

Step = Callable[[TrainState, Sequence[Batch]], tuple[TrainState, Metrics, Figures]]


def compiled(function: Callable[..., Any], trainable: Trainable, frozen: Params) -> Callable[..., Any]:
    """As `jax.jit`, for a function of these weights.

    A mesh gets one program, since only the optimiser's update tells XLA how to split each gradient.
    """
    if mesh_of_params(trainable) is not None:
        return jax.jit(function)
    (device,) = next(iter(trainable.values())).devices()
    return Staged(function, device, **programs_for_passes(jax.eval_shape(combine, trainable, frozen)["decoder"]).options)


def compiled_step(
    config: ModelConfig,
    optimizer: optax.GradientTransformation,
    state: TrainState,
    frozen: Params,
    *,
    objective: Objective = CROSS_ENTROPY,
    balance_weight: float = 0.0,
    remat: bool = True,
) -> Step:
    """`step(state, batches)` is `objective_step`, for states laid out like this one. It donates the state."""
    options: Any = {"balance_weight": balance_weight, "remat": remat}
    shardings = jax.tree.map(lambda leaf: leaf.sharding, state)
    layout: Any = {"donate_argnums": 0, "out_shardings": (shardings, None, None)}
    gradient = compiled(functools.partial(batch_gradient, objective, config, **options), state.trainable, frozen)
    if not isinstance(gradient, Staged):
        whole = jax.jit(functools.partial(objective_step, objective, config, optimizer, **options), **layout)
        return lambda state, batches: whole(state, frozen, batches)

    @functools.partial(jax.jit, **layout)
    def update(state: TrainState, shares: Any, totals: Totals, frozen: Params, batches: Sequence[Batch]) -> Any:
        def loss_at(trainable: Trainable) -> jax.Array:
            return objective_gradients(objective, config, trainable, frozen, batches, **options)[1].loss

        total, metrics, figures = summarized(shares, totals, _scale_of(state))
        return *updated(optimizer, state, total, metrics, loss_at), figures

    is_first = True

    def step(state: TrainState, batches: Sequence[Batch]) -> tuple[TrainState, Metrics, Figures]:
        nonlocal is_first
        # A state that is not committed to its device, as later ones are, would get programs of its own.
        state, totals = jax.device_put(state, shardings) if is_first else state, _totals_of(objective, batches)
        operands = state.trainable, frozen, totals, _scale_of(state)
        if is_first:
            shapes, is_first = gradient.results_of(*operands, batches[0]), False
            compile_ahead(update, state, shapes, totals, frozen, batches)()
        shares = functools.reduce(_added, (gradient(*operands, batch) for batch in batches))
        return update(state, shares, totals, frozen, batches)

    return step


def _scale_of(state: TrainState) -> float | jax.Array:
    return 1.0 if state.loss_scale is None else state.loss_scale


_totals_of = jax.jit(totals_of, static_argnums=0)
_added = jax.jit(functools.partial(jax.tree.map, jnp.add), donate_argnums=0)
