"""What an output was made with, so that a job resumes only its own."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from zoo.engine.loop import trace_hook
from zoo.engine.settings import History, LogitsProcessor, Settings
from zoo.errors import JobError
from zoo.inputs.processor import PromptOptions
from zoo.models.fingerprint import digest

FORMAT_KEY, FORMAT_VERSION = "zoo_job_format", 2


@dataclasses.dataclass(frozen=True)
class Manifest:
    """`model` and `settings` hold plain JSON values. `in_format_1` describes the model as that format did.

    An upgraded manifest has the `earlier_tag` that its output's parts are named by.
    """

    model: Mapping[str, Any]
    settings: Mapping[str, Any]
    in_format_1: Callable[[], Mapping[str, Any]] = dict
    version: int = FORMAT_VERSION
    earlier_tag: str | None = None

    def encode(self) -> bytes:
        values = {FORMAT_KEY: self.version, "model": self.model, "settings": self.settings}
        return json.dumps(values | ({"tag": self.earlier_tag} if self.earlier_tag else {}), indent=2).encode() + b"\n"

    @property
    def tag(self) -> str:
        described = json.dumps({"model": self.model, "settings": self.settings}, sort_keys=True)
        return self.earlier_tag or digest(described.encode())

    @classmethod
    def decode(cls, content: bytes, name: str) -> "Manifest":
        try:
            values = json.loads(content)
            if (version := values[FORMAT_KEY]) > FORMAT_VERSION:
                raise JobError(f"{name} has format version {version}, written by a later zoo; upgrade flax-zoo")
            return cls(dict(values["model"]), dict(values["settings"]), dict, version, values.get("tag"))
        except (ValueError, TypeError, KeyError) as error:
            raise JobError(f"{name} is damaged, or is not a job's manifest ({error!r})") from None

    def resume(self, stored: "Manifest", output: str) -> "Manifest | None":
        """Refuses the output of another job. Returns what to store in place of a manifest of format 1."""
        model = self.in_format_1() if stored.version == 1 else self.model
        for what, then, now in (
            ("another model", stored.model, model),
            ("other settings", stored.settings, self.settings),
        ):
            changes = [
                f"{key} was {_shown(then.get(key))} and is now {_shown(now.get(key))}"
                for key in {**then, **now}
                # A template writes tools out, so the order of their keys counts.
                if then.get(key) != now.get(key) or (key == "tools" and repr(then[key]) != repr(now[key]))
            ]
            if changes:
                raise JobError(f"{output} was made with {what}: {'; '.join(changes)}. Go back, or use a new output")
        return dataclasses.replace(self, earlier_tag=stored.tag) if stored.version == 1 else None


def describe_settings(settings: Settings, rendering: PromptOptions, system: str | None, vocab: int) -> dict[str, Any]:
    """Only what differs from the built-in defaults, so that an option added later leaves older outputs valid."""
    values: dict[str, Any] = {} if system is None else {"system": system}
    # Drafts change no record.
    for given in (dataclasses.replace(settings, speculate=False), rendering):
        neutral = vars(type(given)())
        for name, value in vars(given).items():
            if name in ("image_options", "video_options", "audio_options"):
                value = {key: budget for key, budget in value.items() if budget is not None}
            if value != neutral[name]:
                values[name] = float(value) if isinstance(neutral[name], float) else value
    if settings.logits_processor is not None:
        values["logits_processor"] = _processor_digest(settings.logits_processor, vocab)
    return json.loads(json.dumps(values, default=lambda value: np.asarray(value).tolist()))


def _processor_digest(processor: LogitsProcessor, vocab: int) -> str:
    history: Any = np.zeros((1, 257), np.int32), np.zeros(1, np.int32), np.zeros(1, np.int32)
    hook, arrays = trace_hook(processor, History(*history), vocab)
    assert hook is not None
    plain = (jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x for x in arrays)
    return digest(hook.digest, *(np.asarray(array).tobytes() for array in plain))


def _shown(value: Any) -> str:
    text = "the default" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 80 else f"{text[:77]}..."
