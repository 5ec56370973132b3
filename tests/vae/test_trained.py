"""A real trained VAE, from the hub."""

import diffusers
import numpy as np
import pytest
import skimage.data
import torch

import zoo
from tests.support.compare import assert_close
from tests.vae.support import from_torch, to_torch

NAME = "stabilityai/sd-vae-ft-mse"


@pytest.mark.hub
@pytest.mark.slow
def test_a_photograph_and_its_latents_equal_diffusers():
    try:
        peer = diffusers.AutoencoderKL.from_pretrained(NAME).requires_grad_(False)
    except OSError as error:
        pytest.skip(f"{NAME} cannot be fetched: {error}")
    vae = zoo.load(NAME, dtype="float32")
    pixels = vae.to_pixels(skimage.data.astronaut(), resize=128)
    with torch.no_grad():
        latents = from_torch(peer.encode(to_torch(pixels)).latent_dist.mean)
        expected = from_torch(peer.decode(to_torch(latents)).sample)
    assert_close(vae.encode(pixels, raw=True), latents)
    assert_close(vae.decode(latents, raw=True), expected)
    assert np.abs(expected - pixels).mean() < 0.15
