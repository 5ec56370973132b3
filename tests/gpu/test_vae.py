"""The full-size VAE on a GPU, where tiles really leave the device and convolutions really are 16-bit."""

import numpy as np
import pytest

import zoo
from tests.support.compare import assert_close
from zoo.vae import tiles as vae_tiles

pytestmark = pytest.mark.gpu


def test_tiles_and_bfloat16_agree_with_a_whole_float32_decode(monkeypatch):
    monkeypatch.setattr(vae_tiles, "RESIDENT_BYTES", 0)
    latents = np.random.default_rng(0).standard_normal((1, 23, 16, 4), np.float32)
    wide, narrow = (zoo.random("sdxl-vae", dtype=dtype) for dtype in ("float32", "bfloat16"))
    expected = wide.decode(latents, raw=True)
    assert_close(wide.decode(latents, tile=12, raw=True), expected)
    for tile in (None, 12):
        assert_close(narrow.decode(latents, tile=tile, raw=True), expected, 5e-2)
