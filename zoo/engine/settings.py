"""The options of one generation: how a call's keywords become them, and a checkpoint's defaults."""

import dataclasses
import json
import math
import numbers
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from typing import Any, Literal, NamedTuple

import jax

from zoo.arguments import check_names
from zoo.configs.fields import MAX_MAGNITUDE, TOO_DEEP, Fields, is_too_deep, load_json, parse_json
from zoo.errors import ConfigError, InputError
from zoo.inputs.processor import PromptOptions
from zoo.probing.requests import Edit, Record, as_edits, as_records


class History(NamedTuple):
    """Row b's tokens so far are `token_ids[b, :lengths[b]]`, of which the first `prompt_lengths[b]` are its prompt."""

    token_ids: jax.Array
    lengths: jax.Array
    prompt_lengths: jax.Array


# Logits [batch, vocab] and the history -> logits. It is traced into the decode loop.
LogitsProcessor = Callable[[jax.Array, History], jax.Array]

_RANGES: dict[str, tuple[type, float, float, str]] = {
    "max_new_tokens": (numbers.Integral, 1, math.inf, "a whole number of at least 1"),
    "temperature": (numbers.Real, 0, math.inf, "0 or more"),
    "top_k": (numbers.Integral, 0, math.inf, "a whole number, 0 for no limit"),
    "top_p": (numbers.Real, 0, 1, "from 0 to 1"),
    "min_p": (numbers.Real, 0, 1, "from 0 to 1"),
    "repetition_penalty": (numbers.Real, 1e-6, math.inf, "above 0"),
    "presence_penalty": (numbers.Real, -math.inf, math.inf, "a finite number"),
    "seed": (numbers.Integral, 0, 2**64 - 1, "a whole number from 0 to 2**64 - 1"),
    "logprobs": (numbers.Integral, 0, 100, "True, or the number of alternatives to list, at most 100"),
}
_LISTS = {"stop": str, "choices": str, "stop_token_ids": numbers.Integral, "eos_token_ids": numbers.Integral}
_SAMPLING_KEYS = ("top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "max_new_tokens")
_COUNT_KEYS = ("top_k", "max_new_tokens")
# Keys of generation_config.json that would change transformers' choice, each with the value that does not.
_NOT_APPLIED = {
    "num_beams": 1,
    "no_repeat_ngram_size": 0,
    "typical_p": 1.0,
    "min_new_tokens": 0,
    "min_length": 0,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
}


def check_setting(name: str, value: Any) -> None:
    kind, low, high, wanted = _RANGES[name]
    number: Any = value
    if not isinstance(value, kind) or not low <= number <= high or abs(number) > MAX_MAGNITUDE:
        raise InputError(f"{name} must be {wanted}, not {value!r}")


@dataclasses.dataclass(frozen=True)
class Settings:
    """`stop` and `stop_token_ids` end a reply besides `eos_token_ids`, which `ignore_eos` disarms."""

    max_new_tokens: int = 1024
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    seed: int | None = None
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    eos_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    logits_processor: LogitsProcessor | None = None
    json_schema: Any = None  # Held as JSON text.
    record: Sequence[Record] = ()
    edit: Sequence[Edit] = ()
    choices: Sequence[str] = ()
    speculate: Literal["ngram", "mtp", False] = False

    def __post_init__(self) -> None:
        if isinstance(self.logprobs, bool):
            object.__setattr__(self, "logprobs", 0 if self.logprobs else None)
        for name in _RANGES:
            if getattr(self, name) is not None:
                check_setting(name, getattr(self, name))
        if isinstance(self.choices, str | Mapping):
            raise InputError(f"choices must be a list of strings, not {self.choices!r}")
        for name, kind in _LISTS.items():
            value = getattr(self, name)
            items = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
            if not all(isinstance(item, kind) and item != "" for item in items):
                wanted = "strings that are not empty" if kind is str else "token ids"
                raise InputError(f"{name} must be a list of {wanted}, not {value!r}")
            object.__setattr__(self, name, items)
        if self.speculate is not False and self.speculate not in ("ngram", "mtp"):
            raise InputError(f'speculate must be "ngram", "mtp" or False, not {self.speculate!r}')
        if self.logits_processor is not None and not callable(self.logits_processor):
            raise InputError("logits_processor must be a function of (logits, history)")
        object.__setattr__(self, "record", as_records(self.record))
        object.__setattr__(self, "edit", as_edits(self.edit))
        if self.json_schema is not None:
            object.__setattr__(self, "json_schema", _schema_text(self.json_schema))
        if self.json_schema and self.choices:
            raise InputError("json_schema and choices each say what the whole reply is, so give one of them")
        if self.guided and (self.stop or self.stop_token_ids or self.ignore_eos):
            raise InputError(f"{self.guided} decides where a reply ends, so drop stop, stop_token_ids and ignore_eos")

    @property
    def guided(self) -> str | None:
        """The name of the option that holds the reply to a grammar."""
        return "json_schema" if self.json_schema else "choices" if self.choices else None

    @property
    def reals(self) -> tuple[float, ...]:
        return self.temperature, self.top_p, self.min_p, self.repetition_penalty, self.presence_penalty

    @property
    def probed(self) -> bool:
        return bool(self.record or self.edit)

    @property
    def ending_token_ids(self) -> tuple[int, ...]:
        return (*self.stop_token_ids, *(() if self.ignore_eos else self.eos_token_ids))


def _schema_text(schema: Any) -> str:
    """From a dict, its JSON, or a pydantic model."""
    try:
        if hasattr(schema, "model_json_schema"):
            schema = schema.model_json_schema()
        schema = load_json(schema) if isinstance(schema, str | bytes) else schema
        if is_too_deep(schema):
            raise ValueError(f"it is {TOO_DEEP}")
        if schema is True or isinstance(schema, Mapping):
            return json.dumps({} if schema is True else dict(schema), allow_nan=False)
    except (ValueError, TypeError) as error:
        raise InputError(f"json_schema is not valid JSON: {error}") from None
    raise InputError(f"json_schema must be a dict, its JSON text or a pydantic model, not {type(schema).__name__}")


def read_defaults(files: Mapping[str, bytes], tokenizer_eos: int | None) -> Settings:
    """A checkpoint's settings. A reply ends at any token that its configs or its tokenizer call the end."""
    config, generation = (
        Fields(parse_json(files.get(name, b"{}"), name), name) for name in ("config.json", "generation_config.json")
    )
    eos = [] if tokenizer_eos is None else [tokenizer_eos]
    for fields in (generation, config, config.section("text_config", {})):
        key = "eos_token_id"
        eos += fields.integers(key) if isinstance(fields.get(key, 0), list) else [fields.integer(key, -1, minimum=-1)]
    values = {key: generation.get(key) for key in _SAMPLING_KEYS if key in generation}
    # JSON has one kind of number, so 16.0 is a count too.
    values |= {key: generation.integer(key, minimum=-1, maximum=2**63) for key in values.keys() & _COUNT_KEYS}
    if generation.flag("do_sample", False):
        # transformers' own defaults, which these files rely on.
        values = {"temperature": generation.get("temperature", 1.0), "top_k": 50, **values}
    if values.get("top_k") == -1:
        values["top_k"] = 0
    if ignored := [key for key, neutral in _NOT_APPLIED.items() if generation.get(key, neutral) != neutral]:
        warnings.warn(f"generation_config.json sets {', '.join(ignored)}, which zoo does not apply", stacklevel=2)
    try:
        ids = tuple(dict.fromkeys(token for token in eos if token != -1))
        return Settings(**values, stop=generation.get("stop_strings", ()), eos_token_ids=ids)
    except InputError as error:
        raise ConfigError(f"generation_config.json: {error}") from None


def write_defaults(settings: Settings) -> dict[str, Any]:
    """The values of a generation_config.json, as far as that has keys for them."""
    values = {key: getattr(settings, key) for key in _SAMPLING_KEYS} | {"do_sample": settings.temperature > 0}
    values |= {"temperature": settings.temperature} if settings.temperature else {}
    values |= {"stop_strings": list(settings.stop)} if settings.stop else {}
    return values | ({"eos_token_id": list(map(int, settings.eos_token_ids))} if settings.eos_token_ids else {})


_PROMPT_KEYS = tuple(field.name for field in dataclasses.fields(PromptOptions))
_SETTING_KEYS = tuple(field.name for field in dataclasses.fields(Settings))
_OTHER_NAMES = {
    "do_sample": "temperature (0 is greedy)",
    "max_tokens": "max_new_tokens",
    "max_length": "max_new_tokens",
    "n": "generate_batch([prompt], n=...)",
    "num_return_sequences": "generate_batch([prompt], n=...)",
    "stop_strings": "stop",
    "chat_template_kwargs": "template_options",
}


def prompt_options(options: Mapping[str, Any]) -> PromptOptions:
    check_names(options, _PROMPT_KEYS, _OTHER_NAMES)
    for key in ("template_options", "image_options", "video_options", "audio_options"):
        if not isinstance(options.get(key) or {}, Mapping):
            raise InputError(f"{key} must be a dict, not {options[key]!r}")
    return PromptOptions(**{key: value for key, value in options.items() if value is not None})


def split_options(defaults: Settings, options: Mapping[str, Any]) -> tuple[PromptOptions, Settings]:
    """An option that is None keeps its default."""
    check_names(options, _PROMPT_KEYS + _SETTING_KEYS, _OTHER_NAMES)
    changes = {key: value for key, value in options.items() if key in _SETTING_KEYS and value is not None}
    if isinstance(choices := changes.get("choices"), Sized) and not len(choices):
        raise InputError("choices is empty, so no reply could be one of them")
    rendering = {key: value for key, value in options.items() if key in _PROMPT_KEYS}
    return prompt_options(rendering), dataclasses.replace(defaults, **changes)
