"""The named values of a model: which layers have each one, and its shape for one token."""

import dataclasses
import difflib
from collections.abc import Mapping

import jax.numpy as jnp
from jax.typing import DTypeLike

from zoo.configs.decoder import (
    AttentionConfig,
    BlockConfig,
    DeltaNetConfig,
    KdaConfig,
    LatentAttentionConfig,
    MoeConfig,
)
from zoo.configs.model import ModelConfig
from zoo.errors import InputError

Shape = tuple[int, ...]

MEANINGS = {
    "tower_hidden": "a tower block's output, for each of the token's patches",
    "tower_features": "what the tower puts in place of the token's embedding",
    "deepstack_features": "what the tower adds to the layer's output",
    "embeddings": "the first layer's input",
    "log_decay": "the logarithm of the share of the state that the token keeps",
    "beta": "how strongly the token writes to the state",
    "state": "the recurrent state after the token",
    "head_outputs": "each head's result, before the output projection",
    "mixer_output": "what the mixer adds to the residual stream",
    "router_logits": "the router's scores, before softmax or sigmoid and top-k",
    "expert_ids": "the chosen experts",
    "expert_weights": "their shares",
    "expert_load": "how many of the selected tokens chose each expert",
    "feed_forward_output": "what the feed-forward adds to the residual stream",
    "hidden": "the layer's output",
    "final_hidden": "the result of the final norm",
    "logits": "the head's output",
}
# These are worked out from the record of another value, so they cannot be edited.
SOURCES = {"expert_load": "expert_ids", "logits": "final_hidden"}
_WITHOUT_LAYERS = ("tower_features", "embeddings", "final_hidden", "logits")
_FLOAT32 = ("log_decay", "beta", "state", "router_logits", "expert_weights", "logits")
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
        return f"<{self.dtype.name} {shapes}{where}: {MEANINGS[self.name]}>"


def values_of(config: ModelConfig, dtype: DTypeLike) -> dict[str, Value]:
    """Those that this model has, in the order in which it computes them."""
    decoder, width = config.decoder, config.decoder.width
    shapes: dict[str, dict[int, Shape]] = {name: {} for name in MEANINGS}
    shapes |= {"embeddings": {0: (width,)}, "final_hidden": {0: (width,)}, "logits": {0: (decoder.head_rows,)}}
    for index, block in enumerate(decoder.blocks):
        for name, shape in _in_block(block, width).items():
            shapes[name][index] = shape
    if (tower := config.vision) is not None:
        shapes["tower_hidden"] = dict.fromkeys(range(tower.depth), (tower.patches_per_token, tower.width))
        shapes["tower_features"] = {0: (width,)}
        shapes["deepstack_features"] = dict.fromkeys(range(len(tower.deepstack_blocks)), (width,))
    types = dict.fromkeys(_FLOAT32, "float32") | dict.fromkeys(_INT32, "int32")
    return {name: Value(name, found, jnp.dtype(types.get(name, dtype))) for name, found in shapes.items() if found}


def check_name(name: object) -> None:
    if not isinstance(name, str) or name not in MEANINGS:
        close = difflib.get_close_matches(str(name), MEANINGS, n=1)
        hint = f"did you mean {close[0]}?" if close else f"the values are {', '.join(MEANINGS)}"
        raise InputError(f"there is no value called {name!r}; {hint}")


def _in_block(block: BlockConfig, width: int) -> dict[str, Shape]:
    shapes: dict[str, Shape] = dict.fromkeys(("mixer_output", "feed_forward_output", "hidden"), (width,))
    match block.mixer:
        case AttentionConfig(heads=heads, head_dim=dim) | LatentAttentionConfig(heads=heads, value_dim=dim):
            pass
        case DeltaNetConfig(value_heads=heads, key_dim=key_dim, value_dim=dim):
            shapes |= {"log_decay": (heads,), "beta": (heads,), "state": (heads, key_dim, dim)}
        case KdaConfig(heads=heads, head_dim=dim):
            shapes |= {"log_decay": (heads, dim), "beta": (heads,), "state": (heads, dim, dim)}
    shapes["head_outputs"] = heads, dim
    if isinstance(moe := block.feed_forward, MoeConfig):
        shapes |= dict.fromkeys(("router_logits", "expert_load"), (moe.experts,))
        shapes |= dict.fromkeys(("expert_ids", "expert_weights"), (moe.top_k,))
    return shapes
