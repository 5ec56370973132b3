"""Every cell of every notebook runs, with tiny models in place of the published ones."""

import os
from pathlib import Path

import pytest

import zoo
from tests.support.tiny import HYBRID, write_checkpoint
from zoo.configs.vae import VaeConfig

nbformat = pytest.importorskip("nbformat")
nbclient = pytest.importorskip("nbclient")

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("path", sorted(ROOT.glob("colab/*.ipynb")), ids=lambda path: path.stem)
def test_notebook_runs(path, tmp_path):
    zoo.random(VaeConfig(widths=(8, 8, 8, 8), blocks_per_level=1, norm_groups=4)).save(tmp_path / "vae")
    models = {"ZOO_MODEL": str(write_checkpoint(HYBRID, tmp_path / "model")), "ZOO_VAE": str(tmp_path / "vae")}
    notebook = nbformat.read(path, as_version=4)
    nbclient.NotebookClient(notebook, timeout=600).execute(cwd=str(ROOT), env=os.environ | models)
    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any(data.get("text/plain", "").startswith("Reply(") for data in shown)
    assert sum("image/png" in data for data in shown) >= 2
