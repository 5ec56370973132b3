"""A GGUF model, split or whole, and its tower. All is checked from the headers, before any file is fetched."""

import json
import re
import warnings
from collections.abc import Callable, Mapping
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from zoo.checkpoint.foreign import Foreign
from zoo.checkpoint.gguf import audio_cpp
from zoo.checkpoint.gguf.container import Container, Stored
from zoo.checkpoint.gguf.decoder import DECODERS, MODEL_TYPES
from zoo.checkpoint.gguf.files import Folder
from zoo.checkpoint.gguf.tower import MEDIA_TOKENS, PROJECTORS, Tower
from zoo.checkpoint.gguf.vocabulary import tokenizer_files
from zoo.checkpoint.reader import Download, Listing, Reader, Tensor
from zoo.configs import quantization
from zoo.configs.fields import Fields, parse_json
from zoo.errors import CheckpointError

# In an mmproj's name, the closest to the published weights first.
_PRECISIONS = ("bf16", "f32", "f16", "q8_0")
_NO_PART_OF_A_NAME = re.compile(rf"mmproj|model|gguf|{'|'.join(_PRECISIONS)}|[\W_]")
_LONGEST_LIST = 2**17


class GgufReader(Reader):
    def __init__(self, folder: Folder, name: str, *, text_only: bool) -> None:
        self.folder, self.containers = folder, [Container(folder, part) for part in folder.parts_of(name)]
        keys, stored = Fields(self.containers[0].keys, self.containers[0].name), _tensors_of(self.containers)
        if rotation := next((key for key in keys.values if "hadamard" in key), None):
            raise keys.error(rotation, "says that the weights are rotated, which is not implemented")
        if keys.get("general.architecture") == "clip":
            raise CheckpointError(f"{name} is a vision tower; give the language model's file, beside which it is found")
        keys.expect(**{"general.type": "model"})
        architecture = keys.choice("general.architecture", (*DECODERS, "audiocpp"))
        if architecture == "audiocpp":
            self._files = audio_cpp.embedded_files(own := _section(keys, "audiocpp."))
            config, tensors = (
                parse_json(self._files["config.json"], "config.json"),
                audio_cpp.backbone_tensors(own, stored),
            )
        else:
            self._files = tokenizer_files(keys)
            config, tensors = self._from_llama_cpp(architecture, keys, stored, text_only)
        self._tensors = {key: part for name, tensor in tensors.items() for key, part in tensor.tensors(name).items()}
        config.pop(quantization.KEY, None)
        config |= quantization.write_quantization(packed=True) if self._tensors.keys() != tensors.keys() else {}
        self._files["config.json"] = json.dumps(config, indent=2).encode()

    def files(self) -> Mapping[str, bytes]:
        return self._files

    def listing(self, *, will_read: bool) -> Listing:
        return {name: tensor.shape for name, tensor in self._tensors.items()}

    def tensors(self, wanted: Callable[[str], bool]) -> Mapping[str, Tensor]:
        self.folder.fetch([container.name for container in self.containers])
        for container in self.containers:
            container.open()
        return self._tensors

    def download(self) -> Download | None:
        return self.folder.pending([container.name for container in self.containers])

    def _from_llama_cpp(
        self, architecture: str, keys: Fields, stored: Mapping[str, Stored], text_only: bool
    ) -> tuple[dict[str, Any], dict[str, Foreign]]:
        own = _section(keys, f"{architecture}.")
        tower = None if text_only or architecture not in PROJECTORS else self._find_tower(PROJECTORS[architecture], own)
        decoder, (blind, seeing) = (
            DECODERS[architecture](own, stored, sees=tower is not None),
            MODEL_TYPES[architecture],
        )
        text = {key: value for key, value in decoder.config().items() if value is not None}
        if tower is None:
            return {"model_type": blind, **text}, dict(decoder.tensors())
        for name in ("preprocessor_config.json", "video_preprocessor_config.json"):
            settings = {
                key: value for key, value in tower.preprocessor().items() if "video" not in name or "image" in key
            }
            self._files[name] = json.dumps(settings).encode()
        tokens = keys.get("tokenizer.ggml.tokens", [])
        config = {"model_type": seeing, "tie_word_embeddings": text["tie_word_embeddings"]}
        config |= {key: tokens.index(token) for key, token in MEDIA_TOKENS.items() if token in tokens}
        config |= {"text_config": text, "vision_config": tower.config()}
        return config, dict(decoder.tensors()) | dict(tower.tensors())

    def _find_tower(self, projector: str, decoder: Fields) -> Tower | None:
        """An mmproj of the right kind and width. If several models have one here, its name has to tell."""
        suited: dict[str, Container] = {}
        for name in sorted(self.folder.towers_for(decoder.source), key=_precision):
            if _words(name) not in suited:
                keys = (container := Container(self.folder, name)).keys
                kind, width = keys.get("clip.projector_type"), keys.get("clip.vision.projection_dim")
                if (str(kind), str(width)) == (projector, str(decoder.integer("embedding_length"))):
                    suited[_words(name)] = container
        named = [words for words in suited if words in _words(decoder.source)]
        if not named and len(suited) > 1:
            raise CheckpointError(
                f'several mmproj files suit {decoder.source}; keep only its own beside it, or pass only="text"'
            )
        if not suited:
            if others := self.folder.towers_for(decoder.source):
                warnings.warn(f"{others[0]} is no tower for {decoder.source}, which loads without one", stacklevel=2)
            return None
        container = suited[max(named or suited, key=len)]
        self.containers.append(container)
        return Tower(projector, _section(Fields(container.keys, container.name), "clip.vision."), container.tensors)


def _tensors_of(parts: list[Container]) -> dict[str, Stored]:
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    keys = Fields(parts[0].keys, parts[0].name)
    if max(keys.integer("split.count", 1, minimum=0), 1) != len(parts):
        raise keys.error(
            "split.count", f"is {keys.get('split.count')}; keep the parts' names, as X-00001-of-00002.gguf"
        )
    keys.expect(**{"split.tensors.count": len(tensors)})
    return tensors


def _section(keys: Fields, prefix: str) -> Fields:
    """The keys with this prefix, as they would be in JSON. Only embedded files are longer lists than the limit."""

    def plain(value: Any) -> Any:
        if not isinstance(value, np.ndarray) or len(value) > _LONGEST_LIST or value.dtype == np.uint8:
            return value
        return [float(str(number)) for number in value] if value.dtype.kind == "f" else value.tolist()

    own = {key.removeprefix(prefix): plain(value) for key, value in keys.values.items() if key.startswith(prefix)}
    return Fields(own, keys.source, prefix)


def _words(file: str) -> str:
    return _NO_PART_OF_A_NAME.sub("", PurePosixPath(file).name.lower())


def _precision(file: str) -> int:
    return next((place for place, name in enumerate(_PRECISIONS) if name in file.lower()), len(_PRECISIONS))
