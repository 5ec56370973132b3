"""Every name and config key of the published VAEs is accounted for."""

import dataclasses
import json
import re

import diffusers
import pytest
import torch

from tests.support.published import published_folder
from zoo.configs.fields import Fields
from zoo.configs.vae import VAE_PRESETS
from zoo.vae import checkpoint, single_file


def published_config(name):
    return json.loads((published_folder(name) / "vae" / "config.json").read_text())


@pytest.mark.parametrize(
    ("name", "preset"),
    [
        ("stable-diffusion-v1-5", "sd-vae"),
        ("stable-diffusion-2-1", "sd-vae"),
        ("stable-diffusion-xl-base-1.0", "sdxl-vae"),
        ("stable-diffusion-3-medium", "sd3-vae"),
        ("stable-diffusion-3.5-large", "sd3-vae"),
        ("flux.1-dev", "flux1-vae"),
        ("flux.2-klein-4b", "flux2-vae"),
    ],
)
def test_published_configs_equal_the_presets(name, preset):
    fields = Fields(published_config(name))
    config = checkpoint.read_config(fields)
    assert config == VAE_PRESETS[preset]
    assert fields.consulted >= fields.values.keys()
    with torch.device("meta"):
        tensors = getattr(diffusers, fields.values["_class_name"]).from_config(fields.values).state_dict()
    listing = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    assert checkpoint.name_table(config, listing).problems(listing) == []


def test_the_published_tensor_listing_is_accounted_for():
    tensors = json.loads((published_folder("stable-diffusion-v1-5") / "vae-diffusers-tensors.json").read_text())
    listing = {name: tuple(tensor["shape"]) for name, tensor in tensors.items() if "shape" in tensor}
    assert len(listing) == 248
    assert checkpoint.name_table(VAE_PRESETS["sd-vae"], listing).problems(listing) == []


@pytest.mark.parametrize(
    ("name", "preset", "count"),
    [
        ("stable-diffusion-v1-5", "sd-vae", 248),
        ("stable-diffusion-xl-base-1.0", "sdxl-vae", 248),
        ("stable-diffusion-3-medium", "sd3-vae", 244),
        ("flux.1-dev", "flux1-vae", 244),
    ],
)
def test_published_single_files_tell_their_config_only_when_whole(name, preset, count):
    file = published_folder(name) / "single-file-tensors.yaml"
    rows = re.findall(r"^ +(\S+): \{shape: (\[.*?\])", file.read_text(), re.MULTILINE)
    shapes = {name: tuple(json.loads(shape)) for name, shape in rows}
    whole = single_file.describe(shapes, None, file)
    assert whole.config == VAE_PRESETS[preset]
    assert whole.table.problems(whole.listing) == [] and len(whole.table.by_name()) == count
    assert single_file.describe(shapes | {"edm_mean": (1, 4, 1, 1)}, None, file).config.scaling_factor is None

    bare = single_file.describe({name.partition(".")[2]: shapes[name] for name in whole.table.by_name()}, None, file)
    assert bare.config == dataclasses.replace(whole.config, scaling_factor=None, shift_factor=0)
    assert bare.table.problems(bare.listing) == []


@pytest.mark.parametrize("name", ["stable-diffusion-v1-5", "stable-diffusion-2-1"])
def test_ldm_names_follow_the_published_key_map(name):
    file = published_folder(name) / "ldm-to-diffusers-keymap.json"
    keys = json.loads(file.read_text())["ldm_diffusers_keymap"]
    keys = {ldm: name.removeprefix("vae_") for ldm, name in keys.items() if name.startswith("vae_")}
    table = checkpoint.name_table(VAE_PRESETS["sd-vae"], {})
    shapes = {name: entry.shape for name, entry in table.by_name().items()}
    found = single_file.describe({ldm: shapes[name] for ldm, name in keys.items()}, None, file).table
    for path, entries in table.entries.items():
        assert [keys[entry.name] for entry in found.entries[path]] == [entry.name for entry in entries]
