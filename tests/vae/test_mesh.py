"""Batches over a mesh, in a process of its own because the devices are simulated."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest

from tests.support.compare import relative_error as error
from tests.vae.support import LATENTS, PIXELS, from_torch, to_torch
from zoo.configs.vae import VaeConfig
from zoo.errors import InputError
from zoo.vae.loading import random_vae

SCRIPT = """
import sys
import jax
import numpy as np
from zoo.vae.loading import load_vae
from zoo.checkpoint.source import open_source
from zoo.configs.fields import parse_json

folder, file = sys.argv[1:]
source, given = open_source(folder), np.load(file)
values = parse_json(source.small_files()["config.json"], "config.json")
axes = ("data", "expert", "tensor")
auto = load_vae(source, values, {}, dtype="float32", mesh=jax.sharding.Mesh(np.reshape(jax.devices(), (2, 1, 2)), axes))
explicit = load_vae(source, values, {}, dtype="float32", mesh=jax.make_mesh((4, 1, 1), axes))

pixels = auto.decode(given["latents"])
assert [shard.data.shape[0] for shard in pixels.addressable_shards] == [2] * 4
with jax.set_mesh(explicit.mesh):
    tiled = explicit.decode(given["latents"][:1, :2], tile=3)
np.savez(file, pixels=pixels, tiled=tiled, latents=explicit.encode(given["pixels"], key=jax.random.key(3)))
"""


def test_a_mesh_changes_no_result(tmp_path, folder, vae, reference):
    latents, file = np.concatenate([LATENTS * scale for scale in (1, -1, 2, 0.5)]), tmp_path / "arrays.npz"
    np.savez(file, latents=latents, pixels=PIXELS)
    devices = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    subprocess.run([sys.executable, "-c", SCRIPT, folder, file], env=os.environ | devices, check=True, timeout=600)
    found = np.load(file)
    for name, given in (("pixels", latents), ("tiled", latents[:1, :2])):
        assert error(found[name], from_torch(reference.decode(to_torch(given / 0.18215)).sample)) < 1e-4
    # Two pictures on four devices, with the noise that one device would draw.
    assert error(found["latents"], vae.encode(PIXELS, key=jax.random.key(3))) < 1e-4


def test_a_mesh_needs_a_data_axis():
    with pytest.raises(InputError, match=r"'data'.*\['x'\]"):
        random_vae(VaeConfig(), dtype=None, seed=0, mesh=jax.sharding.Mesh(jax.devices()[:1], ("x",)))
