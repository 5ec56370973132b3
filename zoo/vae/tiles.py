"""Running half a VAE on one large picture in bounded device memory, with the result of running it whole.

The picture is cut into bands of whole rows, and every band passes one layer before any passes the next. So a norm
knows the statistics of the whole picture, and a convolution borrows the neighbouring bands' rows as its halo.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from zoo.layers.conv import Conv
from zoo.layers.norms import Moments, channel_moments, pool_moments
from zoo.vae.layers import Downsample, NormConv, ResidualBlock, SpatialAttention, Stage, Upsample

# A larger feature map waits on the host. At most three maps exist at once.
RESIDENT_BYTES = 2**28


@dataclasses.dataclass(frozen=True)
class _Map:
    """Equal bands [1, rows, w, channels], so that a layer compiles once. Rows past `height` mean nothing."""

    bands: list[jax.Array]
    height: int
    moments: Moments

    @property
    def rows(self) -> int:
        return self.bands[0].shape[1]


def run_in_bands(stages: Iterable[Stage], x: jax.Array, rows: int) -> jax.Array:
    """`stages` in turn on [1, h, w, channels], `rows` at a time. `rows` must survive every halving."""
    height = x.shape[1]
    count = -(-height // rows)
    padded = jnp.pad(x, ((0, 0), (0, count * rows - height), (0, 0), (0, 0)))
    bands = (jax.lax.dynamic_slice_in_dim(padded, index * rows, rows, axis=1) for index in range(count))
    current = _collect(bands, count, lambda _: height)
    for stage in stages:
        if isinstance(stage, ResidualBlock):
            current = _convolve(stage.second, _convolve(stage.first, current), (stage.shortcut, current))
        elif isinstance(stage, SpatialAttention):
            current = _attend(stage, current)
        else:
            current = _convolve(stage, current)
    return jnp.concatenate([fetch(band) for band in current.bands], axis=1)[:, : current.height]


def park(band: jax.Array) -> jax.Array:
    return jax.device_put(band, band.sharding.with_memory_kind("pinned_host"))


def fetch(band: jax.Array) -> jax.Array:
    return jax.device_put(band, band.sharding.with_memory_kind("device"))


def _collect(bands: Iterator[jax.Array], count: int, height_for: Callable[[int], int]) -> _Map:
    """Run through a layer's results. `height_for` gives the map's height from the rows of a band."""
    kept: list[jax.Array] = []
    parts, shares = [], []
    for index, band in enumerate(bands):
        rows = band.shape[1]
        height = height_for(rows)
        real = min(rows, height - index * rows)
        parts.append(_moments_of(band, real))
        shares.append(real / height)
        kept.append(park(band) if band.nbytes * count > RESIDENT_BYTES else band)
        # One band may be in flight while the next is prepared; without a wait, all of them would be.
        jax.block_until_ready(kept[-2:-1])
    means, variances = (np.stack(moment, axis=-1, dtype=np.float64) for moment in zip(*parts, strict=True))
    # An overflow becomes infinity or NaN, which reaches the result and is reported there.
    with np.errstate(all="ignore"):
        mean, variance = (moment.astype(np.float32) for moment in pool_moments(means, variances, np.array(shares)))
    return _Map(kept, height, (mean, variance))


def _convolve(
    layer: Conv | NormConv | Downsample | Upsample, source: _Map, residual: tuple[Conv | None, _Map] | None = None
) -> _Map:
    shortcut, skipped = residual or (None, None)

    def results() -> Iterator[jax.Array]:
        # Beyond the picture, a band stands in for its missing neighbour and is masked.
        above = band = fetch(source.bands[0])
        for index in range(len(source.bands)):
            below = fetch(source.bands[index + 1]) if index + 1 < len(source.bands) else band
            skip = None if skipped is None else fetch(skipped.bands[index])
            place = index * source.rows, source.height
            yield _convolve_band(layer, (above, band, below), place, source.moments, shortcut, skip)
            above, band = band, below

    return _collect(results(), len(source.bands), lambda rows: source.height * rows // source.rows)


def _attend(layer: SpatialAttention, source: _Map) -> _Map:
    """The keys and values of the whole picture stay on the device, and the queries come a band at a time."""
    pairs = (jax.block_until_ready(_keys_and_values(layer, fetch(band), source.moments)) for band in source.bands)
    keys, values = (jnp.concatenate(parts, axis=1) for parts in zip(*pairs, strict=True))
    count = source.height * source.bands[0].shape[2]
    results = (_attend_band(layer, fetch(band), source.moments, keys, values, count) for band in source.bands)
    return _collect(results, len(source.bands), lambda _: source.height)


@jax.jit
def _convolve_band(
    layer: Conv | NormConv | Downsample | Upsample,
    neighbours: tuple[jax.Array, jax.Array, jax.Array],
    place: tuple[int, int],
    moments: Moments,
    shortcut: Conv | None,
    skip: jax.Array | None,
) -> jax.Array:
    """`place` is the band's first row and the picture's height."""
    (above, band, below), (start, height) = neighbours, place
    # A stride of 2 needs an even halo to keep its step.
    halo = 2 if isinstance(layer, Downsample) else 1
    x = jnp.concatenate([above[:, -halo:], band, below[:, :halo]], axis=1)
    if isinstance(layer, NormConv):
        x, layer = layer.activate(x, moments), layer.conv
    row = (start - halo + jnp.arange(x.shape[1]))[:, None, None]
    y = layer(jnp.where((row >= 0) & (row < height), x, 0))
    margin = halo * y.shape[1] // x.shape[1]
    y = y[:, margin:-margin]
    return y if skip is None else y + (skip if shortcut is None else shortcut(skip))


@functools.partial(jax.jit, static_argnums=1)
def _moments_of(band: jax.Array, rows: int) -> Moments:
    return channel_moments(band[:, :rows])


@jax.jit
def _keys_and_values(layer: SpatialAttention, band: jax.Array, moments: Moments) -> list[jax.Array]:
    return layer.project(band, moments)[1:]


@jax.jit
def _attend_band(
    layer: SpatialAttention, band: jax.Array, moments: Moments, keys: jax.Array, values: jax.Array, count: int
) -> jax.Array:
    return layer.mix(band, layer.project(band, moments)[0], keys, values, count)
