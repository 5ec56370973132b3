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
    from zoo.api.finetuning import finetune, grpo
    from zoo.api.inspection import choose, inspect
    from zoo.api.loading import load, random
    from zoo.api.model import Model
    from zoo.checkpoint.reader import Reader, Tensor
    from zoo.encoders.encoder import Encoder
    from zoo.engine.conversation import Conversation
    from zoo.engine.engine import Engine
    from zoo.engine.reply import Reply, Stream
    from zoo.engine.request import Request
    from zoo.engine.sampling import sample
    from zoo.engine.scoring import Score
    from zoo.engine.settings import History
    from zoo.families.custom import hybrid
    from zoo.inputs.audio import Audio, read_audio
    from zoo.inputs.batch import Inputs
    from zoo.inputs.images import read_image
    from zoo.inputs.preprocessor import Clip, Preprocessor
    from zoo.inputs.video import Video, read_video
    from zoo.jobs.export import export_results
    from zoo.jobs.job import Summary
    from zoo.jobs.outputs import read_results
    from zoo.layers.kernels.dispatch import use_kernels
    from zoo.layers.mixers.mixer import Mixer
    from zoo.layers.quantized import WeightFormat
    from zoo.memory.plan import MemoryPlan
    from zoo.models.cache import Cache
    from zoo.probing.requests import Edit, Place, Record
    from zoo.pruning import ExpertUse
    from zoo.speech import Transcription
    from zoo.steps.session import DecodeSession
    from zoo.vae.model import Vae
    from zoo.verification.entry import verify
    from zoo.verification.report import Verification

_HOMES = {
    "load": "api.loading",
    "random": "api.loading",
    "finetune": "api.finetuning",
    "grpo": "api.finetuning",
    "inspect": "api.inspection",
    "choose": "api.inspection",
    "Model": "api.model",
    "MemoryPlan": "memory.plan",
    "Vae": "vae.model",
    "Conversation": "engine.conversation",
    "DecodeSession": "steps.session",
    "Engine": "engine.engine",
    "Request": "engine.request",
    "Reply": "engine.reply",
    "Stream": "engine.reply",
    "History": "engine.settings",
    "sample": "engine.sampling",
    "Inputs": "inputs.batch",
    "Cache": "models.cache",
    "read_image": "inputs.images",
    "read_audio": "inputs.audio",
    "Audio": "inputs.audio",
    "Transcription": "speech",
    "read_video": "inputs.video",
    "Video": "inputs.video",
    "export_results": "jobs.export",
    "read_results": "jobs.outputs",
    "Summary": "jobs.job",
    "use_kernels": "layers.kernels.dispatch",
    "Encoder": "encoders.encoder",
    "Preprocessor": "inputs.preprocessor",
    "Clip": "inputs.preprocessor",
    "Reader": "checkpoint.reader",
    "Tensor": "checkpoint.reader",
    "WeightFormat": "layers.quantized",
    "Mixer": "layers.mixers.mixer",
    "Record": "probing.requests",
    "Edit": "probing.requests",
    "Place": "probing.requests",
    "Score": "engine.scoring",
    "ExpertUse": "pruning",
    "hybrid": "families.custom",
    "verify": "verification.entry",
    "Verification": "verification.report",
}
__all__ = [
    "Audio",
    "Cache",
    "CapacityError",
    "CheckpointError",
    "Clip",
    "ConfigError",
    "Conversation",
    "DecodeSession",
    "Edit",
    "Encoder",
    "Engine",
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
    "Preprocessor",
    "Reader",
    "Record",
    "Reply",
    "Request",
    "Score",
    "Stream",
    "Summary",
    "Tensor",
    "Transcription",
    "Vae",
    "Verification",
    "Video",
    "WeightFormat",
    "ZooError",
    "choose",
    "export_results",
    "finetune",
    "grpo",
    "hybrid",
    "inspect",
    "load",
    "random",
    "read_audio",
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
