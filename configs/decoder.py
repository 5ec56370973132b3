"""The one decoder: a stack of blocks, each a mixer and a feed-forward."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal, Protocol

from zoo.configs.added import added
from zoo.configs.rope import RopeConfig
from zoo.errors import ConfigError

# Each layer and each expert is described on the host before any tensor is looked at. Positions are int32.
MAX_LAYERS, MAX_EXPERTS, MAX_CONTEXT = 1024, 2**16, 2**31 - 1


@dataclass(frozen=True)
class NormConfig:
    """An RMS norm. A zero-centred one multiplies by 1 + weight."""

    eps: float = 1e-6
    zero_centered: bool = False


@dataclass(frozen=True)
class AttentionConfig:
    """Causal grouped-query attention. With a `window`, a token sees itself and the window - 1 before it.

    `scale` multiplies the scores, in place of 1 / sqrt(head_dim), and `rope` takes the place of the decoder's. With
    `keys_as_values`, one projection gives both. A layer that `borrows` has no keys or values: it reads those of the
    last layer before it that `lends` under the same name. Where it `looks_ahead`, a token also sees up to the position
    that its second axis names, which is the end of its picture.
    """

    heads: int
    kv_heads: int
    head_dim: int
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    gated: bool = False
    window: int | None = None
    scale: float | None = added(None)
    rope: RopeConfig | None = added(None)
    value_norm: bool = added(False)
    keys_as_values: bool = added(False)
    lends: str | None = added(None)
    borrows: str | None = added(None)
    looks_ahead: bool = added(False)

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
class KdaConfig:
    """A delta rule in which each key channel has its own log-decay, between `min_log_decay` and 0 for a token."""

    heads: int
    head_dim: int
    conv_kernel: int = 4
    min_log_decay: float = -5.0

    def __post_init__(self) -> None:
        if self.min_log_decay >= 0:
            raise ConfigError(f"the lower bound of the log-decay must be below 0, not {self.min_log_decay}")


@dataclass(frozen=True)
class LatentAttentionConfig:
    """Causal attention whose keys and values come from one latent for each token, with a gate on each head.

    A key is `plain_dim` channels of its own and `rope_dim` that all heads share. With a `query_rank`, queries pass
    through a latent too. `score_gain` multiplies the usual softmax scale.
    """

    heads: int
    latent_dim: int
    plain_dim: int
    rope_dim: int
    value_dim: int
    query_rank: int | None = None
    score_gain: float = 1.0

    @property
    def key_dim(self) -> int:
        return self.plain_dim + self.rope_dim


@dataclass(frozen=True)
class GatedConvConfig:
    """A causal depthwise convolution whose input and output are each multiplied by a gate."""

    channels: int
    kernel: int = 3
    bias: bool = False

    def __post_init__(self) -> None:
        if self.kernel < 2:
            raise ConfigError(f"a convolution needs at least 2 taps to mix tokens, not {self.kernel}")


GateActivation = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True)
class Gating:
    activation: GateActivation = "silu"
    limit: float | None = None


SWIGLU = Gating()


@dataclass(frozen=True)
class MlpConfig:
    """A gated feed-forward. A `limit` bounds both factors of its product: the gate after its activation."""

    width: int
    bias: bool = False
    limit: float | None = None
    activation: GateActivation = added("silu")

    @property
    def gating(self) -> Gating:
        return Gating(self.activation, self.limit)


@dataclass(frozen=True)
class GroupedRouting:
    """Sigmoid scores. Experts are chosen within the best `kept_groups`, and their weights multiplied by `scale`.

    `eps` is added to the sum that the weights are divided by.
    """

    groups: int
    kept_groups: int
    scale: float = 1.0
    eps: float | None = added(None)


@dataclass(frozen=True)
class MoeConfig:
    """Routed gated experts, and optionally a shared one, which is behind a sigmoid gate if `shared_gated`.

    Scores are a softmax unless the routing is `grouped`. `limit` is the routed experts', as in `MlpConfig`.
    With `own_norms`, it reads the residual stream itself: the router and both kinds of expert each have a norm before
    them, the two kinds have one after them, and each routed expert has a learnt factor.
    """

    experts: int
    top_k: int
    width: int
    normalize: bool = True
    shared: MlpConfig | None = None
    shared_gated: bool = True
    grouped: GroupedRouting | None = None
    limit: float | None = None
    activation: GateActivation = added("silu")
    own_norms: NormConfig | None = added(None)

    @property
    def gating(self) -> Gating:
        return Gating(self.activation, self.limit)

    def __post_init__(self) -> None:
        if self.top_k > self.experts:
            raise ConfigError(f"cannot choose {self.top_k} experts for each token out of {self.experts}")
        if self.grouped is None:
            return
        groups, kept = self.grouped.groups, self.grouped.kept_groups
        if self.experts % groups or self.experts < 2 * groups:
            raise ConfigError(f"{self.experts} experts do not form {groups} equal groups of at least 2")
        if kept > groups or self.top_k > kept * self.experts // groups:
            raise ConfigError(f"cannot choose {self.top_k} of {self.experts} experts from {kept} of {groups} groups")


class MixerConfig(Hashable, Protocol):
    """Any frozen dataclass that a `zoo.Mixer` takes."""


FeedForwardConfig = MlpConfig | MoeConfig


@dataclass(frozen=True)
class BlockConfig:
    """`branch_scale` multiplies what each of the two adds to the residual stream, after any `output_norms`.

    A layer with an `input_width` takes an input of its own, and one with a `learnt_scale` multiplies its whole output.
    """

    mixer: MixerConfig
    feed_forward: FeedForwardConfig
    branch_scale: float | None = added(None)
    output_norms: bool = added(False)
    input_width: int | None = added(None)
    learnt_scale: bool = added(False)


@dataclass(frozen=True)
class LayerInputsConfig:
    """A second embedding, with `width` channels for each layer. The `media_tokens` take the row of `blank_token`."""

    width: int
    vocab_size: int
    media_tokens: tuple[int, ...] = ()
    blank_token: int = 0


@dataclass(frozen=True)
class DecoderConfig:
    """A head with `head_token_ids` has one row for each of them, in that order, in place of the whole vocabulary.

    `embedding_scale` multiplies the first layer's input, and `token_scale` only the tokens' part of it. `logit_divisor`
    divides the head's output, and `logit_cap` bounds it by a tanh. A `headless` decoder gives hidden states alone; its
    `tied_head` is set, so that it has no weights for a head.
    """

    vocab_size: int
    width: int
    blocks: tuple[BlockConfig, ...]
    rope: RopeConfig
    context_length: int
    norm: NormConfig = NormConfig()
    tied_head: bool = False
    head_token_ids: tuple[int, ...] | None = field(default=None, repr=False)
    embedding_scale: float | None = added(None)
    logit_divisor: float | None = added(None)
    headless: bool = added(False)
    token_scale: float | None = added(None)
    logit_cap: float | None = added(None)
    layer_inputs: LayerInputsConfig | None = added(None)

    @property
    def embedding_width(self) -> int:
        """A token's embedding goes on, past `width`, with its channels for the layers' own inputs."""
        return self.width + (len(self.blocks) * self.layer_inputs.width if self.layer_inputs else 0)

    @property
    def looks_ahead(self) -> bool:
        return any(getattr(block.mixer, "looks_ahead", False) for block in self.blocks)

    @property
    def routed_layers(self) -> dict[int, MoeConfig]:
        """The feed-forward of each layer that has experts."""
        return {
            i: block.feed_forward for i, block in enumerate(self.blocks) if isinstance(block.feed_forward, MoeConfig)
        }

    @property
    def routed(self) -> list[MoeConfig]:
        return list(self.routed_layers.values())

    @property
    def mixers(self) -> tuple[MixerConfig, ...]:
        """One for each state in a cache."""
        return tuple(block.mixer for block in self.blocks)

    @property
    def head_rows(self) -> int:
        return self.vocab_size if self.head_token_ids is None else len(self.head_token_ids)

    def __post_init__(self) -> None:
        for what, count, limit in (
            ("layers", len(self.blocks), MAX_LAYERS),
            ("experts in all its layers (num_experts)", sum(moe.experts for moe in self.routed), MAX_EXPERTS),
            ("tokens of context", self.context_length, MAX_CONTEXT),
        ):
            if count > limit:
                raise ConfigError(f"the decoder has {count:,} {what}, above the limit of {limit:,}")
        if self.head_token_ids is not None:
            if self.tied_head:
                raise ConfigError("a head with head_token_ids cannot be tied to the embedding")
            if not self.head_token_ids or not all(0 <= token < self.vocab_size for token in self.head_token_ids):
                raise ConfigError(f"head_token_ids must be one or more ids from 0 to {self.vocab_size - 1}")
        lent: dict[str | None, tuple[int, int, int | None]] = {}
        for block in self.blocks:
            if block.input_width not in (None, self.layer_inputs and self.layer_inputs.width):
                raise ConfigError(f"a layer takes an input of {block.input_width} that layer_inputs does not give")
            if isinstance(mixer := block.mixer, AttentionConfig):
                if (dim := (mixer.rope or self.rope).dim) not in range(2, mixer.head_dim + 1, 2):
                    raise ConfigError(f"the rotary width {dim} must be even and at most head_dim, {mixer.head_dim}")
                lent[mixer.lends] = sizes = mixer.kv_heads, mixer.head_dim, mixer.window
                if mixer.borrows and (mixer.lends or lent.get(mixer.borrows) != sizes):
                    raise ConfigError(f"a layer borrows {mixer.borrows}, which no earlier one of its sizes lends")
            if isinstance(block.mixer, LatentAttentionConfig) and (
                self.rope.dim != block.mixer.rope_dim or self.rope.dim % 2
            ):
                raise ConfigError(
                    f"the rotary width {self.rope.dim} must be even and that of the shared key, {block.mixer.rope_dim}"
                )


@dataclass(frozen=True, kw_only=True)
class WithDraftHead(DecoderConfig):
    """As an engine runs a decoder that drafts with its multi-token head, whose one layer is `draft_block`."""

    draft_block: BlockConfig

    @property
    def mixers(self) -> tuple[MixerConfig, ...]:
        """The head also keeps the last token's hidden state, as a convolution of two taps keeps its last input."""
        return *super().mixers, self.draft_block.mixer, GatedConvConfig(self.width, 2)
