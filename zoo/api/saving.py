"""A model's weights and files as they are now, which `dataclasses.replace` may have made other than those loaded."""

import dataclasses
import functools
import json
import warnings
from collections.abc import Mapping
from typing import Any

import jax

from zoo.checkpoint.origin import Deferred, Origin
from zoo.checkpoint.source import MEDIA_FILES, TEMPLATE_FILES, TOKENIZER_FILES
from zoo.configs.fields import parse_json
from zoo.engine.settings import read_defaults, write_defaults
from zoo.families.registry import origin_with_config, published_origin, read_sight
from zoo.inputs.chat import ChatTemplate, read_chat_template
from zoo.inputs.processor import Processor
from zoo.layers.weights import Params, Path, Replacement, leaves_of, nest
from zoo.models.offloaded import OffloadedExperts
from zoo.models.placing import replicated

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
        lost = [
            f"defaults.{key}"
            for key, value in vars(read_defaults(files, eos)).items()
            if value != vars(model.defaults)[key]
        ]
        lost += ["media settings"] if processor.sight not in (None, read_sight(model.config, files)) else []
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
    return _without(files, MEDIA_FILES) | sight.files()


def _without(files: Mapping[str, bytes], names: tuple[str, ...]) -> Files:
    return {name: content for name, content in files.items() if name not in names}


def weight_layouts(model: Any) -> dict[Path, Any]:
    leaves = leaves_of(_with_offloaded(model.params, lambda experts: experts.layout))
    return {path: leaf for path, leaf in leaves if not isinstance(leaf, Replacement)}


def savable_params(model: Any) -> Params:
    def deferred(experts: OffloadedExperts) -> Params:
        return {name: Deferred(one, functools.partial(experts.bank, name)) for name, one in experts.layout.items()}

    if (mesh := model.mesh) is None:
        return _with_offloaded(model.params, deferred)

    def gathered(path: Path, leaf: Any) -> Deferred:
        unpadded = functools.partial(_unpadded, model, path)
        return Deferred(jax.eval_shape(unpadded, leaf), lambda: unpadded(jax.device_get(replicated(leaf, mesh))))

    return nest({path: gathered(path, leaf) for path, leaf in leaves_of(model.params)})


def _unpadded(model: Any, path: Path, leaf: Any) -> Any:
    """Without the empty experts that make a bank divide among the devices."""
    moe = model.config.decoder.routed_layers.get(int(path[2])) if path[4:-1] == ("experts",) else None
    return leaf[: moe.experts] if moe and not isinstance(leaf, Replacement) else leaf


def _with_offloaded(params: Params, change: Any) -> Params:
    def is_offloaded(node: Any) -> bool:
        return isinstance(node, OffloadedExperts)

    return jax.tree.map(lambda node: change(node) if is_offloaded(node) else node, params, is_leaf=is_offloaded)
