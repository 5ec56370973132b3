"""The loop around `compiled_step`: batches in, a log and checkpoints out."""

import collections
import dataclasses
import functools
import math
import time
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from zoo.configs.model import ModelConfig
from zoo.display import progress_bar
from zoo.errors import CapacityError, InputError, NumericsError
from zoo.layers.weights import Params
from zoo.models.decoder import dtype_of_decoder
from zoo.training.batch import Batch
from zoo.training.checkpoints import restore_state, save_state
from zoo.training.compiled import compiled, compiled_step, shardings_of
from zoo.training.hosts import check_agreement, leads
from zoo.training.lessons import Lessons
from zoo.training.lora import changes_anything, has_adapter, without_adapter
from zoo.training.loss import batch_logprobs, check_packs
from zoo.training.recipe import Recipe
from zoo.training.run_folder import RunFolder, optimizer_digest, run_settings
from zoo.training.step import Metrics, TrainState
from zoo.training.trainable import combine, partition

# Gradients of a mean over many tokens would fall below what float16 can hold.
_FIRST_LOSS_SCALE, _LEAST_LOSS_SCALE = 2.0**16, 2.0**-8

# It is given each record of the log.
Callback = Callable[[dict[str, float]], Any]


class Trainer:
    """Building one checks the recipe against the model, and writes nothing. It runs once."""

    def __init__(
        self,
        config: ModelConfig,
        params: Params,
        lessons: Lessons,
        recipe: Recipe,
        optimizer: optax.GradientTransformation | None = None,
        validation: Lessons | None = None,
    ) -> None:
        self._lessons, self._validation, self._recipe = lessons, validation, recipe
        dataset, objective = lessons.dataset, lessons.objective
        if recipe.pack:
            check_packs(config.decoder, params["decoder"])
        self._reference = without_adapter(params) if objective.needs_reference else None
        if objective.needs_reference and changes_anything(params):
            warnings.warn(
                "the reference is the model without its adapter, which has been trained; to stay near what that has "
                "learnt, start from model.merged().with_lora()",
                stacklevel=5,
            )
        self._sums = jax.jit(lambda logprobs, batch: (objective.sums(logprobs, batch), objective.count(batch)))
        self._float16 = dtype_of_decoder(params["decoder"]) == jnp.float16
        trainable, self._frozen = partition(params, freeze=recipe.freeze)
        if not dataset.has_pictures and all(name.startswith("tower.") for name in trainable):
            raise InputError("only the vision tower would train, and no example has an image or a video")
        own_optimizer = {} if optimizer is None else {"optimizer": optimizer_digest(optimizer, trainable)}
        optimizer = optimizer or recipe.optimizer(self._steps_left(0), lora=has_adapter(params))
        loss_scale = _FIRST_LOSS_SCALE if self._float16 else None
        state = TrainState.start(trainable, optimizer, loss_scale=loss_scale)
        self._state = jax.device_put(state, shardings_of(state))
        options: dict[str, Any] = {"balance_weight": recipe.balance_weight, "remat": recipe.remat}
        self._step = compiled_step(config, optimizer, self._state, self._frozen, objective=objective, **options)
        self._logprobs = compiled(
            lambda params, batch: batch_logprobs(config, params, batch, temperature=objective.temperature)[0],
            trainable,
            self._frozen,
        )
        self.settings = run_settings(config, params, list(trainable), dataset, recipe) | lessons.settings
        self.settings |= own_optimizer
        check_agreement(
            self.settings | dataclasses.asdict(recipe) | {"validation": validation and validation.dataset.digest}
        )
        self.settings_in_format_1 = functools.partial(
            run_settings, config, params, list(trainable), dataset, recipe, format_1=True
        )

    def run(
        self, folder: RunFolder, *, callback: Callback | None = None, progress: bool | None = None
    ) -> tuple[Params, int]:
        """From the folder's latest checkpoint to the end. Returns the trained `params` and the number of steps."""
        state, position = restore_state(folder.checkpoints, self._state) or (self._state, 0)
        del self._state
        step = saved = int(state.step)
        if (folder.saved_step or 0) > step == 0:
            warnings.warn(f"{folder.checkpoints} has no checkpoint, so the run starts again", stacklevel=5)
        if self._steps_left(position):
            folder.note_saved(None)
        folder.rewind_log(step)
        recipe, lessons, last = self._recipe, self._lessons, step + self._steps_left(position)
        with progress_bar("Training", progress if leads() else False, initial=step, total=last, leave=True) as bar:
            ahead = lessons.ahead(position)
            while ahead:
                began = time.perf_counter()
                step, position = step + 1, min(position + recipe.examples_a_step, lessons.total)
                try:
                    state, figures, ahead = self._learn(state, ahead, step, position)
                except (InputError, NumericsError) as error:
                    kept = f"the last good checkpoint is step {saved} in {folder.checkpoints}"
                    outcome = f"the run stopped; {kept if saved else 'there is no checkpoint yet'}"
                    raise type(error)(f"{error}, so {outcome}{self._advice(error)}") from error.__cause__
                figures["seconds"] = round(time.perf_counter() - began, 3)
                if self._validation and (step % (recipe.validate_every or recipe.save_every) == 0 or not ahead):
                    figures |= self._validated(self._validation, state)
                record = {"step": step, "epoch": position / len(lessons.dataset), **figures}
                if leads():
                    folder.append_log(record)
                bar.set_postfix({name: f"{record[name]:.4f}" for name in ("loss", "reward") if name in record}, False)
                bar.update()
                if step % recipe.save_every == 0 or not ahead:
                    folder.flush_log()
                    save_state(folder.checkpoints, state, position)
                    saved = step
                if callback is not None and leads():
                    callback(record)
        return combine(state.trainable, self._frozen), step

    def _learn(self, state: TrainState, ahead: Any, step: int, then: int) -> tuple[TrainState, dict[str, float], Any]:
        """One step, with its figures. What follows from position `then` is made while the device works."""
        weights = functools.partial(combine, state.trainable, self._frozen)
        (batches, drawn), overflows = self._lessons.batches(ahead, weights, step), 0
        try:
            batches = list(map(self._with_reference, batches))
            state, *results = self._step(state, batches)
            ahead = self._lessons.ahead(then)
            while _overflowed(jax.device_get(results[0]), state):
                (state, *results), overflows = self._step(state, batches), overflows + 1
            metrics, others = jax.device_get(results)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if "RESOURCE_EXHAUSTED" not in str(error) and "Out of memory" not in str(error):
                raise
            raise CapacityError(
                f"a step on {batches[0]} ran out of memory; lower batch_size and raise accumulate, "
                "or train a LoRA adapter, over a quantised base if need be"
            ) from error
        if not metrics.finite:
            found = f"loss {metrics.loss:g}, gradient norm {metrics.gradient_norm:g}"
            raise NumericsError(f"step {step} is not finite ({found})")
        figures = {name: float(value) for name, value in (metrics._asdict() | others).items() if name != "finite"}
        if state.loss_scale is not None:
            figures |= {"loss_scale": float(state.loss_scale), "overflows": overflows}
        return state, figures | drawn, ahead

    def _validated(self, lessons: Lessons, state: TrainState) -> dict[str, float]:
        """The objective's means over all rows, without the balancing loss."""
        params, totals, count = combine(state.trainable, self._frozen), collections.defaultdict[str, float](float), 0.0
        for position in range(0, lessons.total, self._recipe.examples_a_step):
            for batch in map(self._with_reference, lessons.ahead(position)):
                sums, own_count = jax.device_get(self._sums(self._logprobs(params, batch), batch))
                count += float(own_count)
                for name, value in sums.items():
                    totals[name] += float(value)
        return {f"validation_{name}": total / count for name, total in totals.items()}

    def _with_reference(self, batch: Batch) -> Batch:
        if self._reference is None:
            return batch
        return dataclasses.replace(batch, reference=self._logprobs(self._reference, batch))

    def _steps_left(self, position: int) -> int:
        return max(-((position - self._lessons.total) // self._recipe.examples_a_step), 0)

    def _advice(self, error: Exception) -> str:
        remedy = f"{'bfloat16 or float32, or ' if self._float16 else ''}a lower learning rate"
        return f". Try {remedy}, with resume (--resume)" if isinstance(error, NumericsError) else ""


def _overflowed(metrics: Metrics, state: TrainState) -> bool:
    """Whether only the backward pass failed, so that the lowered loss scale may cure it."""
    backward = math.isfinite(metrics.loss) and not math.isfinite(metrics.gradient_norm)
    return backward and state.loss_scale is not None and float(state.loss_scale) >= _LEAST_LOSS_SCALE
