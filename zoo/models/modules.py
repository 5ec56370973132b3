"""From `params` to an ordinary Flax module and back, keeping whatever a user has changed in it."""

import dataclasses
import inspect
from collections.abc import Iterator
from typing import Any

import jax
from flax import nnx
from jax.sharding import NamedSharding

from zoo.configs.decoder import BlockConfig, MlpConfig, MoeConfig
from zoo.configs.model import ModelConfig
from zoo.errors import InputError
from zoo.layers.mixers.mixer import MIXERS
from zoo.layers.mlp import GatedMlp
from zoo.layers.moe import MixtureOfExperts
from zoo.layers.weights import Params, Path, Replacement, bind, nest, replacements_in
from zoo.models.offloaded import offloaded_experts
from zoo.models.tower import Tower
from zoo.models.weights import LanguageModel

UNSAVABLE = "whose code a checkpoint cannot hold; save `nnx.state(module)` with Orbax, and build the module again"
# The steps call the parts of these themselves.
_CONTAINERS = (), ("decoder",), ("decoder", "blocks")


def language_module(config: ModelConfig, params: Params) -> Any:
    """Of a model that was loaded with only its tower, that alone."""
    if "decoder" not in params:
        return with_partition_specs(bind(Tower, config.vision, params=params["tower"]))
    if offloaded_experts(params["decoder"]):
        raise InputError("offloaded experts are run by the host, and no Flax module can hold them; use quantize=")
    config = config if "tower" in params else dataclasses.replace(config, vision=None, media_tokens=None)
    return with_partition_specs(bind(LanguageModel, config, params=params))


def with_partition_specs(module: Any) -> Any:
    """Notes where each weight lies, for `nnx.get_partition_spec`."""
    for _, variable in nnx.to_flat_state(nnx.state(module)):
        if isinstance(sharding := getattr(variable.get_raw_value(), "sharding", None), NamedSharding):
            variable.set_metadata(out_sharding=tuple(sharding.spec))
    return module


def from_language_module(config: ModelConfig, module: Any) -> tuple[ModelConfig, Params]:
    """The config follows the module's layers, wherever it can describe them."""
    if isinstance(module, Tower):
        return config, {"tower": params_of(module, Tower(module.config))}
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


def params_of(module: nnx.Module, usual: nnx.Module, containers: tuple[Path, ...] = ()) -> Params:
    """The module's arrays, and a `Replacement` for each outermost part that is built otherwise than in `usual`."""
    module = nnx.clone(module)
    module.eval()  # A pure step could not keep what a dropout or a batch norm changes.
    if shared := next(iter(nnx.find_duplicates(module)), None):
        places = " and ".join(map(_dotted, shared))
        raise InputError(f"{places} are one object, and `params` cannot tie them; use nnx.clone for a copy")
    leaves: dict[Any, Any] = {path: held.get_raw_value() for path, held in nnx.to_flat_state(nnx.state(module))}
    if described := [path for path, leaf in leaves.items() if isinstance(leaf, jax.ShapeDtypeStruct)]:
        raise InputError(f"{_dotted(described[0])} has no values; build its layer with rngs=")
    for path, part in _changed_parts(module, usual, ()):
        if path in containers:
            raise InputError(f"{_dotted(path) or 'the module'} itself was changed; a model keeps changes to its parts")
        graph, _, rest = nnx.split(part, nnx.Param, ...)
        fixed = frozenset(own for own, _ in nnx.to_flat_state(rest))
        leaves |= {(*path, Replacement.KEY): Replacement(graph, type(part).__name__, fixed)}  # type: ignore[arg-type]
    return nest(leaves)


def _changed_parts(part: Any, usual: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if type(part) is not type(usual):
        yield path, part
        return
    (children, settings), (usual_children, usual_settings) = _contents(part), _contents(usual)
    is_changed = settings != usual_settings or children.keys() != usual_children.keys()
    inner = (
        []
        if is_changed
        else [c for key in children for c in _changed_parts(children[key], usual_children[key], (*path, key))]
    )
    # A list has numbers for keys, beside which JAX could not sort that of a replacement.
    is_in_list = any(isinstance(child, nnx.List) for _, child in inner)
    yield from [(path, part)] if is_changed or is_in_list else inner


def _contents(module: Any) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """Its submodules, and what else decides what it does: its settings, and the kinds of its variables."""
    items = dict(enumerate(module)) if isinstance(module, nnx.List) else vars(module)
    items = {key: item for key, item in items.items() if not str(key).startswith("_pytree_")}
    children = {key: item for key, item in items.items() if isinstance(item, nnx.Module)}
    rest = {key: item for key, item in items.items() if key not in children}
    return children, {key: isinstance(x, nnx.Param) if isinstance(x, nnx.Variable) else x for key, x in rest.items()}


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


def _dotted(path: Any) -> str:
    return ".".join(map(str, path))


def refuse_replacements(params: Params, reason: str) -> None:
    for path, replacement in replacements_in(params).items():
        raise InputError(f"{_dotted(path)} is a changed module ({replacement.name}), {reason}")
