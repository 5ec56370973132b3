"""`finetune`."""

import dataclasses
import os
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from zoo.api.model import Model
from zoo.arguments import check_names
from zoo.errors import InputError, ZooError
from zoo.layers.modules import refuse_replacements
from zoo.models.explicit import with_auto_axes
from zoo.steps.checks import require_decoder
from zoo.training.adapter_files import CONFIG_FILE, open_adapter, read_adapter
from zoo.training.dataset import Data, Dataset
from zoo.training.lora import has_adapter, sites_of, updates_in
from zoo.training.recipe import Recipe
from zoo.training.run_folder import RunFolder
from zoo.training.trainer import Trainer


@with_auto_axes
def finetune(
    model: Model,
    data: Data,
    out_dir: str | os.PathLike[str],
    *,
    optimizer: optax.GradientTransformation | None = None,
    resume: bool = False,
    overwrite: bool = False,
    base_model: str | None = None,
    progress: bool | None = None,
    **recipe: Any,
) -> Model:
    """Train on conversations, and return the trained model. The same call again carries on where it stopped.

    A model with an adapter trains that, and writes `out_dir/adapter`; any other trains its weights, and writes
    `out_dir/model`. The model passed in is left as it was.

    Args:
        data: A JSON Lines file, a table, or a list of rows.
        optimizer: Takes the place of AdamW, with its learning rate, warm-up, weight decay and clipping.
        resume: Carry on the run in `out_dir` although its data or recipe was different.
        overwrite: Remove that run, and start again.
        base_model: As in `Model.save_adapter`.
        recipe: The fields of `Recipe`. One that is None keeps its default.
    """
    check_names(recipe, tuple(field.name for field in dataclasses.fields(Recipe)))
    settings = Recipe(**{name: value for name, value in recipe.items() if value is not None})
    folder = RunFolder(out_dir)
    _check_model(model)
    if optimizer is not None:
        _check_optimizer(optimizer, recipe)
    if recipe.get("steps") is not None and recipe.get("epochs") is not None:
        raise InputError("steps and epochs each set the length of the run; pass only one")
    if resume and overwrite:
        raise InputError("resume carries a run on and overwrite removes it; pass only one")
    if overwrite:
        _check_inputs_outside(model, data, folder)
    dataset = Dataset(data, model.processor, settings, progress=progress)
    trainer = Trainer(model.config, model.params, dataset, settings, optimizer)
    with folder.claimed(trainer.settings, trainer.settings_in_format_1, resume=resume, overwrite=overwrite) as changed:
        params, step = trainer.run(folder, progress=progress)
        if "data" in changed and step == folder.saved_step:
            warnings.warn(
                f"none of the new data was trained on: epochs and steps count from the start of the run in {out_dir}, "
                f"which has done its {step} steps; raise them",
                stacklevel=3,
            )
        trained = dataclasses.replace(model, params=params)
        result = folder.path / ("adapter" if has_adapter(params) else "model")
        is_whole = (result / (CONFIG_FILE if has_adapter(params) else "config.json")).exists()
        if folder.saved_step != step or not is_whole or (base_model and has_adapter(params)):
            if has_adapter(params):
                trained.save_adapter(result, base_model=base_model, overwrite=True)
            else:
                trained.save(result, overwrite=True, progress=progress)
            folder.note_saved(step)
    return trained


def _check_model(model: Model) -> None:
    """Whatever would otherwise fail only when the result is saved, or once for every example."""
    if not isinstance(model, Model):
        raise InputError(f"finetune takes a language model from zoo.load, not {model!r}")
    require_decoder(model.params)
    if model.tokenizer is None or model.processor.template is None:
        raise InputError("finetune needs a tokenizer and a chat template; to train on token ids, use train_step")
    if model.lm_head_token_ids is not None:
        raise InputError("training needs the whole head; load the model without lm_head_token_ids")
    if model.config.vision is not None and "tower" not in model.params and not has_adapter(model.params):
        raise InputError('a part of a model could not be saved after training; load it whole, and use freeze="tower"')
    if not has_adapter(model.params):
        refuse_replacements(model.params, "so finetune could not save its result; use with_lora, or train_step")
    if jax.process_count() > 1:
        raise InputError("finetune runs in one process, on any mesh of its devices; across hosts, use train_step")


def _check_optimizer(optimizer: Any, recipe: dict[str, Any]) -> None:
    if not isinstance(optimizer, optax.GradientTransformation):
        raise InputError(f"optimizer must be an optax optimiser, such as optax.adam(1e-4), not {optimizer!r}")
    for name in ("learning_rate", "warmup", "weight_decay", "clip"):
        if recipe.get(name) is not None:
            raise InputError(f"{name} would have no effect beside optimizer; build it into the optimiser")


def _check_inputs_outside(model: Model, data: Data, folder: RunFolder) -> None:
    files = list(model.origin.stored_files()) if model.origin else []
    files += [folder.path / "adapter"] if _holds_adapter(model, folder.path / "adapter") else []
    for file in {*files, *([data] if isinstance(data, str | os.PathLike) else [])}:
        if folder.owns(file):
            raise InputError(f"overwrite would remove {file}, which this run starts from; choose another folder")


def _holds_adapter(model: Model, saved: Path) -> bool:
    """A model does not remember where its adapter came from, so the factors are compared."""
    if not has_adapter(model.params) or not saved.is_dir():
        return False
    sites = sites_of(model.config, model.params)
    try:
        stored = read_adapter(open_adapter(saved), sites, lambda _: True)
    except ZooError:
        return False
    held = updates_in(model.params, sites)
    return held.keys() == stored.keys() and all(np.array_equal(held[name].b, stored[name].b) for name in held)
