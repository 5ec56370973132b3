"""The files that describe a model as it is now, which `dataclasses.replace` may have made other than it was loaded."""

import dataclasses
import json
import warnings
from collections.abc import Mapping
from typing import Any

from zoo.checkpoint.origin import Origin
from zoo.checkpoint.source import MEDIA_FILES, TEMPLATE_FILES, TOKENIZER_FILES
from zoo.configs.fields import parse_json
from zoo.configs.processor_files import settings_files
from zoo.families.registry import origin_with_config, published_origin, read_sight
from zoo.generation.settings import read_defaults, write_defaults
from zoo.inputs.chat import ChatTemplate, read_chat_template
from zoo.inputs.processor import Processor

Files = dict[str, bytes]


def origin_of(model: Any) -> Origin:
    """A file stays as it was unless loading it would give something else. What no file can hold gets a warning."""
    origin = (
        origin_with_config(model.origin, model.config) if model.origin else published_origin(model.config, model.dtype)
    )
    processor, tokenizer = model.processor, model.processor.tokenizer
    files = dict(origin.files)
    if tokenizer is not None:
        files = _without(files, TOKENIZER_FILES) | tokenizer.files
    elif files.keys() & {"tokenizer.json", "vocab.json"}:
        files = _without(files, TOKENIZER_FILES)
    with warnings.catch_warnings(action="ignore"):  # Loading has given them.
        files = _with_sight(_with_template(files, processor.template), processor)
        eos = tokenizer and tokenizer.eos_token_id
        if read_defaults(files, eos) != model.defaults:
            files["generation_config.json"] = json.dumps(write_defaults(model.defaults), indent=2).encode()
        lost = _differences("defaults", model.defaults, read_defaults(files, eos))
        if processor.sight and (sight := read_sight(model.config, files)):
            lost += _differences("images", processor.sight.images, sight.images)
            lost += _differences("videos", processor.sight.videos, sight.videos)
    if lost:
        warnings.warn(f"a checkpoint has no place for this model's {', '.join(lost)}", stacklevel=4)
    return origin if files == origin.files else dataclasses.replace(origin, files=files)


def _with_template(files: Files, template: ChatTemplate | None) -> Files:
    stored = read_chat_template(files)
    if (stored and (stored.sources, stored.tokens)) == (template and (template.sources, template.tokens)):
        return files
    name = "tokenizer_config.json"
    settings = {**(template.tokens if template else {}), **parse_json(files.get(name, b"{}"), name)}
    settings.pop("chat_template", None)
    sources = dict(zip(TEMPLATE_FILES, (text.encode() for text in template.sources), strict=False)) if template else {}
    return _without(files, TEMPLATE_FILES) | sources | {name: json.dumps(settings, indent=2).encode()}


def _with_sight(files: Files, processor: Processor) -> Files:
    if (sight := processor.sight) is None or sight == read_sight(processor.config, files):
        return files
    return _without(files, MEDIA_FILES) | settings_files(sight.images, sight.videos)


def _differences(name: str, held: Any, stored: Any) -> list[str]:
    return [f"{name}.{key}" for key, value in vars(held).items() if value != getattr(stored, key)]


def _without(files: Mapping[str, bytes], names: tuple[str, ...]) -> Files:
    return {name: content for name, content in files.items() if name not in names}
