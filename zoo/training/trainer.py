"""The loop around `train_step`: batches in, a log and checkpoints out."""

import functools
import math
import time
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding, PartitionSpec

from zoo.configs.model import ModelConfig
from zoo.display import progress_bar
from zoo.errors import CapacityError, InputError, NumericsError
from zoo.layers.weights import Params
from zoo.models.decoder import dtype_of_decoder
from zoo.models.placing import mesh_of_params
from zoo.training.batch import Batch, micro_batches
from zoo.training.checkpoints import restore_state, save_state
from zoo.training.dataset import Dataset
from zoo.training.lora import has_adapter
from zoo.training.recipe import Recipe
from zoo.training.run_folder import RunFolder, optimizer_digest, run_settings
from zoo.training.step import Metrics, TrainState, train_step
from zoo.training.trainable import combine, partition

# Gradients of a mean over many tokens would fall below what float16 can hold.
_FIRST_LOSS_SCALE, _LEAST_LOSS_SCALE = 2.0**16, 2.0**-8


class Trainer:
    """Building one checks the recipe against the model, and writes nothing. It runs once."""

    def __init__(
        self,
        config: ModelConfig,
        params: Params,
        dataset: Dataset,
        recipe: Recipe,
        optimizer: optax.GradientTransformation | None = None,
    ) -> None:
        self._config, self._dataset, self._recipe = config, dataset, recipe
        self._examples = recipe.total_examples(len(dataset))
        self._float16 = dtype_of_decoder(params["decoder"]) == jnp.float16
        trainable, self._frozen = partition(params, freeze=recipe.freeze)
        if not dataset.has_pictures and all(name.startswith("tower.") for name in trainable):
            raise InputError("only the vision tower would train, and no example has an image or a video")
        own_optimizer = {} if optimizer is None else {"optimizer": optimizer_digest(optimizer, trainable)}
        optimizer = optimizer or recipe.optimizer(self._steps_left(0), lora=has_adapter(params))
        loss_scale = _FIRST_LOSS_SCALE if self._float16 else None
        self._state = _on_devices_of(params, TrainState.start(trainable, optimizer, loss_scale=loss_scale))
        options: dict[str, Any] = {"balance_weight": recipe.balance_weight, "remat": recipe.remat}
        self._step = jax.jit(
            functools.partial(train_step, config, optimizer, **options),
            donate_argnums=0,
            out_shardings=(jax.tree.map(lambda leaf: leaf.sharding, self._state), None),
        )
        self.settings = run_settings(config, params, list(trainable), dataset, recipe) | own_optimizer
        self.settings_in_format_1 = functools.partial(
            run_settings, config, params, list(trainable), dataset, recipe, format_1=True
        )

    def run(self, folder: RunFolder, *, progress: bool | None = None) -> tuple[Params, int]:
        """From the folder's latest checkpoint to the end. Returns the trained `params` and the number of steps."""
        state, position = restore_state(folder.checkpoints, self._state) or (self._state, 0)
        del self._state
        step = saved = int(state.step)
        if (folder.saved_step or 0) > step == 0:
            warnings.warn(f"{folder.checkpoints} has no checkpoint, so the run starts again", stacklevel=4)
        if self._steps_left(position):
            folder.note_saved(None)
        folder.rewind_log(step)
        with progress_bar(
            "Training", progress, initial=step, total=step + self._steps_left(position), leave=True
        ) as bar:
            batches = self._batches(position)
            while batches:
                began = time.perf_counter()
                step, position = step + 1, min(position + self._recipe.examples_a_step, self._examples)
                state, metrics, following = self._advance(state, batches, position)
                overflows = 0
                while _overflowed(metrics, state):
                    (state, metrics, _), overflows = self._advance(state, batches, self._examples), overflows + 1
                if not metrics.finite:
                    raise self._diverged(step, metrics, f"step {saved} in {folder.checkpoints}" if saved else None)
                batches = following
                figures = {name: float(value) for name, value in metrics._asdict().items() if name != "finite"}
                if state.loss_scale is not None:
                    figures |= {"loss_scale": float(state.loss_scale), "overflows": overflows}
                seconds = round(time.perf_counter() - began, 3)
                folder.append_log({"step": step, "epoch": position / len(self._dataset), **figures, "seconds": seconds})
                bar.set_postfix(loss=f"{figures['loss']:.4f}", refresh=False)
                bar.update()
                if step % self._recipe.save_every == 0 or not batches:
                    save_state(folder.checkpoints, state, position)
                    saved = step
        return combine(state.trainable, self._frozen), step

    def _advance(self, state: TrainState, batches: list[Batch], then: int) -> tuple[TrainState, Metrics, list[Batch]]:
        """One step. The batches from position `then` are made while the device works."""
        try:
            state, metrics = self._step(state, self._frozen, batches)
            following = self._batches(then)
            return state, jax.device_get(metrics), following
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise CapacityError(
                f"a step on {batches[0]} ran out of memory; lower batch_size and raise accumulate, "
                "or train a LoRA adapter, over a quantised base if need be"
            ) from error

    def _steps_left(self, position: int) -> int:
        return max(-((position - self._examples) // self._recipe.examples_a_step), 0)

    def _batches(self, position: int) -> list[Batch]:
        examples = self._dataset.take(range(position, min(position + self._recipe.examples_a_step, self._examples)))
        return (
            micro_batches(self._config, examples, self._recipe.batch_size, self._recipe.accumulate) if examples else []
        )

    def _diverged(self, step: int, metrics: Metrics, kept: str | None) -> NumericsError:
        return NumericsError(
            f"step {step} is not finite (loss {metrics.loss:g}, gradient norm {metrics.gradient_norm:g}), so the run "
            f"stopped; {f'the last good checkpoint is {kept}' if kept else 'there is no checkpoint yet'}. "
            f"Try {'bfloat16 or float32, or ' if self._float16 else ''}a lower learning rate, with resume (--resume)"
        )


def _overflowed(metrics: Metrics, state: TrainState) -> bool:
    """Whether only the backward pass failed, so that the lowered loss scale may cure it."""
    backward = math.isfinite(metrics.loss) and not math.isfinite(metrics.gradient_norm)
    return backward and state.loss_scale is not None and float(state.loss_scale) >= _LEAST_LOSS_SCALE


def _on_devices_of(params: Params, state: TrainState) -> TrainState:
    """Counters and the like are made on the default device, and have to join the weights."""
    mesh = mesh_of_params(params)
    whole = jax.tree.leaves(params)[0].sharding if mesh is None else NamedSharding(mesh, PartitionSpec())
    return jax.tree.map(lambda x: x if isinstance(x.sharding, NamedSharding) else jax.device_put(x, whole), state)
