"""A language model as one module, whose attributes are the keys of `params`, and the way there and back."""

import dataclasses
import inspect
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh

from zoo.configs.decoder import BlockConfig, DecoderConfig, MlpConfig, MoeConfig
from zoo.configs.model import OWN_FAMILY, ModelConfig
from zoo.configs.quantization import INT8, MIXED4, Format
from zoo.encoders.encoder import Encoder, encoder_class
from zoo.errors import InputError
from zoo.layers.fitted import mixed_format
from zoo.layers.mixers.mixer import MIXERS
from zoo.layers.mlp import GatedMlp
from zoo.layers.modules import params_of, with_partition_specs
from zoo.layers.moe import MixtureOfExperts
from zoo.layers.quantized import quantize
from zoo.layers.weights import Initializer, Layer, Params, Path, Weight, bind, draw_weights, nest, shape_of, weights_of
from zoo.models.decoder import Decoder, with_features
from zoo.models.offloaded import offloaded_experts
from zoo.models.placing import distribute, split_axis


class LanguageModel(Layer):
    def __init__(self, config: ModelConfig) -> None:
        self.decoder = Decoder(config.decoder)
        self.tower = encoder_class(config.vision)(config.vision) if config.vision else None

    def __call__(self, inputs: Any, valid: Any = None) -> jax.Array:
        """`Inputs`, or token ids [batch, length] with a mask of the real ones -> float32 logits for each."""
        if not hasattr(inputs, "token_ids"):
            return self.decoder(inputs, valid)
        streams = [self.decoder.embed(jnp.asarray(inputs.token_ids))]
        for patches, *place in inputs.pictures:
            if self.tower is None:
                raise InputError("these inputs have pictures, but this module has no vision tower")
            streams = with_features(streams, self.tower(patches), *place)
        positions, valid = jnp.asarray(inputs.positions), jnp.asarray(inputs.valid)
        return self.decoder.logits(self.decoder.hidden(streams[0], positions, valid, streams[1:]))


def quantized_formats(weights: Mapping[Path, Weight], target: Format | None) -> dict[Path, Format]:
    """The format of each weight that `quantize=` changes: the decoder's matrices, but for its routers and gates.

    The target goes to the bulk, which is the experts if there are any and else the layers. The rest gets int8.
    """
    if target is None:
        return {}
    matrices = [p for p, w in weights.items() if p[0] == "decoder" and w.quantizable and shape_of(w)[-2] > 1]
    routed = any("experts" in path for path in matrices)
    if target == MIXED4:
        return {path: mixed_format(path, routed) for path in matrices}
    return {path: target if ("experts" if routed else "blocks") in path else INT8 for path in matrices}


def random_params(config: ModelConfig, seed: int, dtype: jnp.dtype, target: Format | None, mesh: Mesh | None) -> Params:
    """The same values on any mesh. A device has at most one weight whole and in full precision."""
    module, made = LanguageModel(config), {}
    weights = weights_of(module)
    if config.family == OWN_FAMILY:
        scale_for_training(config.decoder, weights)
    formats = quantized_formats(weights, target)
    for path, drawn in draw_weights(module, jax.random.key(seed), dtype):
        leaf: Any = jax.block_until_ready(quantize(drawn, formats[path], dtype)) if path in formats else drawn
        made[path] = leaf if mesh is None else distribute(mesh, split_axis(path, weights[path]), leaf)
    return nest(made)


@dataclasses.dataclass(frozen=True)
class _Scaled:
    init: Initializer
    factor: float

    def __call__(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return self.factor * self.init(key, shape)


def scale_for_training(config: DecoderConfig, weights: Mapping[Path, Weight]) -> None:
    """Changes the initialisers of a model's described weights."""
    for path, described in weights.items():
        if (factor := _factor(config, path)) != 1:
            described.set_metadata(init=_Scaled(described.init, factor))


def _factor(config: DecoderConfig, path: Path) -> float:
    if path[:2] == ("decoder", "blocks") and path[-1] != "bias" and {"out", "down"} & set(path):
        return (2 * len(config.blocks)) ** -0.5
    # A tied embedding is the head too, and at unit variance would make its logits huge.
    return math.sqrt(config.width) if path[:2] == ("decoder", "embedding") and not config.tied_head else 1


# The steps call the parts of these themselves.
_CONTAINERS = (), ("decoder",), ("decoder", "blocks")


def language_module(config: ModelConfig, params: Params) -> Any:
    """Of a model that was loaded with only its tower, that alone."""
    if "decoder" not in params:
        return with_partition_specs(bind(encoder_class(config.vision), config.vision, params=params["tower"]))
    if offloaded_experts(params["decoder"]):
        raise InputError("offloaded experts are run by the host, and no Flax module can hold them; use quantize=")
    config = config if "tower" in params else dataclasses.replace(config, vision=None, media_tokens=None)
    return with_partition_specs(bind(LanguageModel, config, params=params))


def from_language_module(config: ModelConfig, module: Any) -> tuple[ModelConfig, Params]:
    """The config follows the module's layers, wherever it can describe them."""
    if isinstance(module, Encoder):
        return config, {"tower": params_of(module, encoder_class(config.vision)(config.vision))}
    if not isinstance(module, LanguageModel):
        raise InputError(f"with_module takes what model.module() gave, not a {type(module).__name__}")
    module, own = nnx.clone(module), config.decoder.blocks
    blocks = []
    for index, block in enumerate(module.decoder.blocks):
        for name, part in ((f"blocks[{index}]", block), (f"blocks[{index}].mixer", getattr(block, "mixer", block))):
            _check_takes_state(name, part)
        blocks.append(_config_of(block, own[min(index, len(own) - 1)]))
        if isinstance(getattr(block, "config", None), BlockConfig):
            block.config = blocks[-1]
    changes = {"blocks": tuple(blocks), "tied_head": module.decoder.head is None}
    module.decoder.config = dataclasses.replace(module.decoder.config, **changes)  # type: ignore[arg-type]
    config = dataclasses.replace(config, decoder=module.decoder.config)
    usual = config if module.tower else dataclasses.replace(config, vision=None, media_tokens=None)
    return config, params_of(module, LanguageModel(usual), _CONTAINERS)


def _config_of(block: Any, earlier: BlockConfig) -> BlockConfig:
    """A user's module has the state of the mixer that it stands for, and no routed experts that we know of."""
    config = own if isinstance(own := getattr(block, "config", None), BlockConfig) else earlier
    if type(mixer := getattr(getattr(block, "mixer", None), "config", None)) in MIXERS:
        config = dataclasses.replace(config, mixer=mixer)
    if isinstance(feed_forward := getattr(block, "feed_forward", None), GatedMlp | MixtureOfExperts):
        return dataclasses.replace(config, feed_forward=feed_forward.config)
    if isinstance(config.feed_forward, MoeConfig):
        return dataclasses.replace(config, feed_forward=MlpConfig(config.feed_forward.width))
    return config


def _check_takes_state(name: str, module: Any) -> None:
    parameters = inspect.signature(module.__call__).parameters
    if not (len(parameters) >= 4 and "state" in parameters) and "args" not in parameters:
        raise InputError(
            f"decoder.{name} is a {type(module).__name__}, which cannot be called with (x, span, state, tap), "
            "so it could not decode from a cache; see zoo.Mixer"
        )
