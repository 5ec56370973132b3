"""A step for calls from the host, which compiles in a fraction of the time that `jax.jit(train_step)` takes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec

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

Step = Callable[[TrainState, Batch | Sequence[Batch]], tuple[TrainState, Metrics, Figures]]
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
    """`step(state, batches)` is `objective_step`, for states of these weights. It donates the state."""
    options: Any = {"balance_weight": balance_weight, "remat": remat}
    shardings = shardings_of(state)
    layout: Any = {"donate_argnums": 0, "out_shardings": (shardings, None, None)}
    if mesh_of_params(state.trainable) is None:
        run = _in_stages(objective, config, optimizer, state, frozen, options, layout)
    else:
        run = jax.jit(functools.partial(objective_step, objective, config, optimizer, **options), **layout)

    def step(state: TrainState, batches: Batch | Sequence[Batch]) -> tuple[TrainState, Metrics, Figures]:
        # A new state's counters are not yet with its weights, and would get programs of their own.
        state = state if state.step.committed else jax.device_put(state, shardings)
        return run(state, frozen, [batches] if isinstance(batches, Batch) else batches)

    return step


def shardings_of(state: TrainState) -> TrainState:
    """Counters and the like are made on the default device, and have to join the weights."""
    mesh = mesh_of_params(state.trainable)
    whole = jax.tree.leaves(state.trainable)[0].sharding if mesh is None else NamedSharding(mesh, PartitionSpec())
    return jax.tree.map(lambda x: x.sharding if isinstance(x.sharding, NamedSharding) else whole, state)


def _in_stages(
    objective: Objective,
    config: ModelConfig,
    optimizer: optax.GradientTransformation,
    state: TrainState,
    frozen: Params,
    options: dict[str, Any],
    layout: dict[str, Any],
) -> Callable[..., Any]:
    gradient = compiled(functools.partial(batch_gradient, objective, config, **options), state.trainable, frozen)
    totalled = jax.jit(functools.partial(totals_of, objective))
    wait_for_update: Wait | None = None

    @functools.partial(jax.jit, compiler_options=_UNTUNED, **layout)
    def update(state: TrainState, shares: Any, totals: Totals, frozen: Params, batches: Sequence[Batch]) -> Any:
        def loss_at(trainable: Trainable) -> jax.Array:
            return objective_gradients(objective, config, trainable, frozen, batches, **options)[1].loss

        total, metrics, figures = summarized(shares, totals, _scale_of(state))
        return *updated(optimizer, state, total, metrics, loss_at), figures

    def run(state: TrainState, frozen: Params, batches: Sequence[Batch]) -> Any:
        nonlocal wait_for_update
        totals, first = totalled(batches), batches[0]
        if wait_for_update is None:
            # The update has operations for each weight, so it takes longest to compile, and starts first.
            terms = jax.eval_shape(functools.partial(terms_of, objective), totals, first, first.weights[:, 1:], 0.0)
            like = state.trainable, jax.device_put(dict.fromkeys(terms, np.float32(0)), state.step.sharding)
            wait_for_update = compile_ahead(update, state, like, totals, frozen, batches)
        each = (gradient(state.trainable, frozen, totals, _scale_of(state), batch) for batch in batches)
        shares = functools.reduce(_added, each)
        wait_for_update()
        return update(state, shares, totals, frozen, batches)

    return run


def _scale_of(state: TrainState) -> float | jax.Array:
    return 1.0 if state.loss_scale is None else state.loss_scale


_added = jax.jit(functools.partial(jax.tree.map, jnp.add), donate_argnums=0)
