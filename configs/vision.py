"""The vision tower: a transformer over patches, whose output is merged into decoder-sized tokens."""

from dataclasses import dataclass
from typing import Literal

from zoo.configs.added import added
from zoo.configs.decoder import MAX_LAYERS, GateActivation
from zoo.errors import ConfigError

Activation = Literal["gelu", "gelu_tanh", "silu"]
# Pictures are padded to whole windows.
MAX_WINDOW = 256
MAX_TILE = 4096


@dataclass(frozen=True)
class VisionConfig:
    """`position_table` is the side of a square table of learnt positions, resampled to each picture.

    With a `window` (its side, in patches), only `full_attention_blocks` see the whole picture.
    After each of `deepstack_blocks`, an extra merger makes features that are added to an early decoder layer.
    `positions_per_second` is the pace of the time axis in families that give video no written timestamps.
    `merger_width` is the hidden width of a merger's MLP, if that is not the width of its input.

    A table is resampled with its "corners" on the picture's, at its cells' "centres", or so and "antialiased"; or it
    is two tables, one for each of the "axes". With `rope_halves`, each axis turns one half of a head, within itself.
    `clipped` projections have stored bounds on their inputs and outputs. `merger` is "mlp", with a norm over the
    "patches" or the "joined" token or "none"; or "gated"; or "pooled", perhaps with statistics to `standardize` by.
    """

    depth: int
    width: int
    heads: int
    mlp_width: int
    out_width: int
    patch_size: int = 16
    temporal_patch_size: int = 2
    merge_size: int = 2
    norm: Literal["layer", "rms"] = "layer"
    activation: Activation = "gelu_tanh"
    gated_mlp: bool = False
    patch_bias: bool = True
    position_table: int | None = 48
    rope_theta: float = 10_000.0
    window: int | None = None
    full_attention_blocks: tuple[int, ...] = ()
    deepstack_blocks: tuple[int, ...] = ()
    positions_per_second: float | None = None
    merger_width: int | None = None
    resampling: Literal["corners", "centres", "antialiased", "axes"] = added("corners")
    rope_halves: bool = added(False)
    eps: float = added(1e-6)
    bias: bool = added(True)
    clipped: bool = added(False)
    qk_norm: bool = added(False)
    value_norm: bool = added(False)
    attention_scale: float | None = added(None)
    gate_activation: GateActivation = added("silu")
    output_norms: bool = added(False)
    last_norm: bool = added(False)
    merger: Literal["mlp", "gated", "pooled"] = added("mlp")
    merger_norm: Literal["patches", "joined", "none"] = added("patches")
    merger_eps: float = added(1e-6)
    merger_bias: bool = added(True)
    standardize: bool = added(False)

    def __post_init__(self) -> None:
        if (depth := max(self.depth, len(self.deepstack_blocks))) > MAX_LAYERS:
            raise ConfigError(f"the tower has {depth:,} blocks (depth) or mergers, above the limit of {MAX_LAYERS:,}")
        if self.window is not None and self.window > MAX_WINDOW:
            raise ConfigError(
                f"the tower's window (window_size) is {self.window:,} patches, above the limit of {MAX_WINDOW}"
            )
        # Rotation turns pairs of channels, along two axes.
        if self.width % ((4 if self.rope_theta else 1) * self.heads):
            times = "4 times " if self.rope_theta else ""
            raise ConfigError(f"the tower's width {self.width} must be a multiple of {times}its {self.heads} heads")
        for block in self.full_attention_blocks + self.deepstack_blocks:
            if block >= self.depth:
                raise ConfigError(f"the tower has {self.depth} blocks, but its config names block {block}")

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    @property
    def patches_per_token(self) -> int:
        return self.merge_size**2

    @property
    def merged_width(self) -> int:
        return self.width * self.patches_per_token


@dataclass(frozen=True)
class TiledVisionConfig:
    """A tower over square tiles of `tile_size` pixels, with a learnt position for each patch and no rotation.

    One matrix joins each square of `merge_size` patches a side into a token.
    """

    depth: int
    width: int
    heads: int
    mlp_width: int
    out_width: int
    patch_size: int = 16
    tile_size: int = 512
    merge_size: int = 4
    activation: Activation = "gelu_tanh"

    def __post_init__(self) -> None:
        if self.tile_size % (side := self.patch_size * self.merge_size) or self.tile_size > MAX_TILE:
            raise ConfigError(
                f"a tile (image_size) must be a multiple of {side} up to {MAX_TILE}, not {self.tile_size}"
            )
        _ = self.blocks

    @property
    def blocks(self) -> VisionConfig:
        """As the blocks, which are those of the other tower, take it."""
        sizes = self.depth, self.width, self.heads, self.mlp_width, self.out_width, self.patch_size
        return VisionConfig(
            *sizes, temporal_patch_size=1, activation=self.activation, position_table=None, rope_theta=0
        )

    @property
    def patches_a_side(self) -> int:
        return self.tile_size // self.patch_size

    @property
    def tokens(self) -> int:
        """Of one tile."""
        return (self.patches_a_side // self.merge_size) ** 2
