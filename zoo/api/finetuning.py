"""`finetune` and `grpo`."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from zoo.api.model import Model
from zoo.arguments import check_names
from zoo.data.columns import TO_LEARN, TO_REWARD, Columns
from zoo.data.reader import Rows, Source, open_rows
from zoo.engine.engine import Engine
from zoo.errors import InputError, ZooError
from zoo.inputs.messages import is_given
from zoo.layers.modules import refuse_replacements
from zoo.layers.weights import Params
from zoo.models.explicit import with_auto_axes
from zoo.steps.checks import require_decoder
from zoo.training.adapter_files import CONFIG_FILE, open_adapter, read_adapter
from zoo.training.buckets import in_bucket
from zoo.training.dataset import Dataset
from zoo.training.hosts import on_first_process
from zoo.training.lessons import Lessons
from zoo.training.lora import has_adapter, sites_of, updates_in
from zoo.training.recipe import Recipe
from zoo.training.rollouts import Reward, Rollouts, Sampling, named_rewards
from zoo.training.run_folder import RunFolder
from zoo.training.trainer import Callback, Trainer


@with_auto_axes
def finetune(
    model: Model,
    data: Rows,
    out_dir: str | os.PathLike[str],
    *,
    validation: Rows | None = None,
    prompt: str | None = None,
    completion: str | None = None,
    columns: Mapping[str, str | Sequence[str]] | None = None,
    callback: Callback | None = None,
    optimizer: optax.GradientTransformation | None = None,
    resume: bool = False,
    overwrite: bool = False,
    base_model: str | None = None,
    progress: bool | None = None,
    **recipe: Any,
) -> Model:
    """Train on conversations, texts or preferences, and return the trained model. The same call again carries on.

    A model with an adapter trains that, and writes `out_dir/adapter`; any other trains its weights, and writes
    `out_dir/model`. `out_dir` may be a gs:// URL. The model passed in is left as it was.

    Args:
        data: Any file, folder, table or iterable that a job reads. Rows with "chosen" and "rejected" train by DPO.
        validation: Rows of the same kind, whose loss is logged every `validate_every` steps and at the end.
        prompt, completion: Make these fields of each row's columns, as in "Is the {part} damaged?" and "{verdict}".
        columns: The column that holds a field, as in {"image": "photo"}.
        callback: Called after each step with its record in loss.jsonl.
        optimizer: Takes the place of AdamW, with its learning rate, warm-up, weight decay and clipping.
        resume: Carry on the run in `out_dir` although its data or recipe was different.
        overwrite: Remove that run, and start again.
        base_model: As in `Model.save_adapter`.
        recipe: The fields of `Recipe`. One that is None keeps its default.
    """
    run = _Run(model, RunFolder(out_dir), recipe, optimizer, callback, resume, overwrite, base_model, progress)
    source, held_source = rows_to_learn(data, validation, prompt, completion, columns)
    settings = run.checked_recipe(source, held_source)
    if settings.beta == 0:
        raise InputError("DPO needs a beta above 0")
    if validation is None and settings.validate_every:
        raise InputError("validate_every needs validation rows")
    dataset = Dataset(source, model.processor, settings, progress=progress)
    if settings.pack and dataset.has_pairs:
        raise InputError("pack is for supervised rows, and these are pairs for DPO")
    held_out = None
    if held_source is not None:
        with _of_validation():
            rows = Dataset(held_source, model.processor, settings, progress=progress)
        if rows.has_pairs != dataset.has_pairs:
            raise InputError('"chosen" and "rejected" must be in both the data and the validation rows, or in neither')
        held_out = Lessons(model.config, model.mesh, rows, settings, in_order=True)
    return run.train(Lessons(model.config, model.mesh, dataset, settings), settings, held_out)


@with_auto_axes
def grpo(
    model: Model,
    data: Rows,
    reward: Reward | Sequence[Reward] | Mapping[str, Reward],
    out_dir: str | os.PathLike[str],
    *,
    group_size: int = 8,
    max_new_tokens: int = 256,
    temperature: float = 1.0,
    prompt: str | None = None,
    columns: Mapping[str, str | Sequence[str]] | None = None,
    callback: Callback | None = None,
    optimizer: optax.GradientTransformation | None = None,
    resume: bool = False,
    overwrite: bool = False,
    base_model: str | None = None,
    progress: bool | None = None,
    **recipe: Any,
) -> Model:
    """Train on the model's own replies to prompts, toward those that `reward(text, row)` marks highest.

    Each step draws `group_size` replies to each of its prompts. Several rewards add up. `beta` weighs a penalty for
    leaving the given model, less any adapter. `batch_size` counts prompts. The rest is as in `finetune`.
    """
    for name in ("pack", "validation", "validate_every"):
        if is_given(value := recipe.pop(name, None)) and value is not False:
            raise InputError(f"{name} is a setting of finetune alone")
    if jax.process_count() > 1:
        raise InputError("grpo runs in one process, on any mesh of its devices")
    recipe = {"batch_size": 1, "accumulate": 4} | {name: value for name, value in recipe.items() if value is not None}
    run = _Run(model, RunFolder(out_dir), recipe, optimizer, callback, resume, overwrite, base_model, progress)
    source = open_rows(data, Columns(TO_REWARD, columns, prompt=prompt))
    settings, rewards = run.checked_recipe(source), named_rewards(reward)
    sampling = Sampling(group_size, max_new_tokens, temperature)
    dataset = Dataset(source, model.processor, settings, questions=True, progress=progress)

    def engine_for(params: Params) -> Engine:
        return dataclasses.replace(model, params=params)._engine({}, planned=True)

    return run.train(Rollouts(model.config, dataset, settings, sampling, rewards, engine_for), settings)


def rows_to_learn(
    data: Rows, validation: Rows | None, prompt: str | None, completion: str | None, columns: Any
) -> tuple[Source, Source | None]:
    layout = Columns(TO_LEARN, columns, prompt=prompt, completion=completion)
    source = open_rows(data, layout)
    with _of_validation():
        return source, None if validation is None else open_rows(validation, layout)


@contextlib.contextmanager
def _of_validation() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise type(error)(f"validation: {error}") from None


@dataclasses.dataclass(frozen=True)
class _Run:
    """The arguments that the two share."""

    model: Model
    folder: RunFolder
    recipe: dict[str, Any]
    optimizer: optax.GradientTransformation | None
    callback: Callback | None
    resume: bool
    overwrite: bool
    base_model: str | None
    progress: bool | None

    def checked_recipe(self, *data: Source | None) -> Recipe:
        """Once all is in order that can be checked before the data is read."""
        recipe = self.recipe
        check_names(recipe, tuple(field.name for field in dataclasses.fields(Recipe)))
        settings = Recipe(**{name: value for name, value in recipe.items() if value is not None})
        _check_model(self.model)
        if self.optimizer is not None:
            _check_optimizer(self.optimizer, recipe)
        if self.callback is not None and not callable(self.callback):
            raise InputError(f"callback must be a function of a step's record, not {self.callback!r}")
        if recipe.get("steps") is not None and recipe.get("epochs") is not None:
            raise InputError("steps and epochs each set the length of the run; pass only one")
        if self.resume and self.overwrite:
            raise InputError("resume carries a run on and overwrite removes it; pass only one")
        if self.overwrite:
            _check_inputs_outside(self.model, data, self.folder)
        return settings

    def train(self, lessons: Lessons, recipe: Recipe, validation: Lessons | None = None) -> Model:
        model, folder = self.model, self.folder
        trainer = Trainer(model.config, model.params, lessons, recipe, self.optimizer, validation)
        ways = {"resume": self.resume, "overwrite": self.overwrite}
        with folder.claimed(trainer.settings, trainer.settings_in_format_1, **ways) as changed:
            params, step = trainer.run(folder, callback=self.callback, progress=self.progress)
            if "data" in changed and step == folder.saved_step:
                warnings.warn(
                    "none of the new data was trained on: epochs and steps count from the start of the run in "
                    f"{folder.path}, which has done its {step} steps; raise them",
                    stacklevel=4,
                )
            trained, adapted = dataclasses.replace(model, params=params), has_adapter(params)
            name, config = ("adapter", CONFIG_FILE) if adapted else ("model", "config.json")
            is_whole = folder.has(f"{name}/{config}")
            if on_first_process(lambda: folder.saved_step != step or not is_whole or (self.base_model and adapted)):
                with folder.receiving(name, config) as result:
                    if adapted:
                        trained.save_adapter(result, base_model=self.base_model, overwrite=True)
                    else:
                        trained.save(result, overwrite=True, progress=self.progress)
                folder.note_saved(step)
        return trained


def _check_model(model: Model) -> None:
    """Whatever would otherwise fail only when the result is saved, or once for every example."""
    if not isinstance(model, Model):
        raise InputError(f"finetune takes a language model from zoo.load, not {model!r}")
    require_decoder(model.params)
    if model.tokenizer is None:
        raise InputError("finetune needs a tokenizer; to train on token ids, use train_step")
    if model.lm_head_token_ids is not None:
        raise InputError("training needs the whole head; load the model without lm_head_token_ids")
    if model.config.vision is not None and "tower" not in model.params and not has_adapter(model.params):
        raise InputError('a part of a model could not be saved after training; load it whole, and use freeze="tower"')
    if not has_adapter(model.params):
        refuse_replacements(model.params, "so finetune could not save its result; use with_lora, or train_step")
    if jax.process_count() > 1 and (model.mesh is None or model.mesh.size != jax.device_count()):
        raise InputError('processes that train together need one mesh of all their devices, such as mesh="fsdp=N"')


def _check_optimizer(optimizer: Any, recipe: dict[str, Any]) -> None:
    if not isinstance(optimizer, optax.GradientTransformation):
        raise InputError(f"optimizer must be an optax optimiser, such as optax.adam(1e-4), not {optimizer!r}")
    for name in ("learning_rate", "warmup", "weight_decay", "clip"):
        if recipe.get(name) is not None:
            raise InputError(f"{name} would have no effect beside optimizer; build it into the optimiser")


def _check_inputs_outside(model: Model, data: Sequence[Source | None], folder: RunFolder) -> None:
    files: list[str | Path] = list(model.origin.stored_files()) if model.origin else []
    files += [folder.path / "adapter"] if _holds_adapter(model, folder.path / "adapter") else []
    files += [file for one in data if one for file in one.files or [one.root] if file]
    for file in set(files):
        if folder.owns(file):
            raise InputError(f"overwrite would remove {file}, which this run starts from; choose another folder")


def _holds_adapter(model: Model, saved: Path) -> bool:
    """A model does not remember where its adapter came from, so the factors are compared."""
    if not has_adapter(model.params) or in_bucket(saved) or not saved.is_dir():
        return False
    sites = sites_of(model.config, model.params)
    try:
        stored = read_adapter(open_adapter(saved), sites, lambda _: True)
    except ZooError:
        return False
    held = updates_in(model.params, sites)
    return held.keys() == stored.keys() and all(np.array_equal(held[name].b, stored[name].b) for name in held)
