"""What a mixer has to say about itself. The cache, probing, sharding, the memory plan and saving follow from that."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax
from jax.typing import DTypeLike

from zoo.configs.decoder import MixerConfig
from zoo.errors import ConfigError
from zoo.layers.span import Span
from zoo.layers.taps import NO_TAP, Tap
from zoo.layers.weights import Layer

# Any pytree of arrays that begin with the batch axis.
State = Any
# The module for each class of config.
MIXERS: dict[type, Any] = {}


class Lending(NamedTuple):
    """In place of its state, from a mixer whose config `lends`. Later ones find `loan` in `span.borrowed`."""

    state: State | None
    loan: Any


class Mixer(Layer):
    """Subclass it as `class Mine(Mixer, config=MyConfig, kind="mine")`, with an `__init__(config, width, norm)`.

    The config is a frozen dataclass, and `kind` names it in a saved model. A constructor that makes Flax's own layers
    takes `rngs` too.
    """

    kind: ClassVar[str]
    # The values that it shows its tap, each with what it means.
    named_values: ClassVar[Mapping[str, str]] = {}
    # Whether it keeps apart the texts that `span.firsts` marks.
    packs: ClassVar[bool] = False

    def __init_subclass__(cls, config: type | None = None, kind: str | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        if config is not None:
            cls.kind = kind or config.__name__
            MIXERS[config] = cls

    def __call__(self, x: jax.Array, span: Span, state: State | None, tap: Tap = NO_TAP) -> tuple[jax.Array, State]:
        """[batch, length, width] -> the same, and the state after the real tokens. None is the state before any.

        Each row's padding follows its real tokens, and must leave the state alone.
        """
        raise NotImplementedError

    @staticmethod
    def empty_state(config: Any, batch: int, capacity: int, dtype: DTypeLike) -> State:
        """An array either has one axis of `capacity`, with a slot for each token, or is the same for any capacity.

        An axis may also stop growing at some size, as a window's does. Until that is full, token i lies in slot i.
        """
        raise NotImplementedError

    @staticmethod
    def head_axes(config: Any) -> tuple[int, State]:
        """How many ways a mesh may split its heads, and in a pytree like the state's, where each array has them."""
        return 1, None

    @staticmethod
    def work_bytes(config: Any, tokens: int, capacity: int, dtype: DTypeLike) -> int:
        """The memory that a pass works in, beyond a few copies of what its projections give."""
        return 0


def mixer_class(config: MixerConfig) -> Any:
    if type(config) not in MIXERS:
        raise ConfigError(f"no mixer takes {config!r}; define one as `class Mine(zoo.Mixer, config=...)`")
    return MIXERS[type(config)]


def declared(mixer: Any, name: str) -> Any:
    """A class that was put in `MIXERS` by hand need not derive from `Mixer`, and still gets its defaults."""
    return getattr(mixer, name, getattr(Mixer, name, mixer.__name__))
