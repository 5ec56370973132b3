"""The loop around `train_step`: batches in, a log and checkpoints out."""

import dataclasses
import functools
import time
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding, PartitionSpec

from zoo.configs.model import ModelConfig
from zoo.errors import CapacityError, InputError, NumericsError
from zoo.layers.adapted import Adapted
from zoo.layers.weights import Params, leaves_of
from zoo.models.fingerprint import bit_sum_fingerprint, digest
from zoo.models.placing import mesh_of_params
from zoo.progress import progress_bar
from zoo.training.batch import Batch, micro_batches
from zoo.training.checkpoints import restore_state, save_state
from zoo.training.dataset import Dataset
from zoo.training.lora import has_adapter
from zoo.training.recipe import Recipe
from zoo.training.run_folder import RunFolder
from zoo.training.step import Metrics, TrainState, train_step
from zoo.training.trainable import combine, partition

# Gradients of a mean over many tokens would fall below what float16 can hold.
_FLOAT16_LOSS_SCALE = 256.0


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
        self._float16 = params["decoder"]["embedding"]["weight"].dtype == jnp.float16
        trainable, self._frozen = partition(params, freeze=recipe.freeze)
        if not dataset.has_pictures and all(name.startswith("tower.") for name in trainable):
            raise InputError("only the vision tower would train, and no example has an image or a video")
        optimizer = optimizer or recipe.optimizer(self._steps_left(0), lora=has_adapter(params))
        self._state = _on_devices_of(params, TrainState.start(trainable, optimizer))
        options: dict[str, Any] = {"balance_weight": recipe.balance_weight, "remat": recipe.remat}
        options["loss_scale"] = _FLOAT16_LOSS_SCALE if self._float16 else 1.0
        self._step = jax.jit(
            functools.partial(train_step, config, optimizer, **options),
            donate_argnums=0,
            out_shardings=(jax.tree.map(lambda leaf: leaf.sharding, self._state), None),
        )
        self.settings = _identity(config, params, list(trainable)) | {"data": f"{dataset.digest} ({len(dataset)} rows)"}
        # These decide how a run is done, and not what comes of it.
        incidental = ("remat", "save_every", "max_length")
        self.settings |= {name: value for name, value in dataclasses.asdict(recipe).items() if name not in incidental}

    def run(self, folder: RunFolder, *, progress: bool | None = None) -> tuple[Params, int]:
        """From the folder's latest checkpoint to the end. Returns the trained `params` and the number of steps."""
        state, position = restore_state(folder.checkpoints, self._state) or (self._state, 0)
        del self._state
        step = saved = int(state.step)
        folder.rewind_log(step)
        with progress_bar(
            "Training", progress, initial=step, total=step + self._steps_left(position), leave=True
        ) as bar:
            batches = self._batches(position)
            while batches:
                began = time.perf_counter()
                step, position = step + 1, min(position + self._recipe.examples_a_step, self._examples)
                state, metrics, batches = self._advance(state, batches, position)
                if not metrics.finite:
                    raise self._diverged(step, metrics, f"step {saved} in {folder.checkpoints}" if saved else None)
                figures = {name: float(value) for name, value in metrics._asdict().items() if name != "finite"}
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


def _on_devices_of(params: Params, state: TrainState) -> TrainState:
    """Counters and the like are made on the default device, and have to join the weights."""
    mesh = mesh_of_params(params)
    whole = jax.tree.leaves(params)[0].sharding if mesh is None else NamedSharding(mesh, PartitionSpec())
    return jax.tree.map(lambda x: x if isinstance(x.sharding, NamedSharding) else jax.device_put(x, whole), state)


def _identity(config: ModelConfig, params: Params, trained: list[str]) -> dict[str, Any]:
    """The same on any mesh."""
    adapted = [leaf for _, leaf in leaves_of(params) if isinstance(leaf, Adapted)]
    updates = sorted({(update.b.shape[-1], update.scale) for leaf in adapted for update in leaf.updates})
    lora = "".join(f", LoRA of rank {rank} and alpha {rank * scale:g}" for rank, scale in updates)
    return {
        "base model": f"{digest(repr(config).encode(), bit_sum_fingerprint(params).encode())} ({config.family})",
        "trained weights": f"{digest(repr(sorted(trained)).encode())} ({len(trained)} arrays{lora})",
    }
