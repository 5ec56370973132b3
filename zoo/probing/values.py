"""The named values of a model: which layers have each one, and its shape for one token."""

import dataclasses
import difflib
import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from zoo.configs.decoder import AttentionConfig, BlockConfig, MixerConfig, MoeConfig, NormConfig
from zoo.configs.model import ModelConfig
from zoo.configs.rope import RopeConfig
from zoo.encoders.encoder import encoder_class
from zoo.errors import ConfigError, InputError
from zoo.layers.kernels.dispatch import use_kernels
from zoo.layers.mixers.mixer import MIXERS, declared, mixer_class
from zoo.layers.span import Span
from zoo.layers.taps import Recurrence, Tap
from zoo.layers.weights import bind, dtype_of, nest, shape_of, weights_of

Shape = tuple[int, ...]

# The mixers add their own.
_MEANINGS = {
    "tower_hidden": "a tower block's output, for each of the token's patches",
    "tower_features": "what the tower puts in place of the token's embedding",
    "deepstack_features": "what the tower adds to the layer's output",
    "embeddings": "the first layer's input",
    "mixer_output": "what the mixer adds to the residual stream",
    "router_logits": "the router's scores, before softmax or sigmoid and top-k",
    "expert_ids": "the chosen experts",
    "expert_weights": "their shares",
    "expert_load": "how many of the selected tokens chose each expert",
    "expert_neurons": "the gated activations of each chosen expert",
    "neurons": "the gated activations of a dense feed-forward, or of the shared expert",
    "feed_forward_output": "what the feed-forward adds to the residual stream",
    "hidden": "the layer's output",
    "final_hidden": "the result of the final norm",
    "logits": "the head's output",
}
# These are worked out from the record of another value, so they cannot be edited.
SOURCES = {"expert_load": "expert_ids", "logits": "final_hidden"}
# Its last axis has an entry for each position.
PATTERN = "attention"
_WITHOUT_LAYERS = ("tower_features", "embeddings", "final_hidden", "logits")
_FLOAT32 = ("router_logits", "expert_weights", "logits")
_INT32 = ("expert_ids", "expert_load")


@dataclasses.dataclass(frozen=True, repr=False)
class Value:
    """`shapes` has one token's shape in each layer that has the value. One that is not `layered` lies under 0."""

    name: str
    shapes: Mapping[int, Shape]
    dtype: jnp.dtype

    @property
    def layered(self) -> bool:
        return self.name not in _WITHOUT_LAYERS

    @property
    def layers(self) -> tuple[int, ...]:
        return tuple(self.shapes) if self.layered else ()

    def __repr__(self) -> str:
        shapes = " or ".join(str(list(shape)) for shape in dict.fromkeys(self.shapes.values()))
        where = f" in layers {list(self.layers)}" if self.layered else ""
        return f"<{self.dtype.name} {shapes}{where}: {meanings()[self.name]}>"


def values_of(config: ModelConfig, dtype: DTypeLike, length: int | None = None) -> dict[str, Value]:
    """Those that this model has, in the order in which it computes them. `PATTERN` needs a whole text's `length`."""
    decoder, width = config.decoder, config.decoder.width
    shapes: dict[str, dict[int, Shape]] = {name: {} for name in meanings()}
    types: dict[str, DTypeLike] = {**dict.fromkeys(_FLOAT32, "float32"), **dict.fromkeys(_INT32, "int32")}
    shapes |= {"embeddings": {0: (width,)}, "final_hidden": {0: (width,)}, "logits": {0: (decoder.head_rows,)}}
    for index, block in enumerate(decoder.blocks):
        for name, shape in _in_block(block, width).items():
            shapes[name][index] = shape
        for name, shown in _shown_by(block.mixer, width, decoder.norm, decoder.rope, jnp.dtype(dtype)).items():
            shapes[name][index], types[name] = shown.shape, shown.dtype
    shapes[PATTERN] = {index: (heads, length) for index, (heads, _) in shapes[PATTERN].items()} if length else {}
    if (tower := config.vision) is not None:
        shapes |= {"tower_features": {0: (width,)}, **encoder_class(tower).value_shapes(tower)}
    return {name: Value(name, found, jnp.dtype(types.get(name, dtype))) for name, found in shapes.items() if found}


def meanings() -> dict[str, str]:
    """Of every value that any model may have, in the order in which they are computed."""
    own = list(_MEANINGS.items())
    middle = list(_MEANINGS).index("mixer_output")
    mixers = sorted(MIXERS.values(), key=lambda mixer: -len(declared(mixer, "named_values")))
    return dict([*own[:middle], *(pair for m in mixers for pair in declared(m, "named_values").items()), *own[middle:]])


def check_name(name: object) -> None:
    if not isinstance(name, str) or name not in meanings():
        close = difflib.get_close_matches(str(name), meanings(), n=1)
        hint = f"did you mean {close[0]}?" if close else f"the values are {', '.join(meanings())}"
        raise InputError(f"there is no value called {name!r}; {hint}")


class _ShapeTap(Tap):
    def __init__(self) -> None:
        self.shown: dict[str, jax.ShapeDtypeStruct] = {}

    def __call__(self, name: str, value: jax.Array) -> jax.Array:
        self.shown[name] = jax.ShapeDtypeStruct(value.shape[2:], value.dtype)
        return value

    def recurrence(self, name: str, rule: Recurrence) -> Recurrence:
        return lambda *arguments: rule(*arguments[:-1], self(name, arguments[-1][:, None])[:, 0])

    def watches(self, *names: str) -> bool:
        return True


@functools.lru_cache(maxsize=256)
def _shown_by(
    mixer: MixerConfig, width: int, norm: NormConfig, rope: RopeConfig, dtype: jnp.dtype
) -> dict[str, jax.ShapeDtypeStruct]:
    """One token's part of each value that the mixer taps, from a trace that computes nothing."""
    if isinstance(mixer, AttentionConfig) and mixer.borrows:
        shown = _shown_by(dataclasses.replace(mixer, borrows=None), width, norm, rope, dtype)
        return {name: value for name, value in shown.items() if name not in ("keys", "values")}
    build, tap = mixer_class(mixer), _ShapeTap()

    def run() -> None:
        described = weights_of(build(mixer, width, norm)).items()
        params = nest({path: jnp.zeros(shape_of(weight), dtype_of(weight, dtype)) for path, weight in described})
        x = jnp.zeros((1, 1, width), dtype)
        bind(build, mixer, width, norm, params=params)(x, Span.of(x, rope), None, tap)

    with use_kernels(False):
        jax.eval_shape(run)
    if unlisted := sorted(tap.shown.keys() - meanings().keys()):
        raise ConfigError(f"{build.__name__} taps {unlisted[0]}, which its named_values do not list")
    return tap.shown


def _in_block(block: BlockConfig, width: int) -> dict[str, Shape]:
    shapes: dict[str, Shape] = dict.fromkeys(("mixer_output", "feed_forward_output", "hidden"), (width,))
    if isinstance(moe := block.feed_forward, MoeConfig):
        shapes |= dict.fromkeys(("router_logits", "expert_load"), (moe.experts,))
        shapes |= dict.fromkeys(("expert_ids", "expert_weights"), (moe.top_k,))
        shapes["expert_neurons"] = moe.top_k, moe.width
    if mlp := moe.shared if isinstance(moe, MoeConfig) else moe:
        shapes["neurons"] = (mlp.width,)
    return shapes
