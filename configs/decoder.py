"""The one decoder: a stack of blocks, each a mixer and a feed-forward."""

from dataclasses import dataclass

from zoo.configs.rope import RopeConfig
from zoo.errors import ConfigError


@dataclass(frozen=True)
class NormConfig:
    """An RMS norm. A zero-centred one multiplies by 1 + weight."""

    eps: float = 1e-6
    zero_centered: bool = False


@dataclass(frozen=True)
class AttentionConfig:
    """Causal grouped-query attention. With a `window`, a token sees itself and the window - 1 before it."""

    heads: int
    kv_heads: int
    head_dim: int
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    gated: bool = False
    window: int | None = None

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ConfigError(f"{self.heads} attention heads cannot share {self.kv_heads} key/value heads evenly")


@dataclass(frozen=True)
class DeltaNetConfig:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_kernel: int = 4

    def __post_init__(self) -> None:
        if self.value_heads % self.key_heads:
            raise ConfigError(f"{self.value_heads} linear value heads cannot share {self.key_heads} key heads evenly")

    @property
    def conv_channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


@dataclass(frozen=True)
class MlpConfig:
    """A SwiGLU feed-forward."""

    width: int
    bias: bool = False


@dataclass(frozen=True)
class MoeConfig:
    """Routed SwiGLU experts, and optionally a shared one behind a sigmoid gate."""

    experts: int
    top_k: int
    width: int
    normalize: bool = True
    shared: MlpConfig | None = None

    def __post_init__(self) -> None:
        if self.top_k > self.experts:
            raise ConfigError(f"cannot choose {self.top_k} experts for each token out of {self.experts}")


MixerConfig = AttentionConfig | DeltaNetConfig
FeedForwardConfig = MlpConfig | MoeConfig


@dataclass(frozen=True)
class BlockConfig:
    mixer: MixerConfig
    feed_forward: FeedForwardConfig


@dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int
    width: int
    blocks: tuple[BlockConfig, ...]
    rope: RopeConfig
    context_length: int
    norm: NormConfig = NormConfig()
    tied_head: bool = False

    def __post_init__(self) -> None:
        for block in self.blocks:
            if isinstance(block.mixer, AttentionConfig) and self.rope.dim not in range(2, block.mixer.head_dim + 1, 2):
                raise ConfigError(
                    f"the rotary width {self.rope.dim} must be even and at most head_dim, {block.mixer.head_dim}"
                )
