"""Our side of a language model: one pass that keeps every layer's output, and reads each layer when its turn comes."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from PIL import Image

from zoo.api.model import Model
from zoo.api.opening import Opened
from zoo.checkpoint.read import WeightReader
from zoo.configs.model import ModelConfig
from zoo.errors import CapacityError, InputError
from zoo.inputs.audio import Audio
from zoo.inputs.batch import Inputs
from zoo.layers.weights import Params, nest
from zoo.probing.requests import Record
from zoo.verification import samples

_MOST_TOKENS, _TOKENS_WITH_LOGITS = 4096, 16
_BLOCKS = ("decoder", "blocks")
_OF_EVERY_PASS = ("embeddings", "expert_ids", "hidden", "final_hidden")
_OF_PICTURES = ("tower_hidden", "tower_features", "deepstack_features")


@dataclasses.dataclass(frozen=True, eq=False)
class Trace:
    """`prompt` is messages, text or token ids, as the checkpoint's files allow. `values` are those of `probe`."""

    config: ModelConfig
    prompt: Any
    image: Image.Image | None
    inputs: Inputs
    values: dict[str, Any]
    audio: Audio | None = None


class _BlocksOnDisk:
    """Stands in for the decoder's layers, which `forward` asks for one by one and does not keep."""

    def __init__(self, reader: WeightReader, advance: Callable[[], object]) -> None:
        self._reader, self._advance = reader, advance

    def __getitem__(self, index: int) -> Params:
        paths = [path for path in self._reader.table.weights if path[:3] == (*_BLOCKS, index)]
        layer = nest({path[3:]: jax.block_until_ready(self._reader.whole(path)) for path in paths})
        self._advance()
        return layer


def trace(opened: Opened, text: str | None, source: Any, recording: Any, advance: Callable[[], object]) -> Trace:
    """`advance` is called for each layer."""
    model = opened.model({})
    audio = samples.sound(recording) if recording is not None or model.processor.takes("audio") else None
    prompt, image = _prompt_for(model, text, source) if audio is None else (samples.hearing(text), source)
    # The reference reads a control token in the text as that token.
    inputs = model.prepare(prompt, images=image, audios=audio, control_tokens=True)
    if (length := inputs.token_ids.shape[1]) > _MOST_TOKENS:
        raise CapacityError(f"verify takes a prompt of at most {_MOST_TOKENS} tokens, not {length}")

    reader = WeightReader(opened.placement.table, opened.origin.tensors, model.dtype)
    params = nest({path: reader.whole(path) for path in reader.table.weights if path[:2] != _BLOCKS})
    params["decoder"]["blocks"] = _BlocksOnDisk(reader, advance)
    names = [name for name in _OF_EVERY_PASS + _OF_PICTURES * (image is not None) if name in model.named_values]
    values = model.probe_fn(params, inputs, [*names, Record("logits", positions=slice(-_TOKENS_WITH_LOGITS, None))])
    return Trace(model.config, prompt, image, inputs, jax.device_get(values), audio)


def _prompt_for(model: Model, text: str | None, source: Any) -> tuple[Any, Image.Image | None]:
    config, tokens = model.config, model.config.media_tokens
    if config.vision is None and source is not None:
        raise InputError(f"an image was given, but this {config.family} model has no vision tower")
    image = None if config.vision is None else samples.picture(source)
    if model.tokenizer is not None and model.processor.template is not None:
        return samples.conversation(text, with_image=image is not None), image
    if model.tokenizer is not None and image is None:
        return samples.plain_text(text), None
    if text is None:
        ids = samples.token_ids(config.decoder.vocab_size)
    elif model.tokenizer is not None:
        ids = np.array(model.tokenizer.encode(text), int)
    else:
        raise InputError("a prompt was given, but this model has no tokenizer (tokenizer.json)")
    if image is None or tokens is None:
        return ids, None
    return np.append(
        tokens.placeholders["image"],
        ids[~np.isin(ids, [token for token in vars(tokens).values() if token is not None])],
    ), image
