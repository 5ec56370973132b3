"""Open multimodal models in JAX. Importing this loads nothing heavy, touches no device and changes no setting."""

import importlib
from typing import TYPE_CHECKING, Any

from zoo.errors import (
    CapacityError,
    CheckpointError,
    ConfigError,
    InputError,
    JobError,
    MemoryPlanError,
    NoReferenceError,
    NumericsError,
    ZooError,
)

if TYPE_CHECKING:
    from zoo.api.choosing import choose
    from zoo.api.conversation import Conversation
    from zoo.api.finetuning import finetune
    from zoo.api.hybrids import hybrid
    from zoo.api.inspection import inspect
    from zoo.api.loading import load, random
    from zoo.api.memory import MemoryPlan
    from zoo.api.model import Model
    from zoo.api.pruning import ExpertUse
    from zoo.api.vae import Vae
    from zoo.generation.reply import Reply
    from zoo.generation.sampling import sample
    from zoo.generation.scoring import Score
    from zoo.generation.session import DecodeSession
    from zoo.generation.settings import History
    from zoo.generation.stream import Stream
    from zoo.inputs.batch import Inputs
    from zoo.inputs.images import read_image
    from zoo.inputs.video import Video, read_video
    from zoo.jobs.outputs import read_results
    from zoo.jobs.summary import Summary
    from zoo.layers.kernels.dispatch import use_kernels
    from zoo.layers.mixers.mixer import Mixer
    from zoo.models.cache import Cache
    from zoo.probing.requests import Edit, Place, Record
    from zoo.verification.entry import verify
    from zoo.verification.report import Verification

_HOMES = {
    "load": "api.loading",
    "random": "api.loading",
    "finetune": "api.finetuning",
    "inspect": "api.inspection",
    "choose": "api.choosing",
    "Model": "api.model",
    "MemoryPlan": "api.memory",
    "Vae": "api.vae",
    "Conversation": "api.conversation",
    "DecodeSession": "generation.session",
    "Reply": "generation.reply",
    "Stream": "generation.stream",
    "History": "generation.settings",
    "sample": "generation.sampling",
    "Inputs": "inputs.batch",
    "Cache": "models.cache",
    "read_image": "inputs.images",
    "read_video": "inputs.video",
    "Video": "inputs.video",
    "read_results": "jobs.outputs",
    "Summary": "jobs.summary",
    "use_kernels": "layers.kernels.dispatch",
    "Mixer": "layers.mixers.mixer",
    "Record": "probing.requests",
    "Edit": "probing.requests",
    "Place": "probing.requests",
    "Score": "generation.scoring",
    "ExpertUse": "api.pruning",
    "hybrid": "api.hybrids",
    "verify": "verification.entry",
    "Verification": "verification.report",
}
__all__ = [
    "Cache",
    "CapacityError",
    "CheckpointError",
    "ConfigError",
    "Conversation",
    "DecodeSession",
    "Edit",
    "ExpertUse",
    "History",
    "InputError",
    "Inputs",
    "JobError",
    "MemoryPlan",
    "MemoryPlanError",
    "Mixer",
    "Model",
    "NoReferenceError",
    "NumericsError",
    "Place",
    "Record",
    "Reply",
    "Score",
    "Stream",
    "Summary",
    "Vae",
    "Verification",
    "Video",
    "ZooError",
    "choose",
    "finetune",
    "hybrid",
    "inspect",
    "load",
    "random",
    "read_image",
    "read_results",
    "read_video",
    "sample",
    "use_kernels",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'zoo' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"zoo.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return list(__all__)
