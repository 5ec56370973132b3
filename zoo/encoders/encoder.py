"""What an encoder has to say about itself. Prefill, training, probing, the memory plan and saving follow from that."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from zoo.configs.model import EncoderConfig, ModelConfig
from zoo.errors import ConfigError
from zoo.inputs.preprocessor import Preprocessor
from zoo.inputs.prompt import Piece
from zoo.layers.weights import Layer, Params, bind
from zoo.models.probe import TOWER_VALUES, Probe, ProbeTap, Recorded, of_rows

# By block: what may replace its output, which is [tokens, ...] with the tokens in the prompt's order.
Watchers = Mapping[int, Callable[[jax.Array], jax.Array]]
# The module for each class of config.
ENCODERS: dict[type, type["Encoder"]] = {}


class Encoder(Layer):
    """Subclass it as `class Mine(Encoder, config=MyConfig, kind="mine")`, with an `__init__(config)`.

    The config is a frozen dataclass whose `out_width` is the decoder's width. It is the `vision` of a model's config.
    """

    kind: ClassVar[str]

    def __init_subclass__(cls, config: type | None = None, kind: str | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        if config is not None:
            cls.kind = kind or config.__name__
            ENCODERS[config] = cls

    def __call__(self, piece: Piece, watchers: Watchers | None = None) -> jax.Array:
        """Features [streams, tokens, out width], which may end in padding.

        The first stream takes the place of the embeddings, and stream i + 1 is added to the output of layer i.
        """
        raise NotImplementedError

    @staticmethod
    def preprocessor(config: ModelConfig) -> Preprocessor | None:
        """What makes its pieces, unless the model's family has one of its own."""
        return None

    @staticmethod
    def value_shapes(config: Any) -> dict[str, dict[int, tuple[int, ...]]]:
        """One token's shape, by block for "tower_hidden" and by layer for "deepstack_features"."""
        return {}

    @staticmethod
    def work_bytes(config: Any, pixels: int) -> int:
        """The memory that it works in, for a picture of this area."""
        return 0

    @staticmethod
    def alike(config: Any, pieces: Sequence[Piece]) -> list[Piece]:
        """The pieces in one shape, so that a training batch can stack them."""
        return list(pieces)


def encoder_class(config: EncoderConfig | None) -> Any:
    if type(config) not in ENCODERS:
        raise ConfigError(f"no encoder takes {config!r}; define one as `class Mine(zoo.Encoder, config=...)`")
    return ENCODERS[type(config)]


@functools.partial(jax.jit, static_argnums=0)
@jax.named_scope("tower")
def encode(config: EncoderConfig, params: Params, piece: Piece) -> jax.Array:
    """As `Encoder.__call__`."""
    return bind(encoder_class(config), config, params=params)(piece)


def tower_part(probe: Probe) -> Probe:
    return {key: site for key, site in probe.items() if key[0] in TOWER_VALUES}


@functools.partial(jax.jit, static_argnums=0)
def encode_probed(
    config: EncoderConfig, params: Params, piece: Piece, probe: Probe, starts: jax.Array, counts: jax.Array
) -> tuple[jax.Array, Recorded]:
    """As `encode`, for a piece of `counts[b]` tokens from position `starts[b]`. Other rows count 0."""
    row = counts.argmax()
    tap = ProbeTap(of_rows(probe, row[None]), starts[row, None], counts[row, None])

    def watch(block: int, x: jax.Array) -> jax.Array:
        return tap("tower_hidden", x[None], block)[0]

    watchers = {block: functools.partial(watch, block) for name, block in probe if name == "tower_hidden"}
    merged, *deep = bind(encoder_class(config), config, params=params)(piece, watchers)[:, None]
    streams = [tap("tower_features", merged), *(tap("deepstack_features", one, i) for i, one in enumerate(deep))]
    in_batch = jax.tree.map(lambda one: jnp.zeros_like(one, shape=(len(counts), *one.shape[1:])), tap.recorded)
    return jnp.concatenate(streams), jax.tree.map(lambda many, one: many.at[row].set(one[0]), in_batch, tap.recorded)
