"""One tiny VAE and its reference, for all the files here."""

import diffusers
import pytest

import zoo
import zoo.cli
from tests.vae.support import VARIANTS, build_reference


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vae")
    build_reference(folder, VARIANTS["plain"][0])
    return folder


@pytest.fixture(scope="session")
def reference(folder):
    return diffusers.AutoencoderKL.from_pretrained(folder).requires_grad_(False)


@pytest.fixture(scope="session")
def vae(folder):
    return zoo.load(folder, dtype="float32")


@pytest.fixture(scope="session")
def flux2(tmp_path_factory):
    """diffusers' FLUX.2 VAE with a narrower decoder, and the folder it saved."""
    folder = tmp_path_factory.mktemp("flux2")
    options = {"block_out_channels": (6, 12), "decoder_block_out_channels": (3, 9), "layers_per_block": 1}
    return build_reference(folder, options | {"mid_block_add_attention": False}, diffusers.AutoencoderKLFlux2), folder
