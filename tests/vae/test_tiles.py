"""Tiles give the whole picture's result."""

import diffusers
import jax
import numpy as np
import pytest

from tests.support.compare import compilations
from tests.support.compare import relative_error as error
from tests.vae.support import LATENTS, SMALL, from_torch, to_torch, with_one
from zoo.errors import InputError, NumericsError
from zoo.vae import tiles as vae_tiles

# A smooth ramp, whose parts have very different statistics. With tile=6, 7 rows make bands of 4 and 3.
RAMP = (np.linspace(-3, 3, 7)[:, None, None] + np.linspace(0, 1, 9)[:, None] + LATENTS / 10).astype(np.float32)


@pytest.fixture(autouse=True)
def maps_wait_on_the_host(monkeypatch):
    monkeypatch.setattr(vae_tiles, "RESIDENT_BYTES", 0)


def test_a_tiled_decode_has_no_seams_where_diffusers_has(vae, folder):
    whole = vae.decode(RAMP, raw=True)
    tiled = vae.decode(np.concatenate([LATENTS, RAMP]), tile=6, raw=True)
    assert error(tiled[:1], vae.decode(LATENTS, raw=True)) < 1e-5
    assert np.abs(tiled[1:] - whole).max() < 1e-4

    peer = diffusers.AutoencoderKL.from_pretrained(folder)
    peer.tile_latent_min_size, peer.tile_sample_min_size, peer.tile_overlap_factor = 6, 12, 1 / 3
    assert error(from_torch(peer.tiled_decode(to_torch(RAMP)).sample), whole) > 1000 * error(tiled[1:], whole)


def test_a_tiled_encode_equals_the_whole(vae):
    for tiled, whole in zip(vae.posterior(SMALL, tile=6), vae.posterior(SMALL), strict=True):
        assert error(tiled, whole) < 1e-5


def test_the_device_holds_a_few_bands_however_tall_the_picture(vae, monkeypatch):
    park, held = vae_tiles.park, []

    def watched(band):
        maps = [array for array in jax.live_arrays() if array.shape[:3] == (1, 8, 18)]
        held.append(sum(array.sharding.memory_kind == "device" for array in maps))
        return park(band)

    vae.decode(RAMP, tile=6, raw=True)
    monkeypatch.setattr(vae_tiles, "park", watched)
    with compilations() as names:
        vae.decode(np.tile(RAMP, (1, 6, 1, 1)), tile=6, raw=True)
    assert 0 < max(held) <= 6
    assert not any("convolve" in name for name in names)


@pytest.mark.filterwarnings("ignore:under jit")
def test_under_a_gradient_tiles_keep_far_less_and_change_nothing(vae):
    def pulled_back(latents, tile):
        return jax.vjp(lambda latents: vae.decode_fn(vae.params, latents, tile=tile), latents)

    def kept(latents, tile):
        leaves = jax.tree.leaves(jax.eval_shape(lambda latents: pulled_back(latents, tile)[1], latents))
        return sum(leaf.size for leaf in leaves)

    for rows in (1, 2):
        large = jax.ShapeDtypeStruct((rows, 64, 64, RAMP.shape[-1]), np.float32)
        assert kept(large, 6) < kept(large, None) / (5 if rows == 1 else 50)

    def gradient(latents, tile):
        pixels, pull = pulled_back(latents, tile)
        return pull(pixels)[0]

    both = np.concatenate([LATENTS, RAMP])
    assert error(*(jax.jit(gradient, static_argnums=1)(both, tile) for tile in (6, None))) < 1e-4


def test_tiles_report_what_is_not_finite(vae):
    with pytest.raises(InputError, match="latents contain NaN"):
        vae.decode(with_one(RAMP, np.inf), tile=6, raw=True)
    with pytest.raises(NumericsError, match="latents' scale"):
        vae.decode(RAMP * 1e25, tile=6, raw=True)
