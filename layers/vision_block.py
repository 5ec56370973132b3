"""The layers of a vision tower."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from zoo.configs.decoder import MlpConfig, NormConfig
from zoo.configs.vision import VisionConfig
from zoo.layers.attend import attend, score_bytes
from zoo.layers.linear import Linear, clipped_linear, contract
from zoo.layers.mlp import GatedMlp, Mlp
from zoo.layers.norms import LayerNorm, RmsNorm, through, unit_rms
from zoo.layers.rope import Rotation
from zoo.layers.span import real_first
from zoo.layers.weights import Layer, weight

# Queries, keys and values [patches, heads, dim] -> [patches, heads, dim]. It decides who sees whom.
PatchAttention = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


def tower_norm(config: VisionConfig, width: int, eps: float | None = None) -> LayerNorm | RmsNorm:
    eps = eps or config.eps
    return LayerNorm(width, eps) if config.norm == "layer" else RmsNorm(width, NormConfig(eps))


class PositionTable(Layer):
    """Learnt positions: a square table that is resampled bilinearly, or one for the columns and one for the rows."""

    def __init__(self, side: int, width: int, resampling: str = "corners") -> None:
        self.side, self.resampling = side, resampling
        self.weight = weight(((2 if resampling == "axes" else side) * side, width), (None, "embed"))

    def __call__(self, coordinates: jax.Array, grid: jax.Array) -> jax.Array:
        """Each patch's (row, column) [patches, 2] in a grid of [2] -> float32 [patches, width]."""
        table = self.weight[...]
        if self.resampling == "axes":
            return table[coordinates[:, 1]].astype(jnp.float32) + table[self.side + coordinates[:, 0]]
        if self.resampling == "corners":
            return self._between_corners(coordinates, grid)
        step = self.side / grid
        distances = jnp.abs(((coordinates + 0.5) * step - 0.5)[..., None] - jnp.arange(self.side))
        shares = jnp.maximum(
            1 - distances / (jnp.maximum(step, 1)[:, None] if self.resampling == "antialiased" else 1), 0
        )
        rows, columns = jnp.unstack(shares / shares.sum(axis=-1, keepdims=True), axis=1)
        return contract("pc,cw->pw", (rows[:, :, None] * columns[:, None]).reshape(len(rows), -1), table)

    def _between_corners(self, coordinates: jax.Array, grid: jax.Array) -> jax.Array:
        steps = jnp.maximum(grid - 1, 1)
        before, remainder = jnp.divmod(coordinates * (self.side - 1), steps)
        corners = ((before, 1 - remainder / steps), (jnp.minimum(before + 1, self.side - 1), remainder / steps))
        terms = [
            self.weight[...][rows[:, 0] * self.side + columns[:, 1]] * (row_shares[:, :1] * column_shares[:, 1:])
            for rows, row_shares in corners
            for columns, column_shares in corners
        ]
        return sum(terms[1:], terms[0])


class VisionBlock(Layer):
    def __init__(self, config: VisionConfig) -> None:
        self.config, width, bias = config, config.width, config.bias
        linear = clipped_linear if config.clipped else Linear
        self.attention_norm = tower_norm(config, width)
        self.qkv = linear(width, dict.fromkeys(("query", "key", "value"), width), ("heads", "embed"), bias=bias)
        self.query_norm = tower_norm(config, config.head_dim) if config.qk_norm else None
        self.key_norm = tower_norm(config, config.head_dim) if config.qk_norm else None
        self.out = linear(width, width, ("embed", "heads"), bias=bias)
        self.attention_output_norm = tower_norm(config, width) if config.output_norms else None
        self.mlp_norm = tower_norm(config, width)
        self.mlp = (
            GatedMlp(MlpConfig(config.mlp_width, bias, activation=config.gate_activation), width, linear)
            if config.gated_mlp
            else Mlp(width, config.mlp_width, width, config.activation)
        )
        self.mlp_output_norm = tower_norm(config, width) if config.output_norms else None

    def __call__(self, x: jax.Array, rotation: Rotation | None, attention: PatchAttention) -> jax.Array:
        """[patches, width] -> the same"""
        config = self.config
        queries, keys, values = (
            part.reshape(len(x), config.heads, -1) for part in jnp.split(self.qkv(self.attention_norm(x)), 3, axis=-1)
        )
        queries, keys = through(self.query_norm, queries), through(self.key_norm, keys)
        values = unit_rms(values, config.eps).astype(x.dtype) if config.value_norm else values
        if rotation is not None:
            turn = rotation.apply_to_halves if config.rope_halves else rotation.apply
            queries, keys = turn(queries), turn(keys)
        x += through(self.attention_output_norm, self.out(attention(queries, keys, values).reshape(x.shape)))
        return x + through(self.mlp_output_norm, self.mlp(self.mlp_norm(x)))


@functools.partial(jax.jit, static_argnums=(4, 5))
@functools.partial(jax.checkpoint, static_argnums=(4, 5))  # A gradient then holds one block's activations at a time.
def run_block(
    block: VisionBlock, x: jax.Array, rotation: Rotation | None, valid: jax.Array, window: int | None, whole: bool
) -> jax.Array:
    scale = block.config.attention_scale if isinstance(block, VisionBlock) else None

    def within_runs(size: int, valid: jax.Array, *qkv: jax.Array) -> jax.Array:
        queries, keys, values = (part.reshape(-1, size, *part.shape[1:]) for part in qkv)
        return attend(queries, keys, values, valid.reshape(-1, size).sum(axis=1), scale=scale).reshape(qkv[0].shape)

    def attention(queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
        if window is not None and not whole:
            return within_runs(window**2, valid, queries, keys, values)
        if window is not None:
            order = real_first(valid[None])[0][0]
            keys, values = keys[order], values[order]
        return within_runs(len(x), valid, queries, keys, values)

    return block(x, rotation, attention)


def work_bytes(config: VisionConfig, patches: int) -> int:
    """An estimate for one pass through a tower: three float32 copies of a block's results, and its scores."""
    pixel_values = config.temporal_patch_size * config.patch_size**2 * 3
    return 12 * patches * (pixel_values + 4 * config.width + config.mlp_width) + score_bytes(
        patches * config.heads, patches
    )
