"""A transformers model that holds only a few of its layers at a time."""

import copy
import functools
import gc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import accelerate
import torch
import transformers

from zoo.errors import NoReferenceError

# Each load goes through the whole index, so small layers are loaded together.
BYTES_AT_ONCE = 2**31
# Left to itself, transformers may fetch kernels from the hub, or take the name of one from config.json.
_OWN_CODE = {"trust_remote_code": False, "attn_implementation": "eager", "experts_implementation": "eager"}


class Streamed:
    """`model` computes in float32 on the CPU. Its weights come from `from_pretrained`, asked for a part each time."""

    def __init__(self, folder: Path, *, sees: bool, hears: bool = False, advance: Callable[[], object]) -> None:
        self._folder, self._advance = folder, advance
        self._auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
        self._auto = transformers.AutoModelForMultimodalLM if hears else self._auto
        self._config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if fp8 := getattr(self._config, "quantization_config", None):
            # Its FP8 kernels would round the activations too.
            fp8["dequantize"] = True
        with accelerate.init_empty_weights(include_buffers=False):
            self.model = self._auto.from_config(copy.deepcopy(self._config), dtype=torch.float32, **_OWN_CODE).eval()
        self.decoder = self.model.get_decoder()
        homes = {module: f"{name}." for name, module in self.model.named_modules()}
        self._names = [[homes[layer] + name for name in layer.state_dict()] for layer in self.decoder.layers]
        inside = {name for names in self._names for name in names}
        outside = [name for name in self.model.state_dict() if name not in inside]
        self._waiting = self._load(outside + self._names_from(0))
        self.model.load_state_dict({name: self._waiting.pop(name) for name in outside}, strict=False, assign=True)
        for index, layer in enumerate(self.decoder.layers):
            layer.register_forward_pre_hook(functools.partial(self._fill, index))
            layer.register_forward_hook(self._empty)

    def _names_from(self, first: int) -> list[str]:
        """The weights of this layer, and of as many after it as may be held."""
        names: list[str] = []
        size = 0
        for layer, own in zip(self.decoder.layers[first:], self._names[first:], strict=True):
            size += sum(weight.nbytes for weight in layer.parameters())
            if size > BYTES_AT_ONCE and names:
                break
            names += own
        return names

    def _load(self, names: list[str]) -> dict[str, torch.Tensor]:
        # A model refers to itself, so the last part would otherwise linger.
        gc.collect()
        loaded, found = self._auto.from_pretrained(
            self._folder,
            config=copy.deepcopy(self._config),
            dtype=torch.float32,
            device_map=dict.fromkeys(self.model.state_dict(), "meta") | dict.fromkeys(names, "cpu"),
            use_safetensors=True,
            use_kernels=False,
            output_loading_info=True,
            **_OWN_CODE,
        )
        if missing := sorted(found["missing_keys"]):
            raise NoReferenceError(f"transformers finds no tensor in this checkpoint for its weight {missing[0]}")
        weights = loaded.state_dict()
        return {name: weights[name] for name in names}

    def _fill(self, index: int, layer: Any, _: Any) -> None:
        names = self._names[index]
        self._waiting = self._waiting or self._load(self._names_from(index))
        layer.load_state_dict(dict(zip(layer.state_dict(), map(self._waiting.pop, names), strict=True)), assign=True)

    def _empty(self, layer: Any, *_: Any) -> None:
        layer.to("meta")
        self._advance()
