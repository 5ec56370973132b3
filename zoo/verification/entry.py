"""`verify`: finds the checkpoint and its reference, and runs the two."""

import contextlib
import importlib.metadata
import importlib.util
import math
import numbers
import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from zoo.api.loading import is_diffusers, load
from zoo.api.opening import open_checkpoint
from zoo.api.request import Request
from zoo.checkpoint.gguf.files import find_gguf
from zoo.checkpoint.quantized import safetensors_reader
from zoo.checkpoint.shards import SafetensorsReader
from zoo.checkpoint.source import Source, open_file, open_source
from zoo.configs import quantization
from zoo.configs.fields import Fields
from zoo.configs.overrides import THINKER
from zoo.display import progress_bar
from zoo.errors import InputError, NoReferenceError, ZooError
from zoo.families.registry import family_of, read_config
from zoo.models.explicit import with_auto_axes
from zoo.verification import samples
from zoo.verification.report import TOLERANCE, Step, Verification
from zoo.verification.trace import trace


@with_auto_axes
def verify(
    model: str | os.PathLike[str],
    *,
    prompt: str | None = None,
    image: Any = None,
    audio: Any = None,
    tolerance: float = TOLERANCE,
    revision: str | None = None,
    subfolder: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    progress: bool | None = None,
) -> Verification:
    """Compare a checkpoint with transformers or diffusers in float32, layer by layer. Needs the `reference` extra.

    Args:
        prompt, image, audio: In place of the built-in conversation, picture and sound.
        tolerance: The largest relative error of a step that counts as agreement.
        revision, subfolder, overrides, progress: As in `load`.
    """
    if isinstance(tolerance, bool) or not isinstance(tolerance, numbers.Real) or not 0 < tolerance < math.inf:
        raise InputError(f"tolerance must be a number above 0, not {tolerance!r}")
    if not isinstance(prompt, str | None):
        raise InputError(f"the prompt must be a string, not {type(prompt).__name__}")
    where: dict[str, Any] = {"revision": revision, "subfolder": subfolder}
    if find_gguf(model, **where):
        raise NoReferenceError(f"{model} is a GGUF file, which is not compared; verify the model that it was made from")
    file = open_file(model, **where)
    if file is None and not is_diffusers((source := open_source(model, **where)).read_json("config.json")):
        _check_comparable(source, overrides)
        reference = _installed("transformers", "torch", "torchvision", "accelerate")
        steps = _of_language_model(source, overrides, prompt, image, audio, progress, reference)
    elif prompt is not None or audio is not None:
        raise InputError(f"a {'sound' if prompt is None else 'prompt'} was given, but {model} is a VAE")
    else:
        reference, picture = _installed("diffusers", "torch", "accelerate"), samples.picture(image)
        vae = load(model, dtype="float32", mesh="single", overrides=overrides, progress=progress, **where)
        with _running(reference):
            from zoo.verification.reference.autoencoder import compare_autoencoder

            steps = compare_autoencoder(vae, picture, file)
    return Verification(reference, tuple(steps), tolerance)


def _of_language_model(
    source: Source,
    overrides: Mapping[str, Any] | None,
    prompt: str | None,
    image: Any,
    audio: Any,
    progress: bool | None,
    reference: str,
) -> list[Step]:
    # The memory plan is for a whole model, which neither side ever holds.
    request = Request.of("float32", "single")
    opened = open_checkpoint(
        source.name, SafetensorsReader(source), source.small_files(), overrides, request, check_memory=False
    )
    layers = len(opened.config.decoder.blocks)
    with progress_bar("Comparing", progress, total=2 * layers, unit="layer") as bar:
        ours = trace(opened, prompt, image, audio, bar.update)
        with _running(reference):
            from zoo.verification.reference.language import compare_language_model

            return compare_language_model(opened.origin, ours, bar.update)


def _check_comparable(source: Source, overrides: Mapping[str, Any] | None) -> None:
    """Before any weight is fetched."""
    if not isinstance(safetensors_reader(source), SafetensorsReader):
        raise NoReferenceError(f"{source.name} is quantised in a way that is not compared; verify the 16-bit model")
    values = source.read_json("config.json")
    with warnings.catch_warnings(action="ignore"):  # Opening the checkpoint gives them again.
        config = read_config(values, overrides)
    if not family_of(config).in_transformers:
        reason = f"transformers has no {config.family} model, and a checkpoint's own code is never run"
    elif THINKER in values:
        reason = "transformers cannot read the publisher's layout; verify the repository whose name ends in -hf"
    elif len({moe.experts for moe in config.decoder.routed}) > 1:
        reason = "its layers have unequal numbers of experts, which transformers cannot load; verify the unpruned model"
    elif quantization.is_ours(Fields(values)):
        reason = "it was quantised by zoo, which transformers cannot load; verify the model that it was made from"
    else:
        return
    raise NoReferenceError(f"{source.name} has no reference to be compared with: {reason}")


def _installed(library: str, *others: str) -> str:
    """The library's name and version."""
    if missing := [name for name in (library, *others) if importlib.util.find_spec(name) is None]:
        raise NoReferenceError(
            f"verify needs {', '.join(missing)}; install the `reference` extra (in a clone: pip install '.[reference]')"
        )
    return f"{library} {importlib.metadata.version(library)}"


@contextlib.contextmanager
def _running(reference: str) -> Iterator[None]:
    try:
        yield
    except ZooError:
        raise
    except Exception as error:  # The libraries refuse a checkpoint with errors of any class.
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise NoReferenceError(f"{reference} cannot run this checkpoint: {cause}") from error
