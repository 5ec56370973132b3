"""VAEs in one file, with no config."""

import dataclasses
import shutil

import jax
import numpy as np
import pytest
import torch
from diffusers.loaders.single_file_utils import convert_ldm_vae_checkpoint
from safetensors.torch import load_file, save_file

import zoo
import zoo.cli
from tests.support.compare import relative_error as error
from tests.vae.support import LATENTS, PIXELS, WEIGHTS, assert_same_tensors
from zoo.checkpoint import hub
from zoo.configs.vae import VaeConfig
from zoo.errors import CheckpointError, ConfigError
from zoo.vae import single_file

GROUPS = {"norm_num_groups": 3}
SCALED = GROUPS | {"scaling_factor": 0.18215}


def in_ldm_layout(reference, prefix=""):
    """The reference's tensors under the names that diffusers' own converter maps back to them."""
    state = {name: tensor for name, tensor in reference.state_dict().items() if not name.startswith("bn.")}
    spell = single_file._spelling({"decoder.up.0.block": (), "decoder.up.1.block": ()})
    tensors = {spell(name): tensor[..., None, None] if tensor.ndim == 2 else tensor for name, tensor in state.items()}
    assert_same_tensors(convert_ldm_vae_checkpoint(tensors, reference.config), state)
    assert not any("resnets" in name for name in tensors)
    return {prefix + name: tensor for name, tensor in tensors.items()}


def assert_same_vae(found, expected):
    assert found.config == expected.config
    jax.tree.map(np.testing.assert_array_equal, found.params, expected.params)


@pytest.mark.parametrize(
    ("prefix", "other"), [("", "loss.logvar"), ("first_stage_model.", "betas"), ("vae.", "text_encoders.weight")]
)
def test_ldm_files_load_as_the_folder_does(tmp_path, vae, reference, prefix, other):
    file = tmp_path / "model.safetensors"
    save_file(in_ldm_layout(reference, prefix) | {other: torch.zeros(2, dtype=torch.int64)}, file)
    loaded = zoo.load(file, dtype="float32", overrides=SCALED)
    assert_same_vae(loaded, vae)
    report = zoo.inspect(file, overrides=GROUPS)
    assert (report.problems, report.skipped_tensors) == ((), (other,))
    loaded.save(tmp_path / "saved")
    assert_same_tensors(load_file(tmp_path / "saved" / WEIGHTS), reference.state_dict())


def test_flux2_files_need_no_scale(tmp_path, flux2):
    reference, folder = flux2
    tensors = in_ldm_layout(reference) | reference.bn.state_dict(prefix="bn.")
    for half, name in (("encoder", "quant_conv"), ("decoder", "post_quant_conv")):
        tensors |= {f"{half}.{name}.{leaf}": tensors.pop(f"{name}.{leaf}") for leaf in ("weight", "bias")}
    save_file(tensors, tmp_path / "ae.safetensors")
    shutil.copy(folder / WEIGHTS, tmp_path / "renamed.safetensors")
    for name in ("ae.safetensors", "renamed.safetensors"):
        assert_same_vae(zoo.load(tmp_path / name, overrides=GROUPS), zoo.load(folder))


def test_a_bare_file_says_that_it_has_no_scale(tmp_path, folder, vae):
    assert_same_vae(zoo.load(folder / WEIGHTS, dtype="float32"), vae)
    bare = zoo.load(shutil.copy(folder / WEIGHTS, tmp_path), dtype="float32", overrides=GROUPS)
    assert error(bare.decode(LATENTS / 0.18215, raw=True), vae.decode(LATENTS)) < 1e-4
    for call in (lambda: bare.decode(LATENTS), lambda: bare.encode(PIXELS), lambda: bare.save(tmp_path / "saved")):
        with pytest.raises(ConfigError, match=r"does not say how.*scaling_factor.*raw=True"):
            call()
    with pytest.raises(ConfigError, match=r"1\.5305 and 0\.0609 for sd3-vae or 0\.3611 and 0\.1159 for flux1-vae"):
        dataclasses.replace(bare, config=VaeConfig(latent_channels=16, scaling_factor=None)).normalization()


def test_a_file_on_the_hub_is_fetched_without_its_neighbours(folder, vae, monkeypatch):
    asked = []
    monkeypatch.setattr(hub, "download", lambda *request: asked.append(request) or folder)
    assert_same_vae(zoo.load(f"some/vae/{WEIGHTS}", revision="v2", dtype="float32"), vae)
    assert asked == [("some/vae", "v2", "", [WEIGHTS, "config.json"])]
    with pytest.raises(CheckpointError, match="some/vae has no file other"):
        zoo.load("some/vae/other.safetensors")
    assert zoo.load("some/repository.sft").config == vae.config


@pytest.mark.parametrize(
    ("removed", "added", "overrides", "message"),
    [
        ("decoder.up.0.block.1.norm2.bias", None, SCALED, r"missing tensors.*decoder\.up\.0\.block\.1\.norm2\.bias"),
        (None, "decoder.up.0.attn.0.q.bias", SCALED, r"unexpected tensors.*up\.0\.attn"),
        ("encoder.conv_in.weight", None, SCALED, r"no 2D convolution encoder\.conv_in"),
        ("decoder.conv_in.weight", None, SCALED, "no AutoencoderKL in it"),
        (None, None, {}, "overrides.*norm_num_groups"),
    ],
)
def test_incomplete_files_are_named(tmp_path, reference, removed, added, overrides, message):
    tensors = in_ldm_layout(reference) | ({added: torch.zeros(1)} if added else {})
    tensors.pop(removed, None)
    save_file(tensors, tmp_path / "vae.safetensors")
    with pytest.raises(zoo.ZooError, match=message):
        zoo.load(tmp_path / "vae.safetensors", overrides=overrides)


@pytest.mark.parametrize("name", ["vae.ckpt", "vae.pt", "diffusion_pytorch_model.bin", "disguised.safetensors"])
def test_pickles_are_refused_with_the_remedy(tmp_path, folder, name):
    torch.save({}, tmp_path / name)
    shutil.copy(folder / "config.json", tmp_path)
    for given in (tmp_path / name, *([] if name.endswith("safetensors") else [tmp_path])):
        with pytest.raises(CheckpointError, match="convert it to safetensors"):
            zoo.load(given)
