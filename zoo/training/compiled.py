"""A step for calls from the host, which compiles in a fraction of the time that `jax.jit(train_step)` takes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from zoo.compiling import Wait, compile_ahead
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
    terms_of,
    totals_of,
    updated,
)
from zoo.training.trainable import Trainable, combine

Step = Callable[[TrainState, Sequence[Batch]], tuple[TrainState, Metrics, Figures]]
# Trying out kernels for each small weight would take longer than all of a run's updates.
_UNTUNED = {"xla_gpu_autotune_level": 0}


def compiled(function: Callable[..., Any], trainable: Trainable, frozen: Params) -> Callable[..., Any]:
    """As `jax.jit`, for a function of these weights.

    A mesh gets one program, since only the optimiser's update tells XLA how to split each gradient.
    """
    if mesh_of_params(trainable) is not None:
        return jax.jit(function)
    (device,) = next(iter(trainable.values())).devices()
    shapes = jax.eval_shape(combine, trainable, frozen)
    return Staged(function, device, **programs_for_passes(shapes["decoder"]).options)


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

    @functools.partial(jax.jit, compiler_options=_UNTUNED, **layout)
    def update(state: TrainState, shares: Any, totals: Totals, frozen: Params, batches: Sequence[Batch]) -> Any:
        def loss_at(trainable: Trainable) -> jax.Array:
            return objective_gradients(objective, config, trainable, frozen, batches, **options)[1].loss

        total, metrics, figures = summarized(shares, totals, _scale_of(state))
        return *updated(optimizer, state, total, metrics, loss_at), figures

    def start(state: TrainState, totals: Totals, batches: Sequence[Batch]) -> Wait:
        """The update has operations for each weight, so it takes longest to compile, and starts first."""
        logprobs = batches[0].weights[:, 1:]
        terms = jax.eval_shape(functools.partial(terms_of, objective), totals, batches[0], logprobs, 0.0)
        placed = jax.device_put(dict.fromkeys(terms, np.float32(0)), gradient.device)
        return compile_ahead(update, state, (state.trainable, placed), totals, frozen, batches)

    started: list[Wait] = []

    def step(state: TrainState, batches: Sequence[Batch]) -> tuple[TrainState, Metrics, Figures]:
        totals = _totals_of(objective, batches)
        if not started:
            # A state that is not committed to its device, as later ones are, would get programs of its own.
            state = jax.device_put(state, shardings)
            started.append(start(state, totals, batches))
        each = (gradient(state.trainable, frozen, totals, _scale_of(state), batch) for batch in batches)
        shares = functools.reduce(_added, each)
        started[0]()
        return update(state, shares, totals, frozen, batches)

    return step


def _scale_of(state: TrainState) -> float | jax.Array:
    return 1.0 if state.loss_scale is None else state.loss_scale


_totals_of = jax.jit(totals_of, static_argnums=0)
_added = jax.jit(functools.partial(jax.tree.map, jnp.add), donate_argnums=0)
