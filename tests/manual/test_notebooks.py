"""Every cell of every notebook runs, with the demo's models in place of the published ones."""

import importlib.metadata
import importlib.util
import os
import shlex
import subprocess
import textwrap
from types import SimpleNamespace

import nbclient
import nbformat
import pytest
from IPython.core.inputtransformer2 import TransformerManager

from tests.manual.pages import NOTEBOOKS
from tests.manual.stand_ins import example_environment, with_stand_ins

# Notebook -> its devices, its pictures, and a last cell that checks what it computed.
EXPECTED = {
    "1_images_and_video": (
        1,
        3,
        """
        import dataclasses
        assert len(drawn.patches) == len(json.loads(located.text)) >= 1
        assert all(0 <= side <= 600 for patch in drawn.patches for side in patch.get_bbox().extents)
        assert len(video.frames) == 6 and len(chat.messages) == 4

        # The toy's boxes mean nothing, so known ones are drawn too: the spoon, in each family's units.
        seen = (dataclasses.replace(located.media[0], width=300, height=100),)
        for family, spoon in (("qwen3_5", [540, 160, 710, 820]), ("qwen2_5_vl", [162, 16, 213, 82])):
            reply = dataclasses.replace(located, text=json.dumps([{"bbox_2d": spoon, "label": "spoon"}]), media=seen)
            axis = draw_boxes(photograph, boxes_in_pixels(reply, photograph, family))
            np.testing.assert_allclose(axis.patches[0].get_bbox().extents, [324, 64, 426, 328])
            assert axis.texts[0].get_text() == "spoon"
        """,
    ),
    "2_inside_the_hybrid_moe": (
        1,
        3,
        """
        assert tokens.shape == (24,) and 0 <= bits.min() <= bits.max() <= np.log2(384)
        assert all(load.shape == (2, 8) for load in loads.values())
        assert [sorted({bar.get_width() for bar in axis.patches}) for axis in axes] == [[2], [8], [96], [1]]
        """,
    ),
    "3_the_vae": (
        1,
        4,
        """
        seams, rounding = (gap.max() for gap in gaps.values())
        assert rounding < 1e-4 and seams > 0.1
        """,
    ),
    "4_lora_fine_tuning": (
        1,
        3,
        """
        assert again == after == [row["completion"] for row in unseen] != answers(base)
        """,
    ),
    "5_batch_jobs_and_large_models": (
        2,
        3,
        """
        assert (summary.answered, summary.failed, summary.resumed) == (8, 1, 4)
        assert min(hits) > 0 and min(misses) > 0
        # Nothing that was spread over the devices has outlived the first model.
        assert jax.device_count() == 2 and all(len(array.devices()) == 1 for array in jax.live_arrays())
        """,
    ),
}


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs(path, tmp_path, programs):
    devices, pictures, checks = EXPECTED[path.stem]
    notebook = nbformat.read(path, as_version=4)
    cells = code_cells(notebook)
    assert not any(cell.outputs or cell.execution_count for cell in cells), "commit notebooks without outputs"
    for cell in cells:
        cell.source = with_stand_ins(cell.source)
    notebook.cells.append(nbformat.v4.new_code_cell(textwrap.dedent(checks)))
    try:
        client = nbclient.NotebookClient(notebook, timeout=600)
        client.execute(cwd=str(tmp_path), env=example_environment(devices, programs))
    finally:
        # For looking at: `pytest --basetemp` says where it goes.
        nbformat.write(notebook, tmp_path / path.name)
    shown = [output.get("data", {}) for cell in cells for output in cell.outputs]
    assert sum("image/png" in data for data in shown) == pictures
    # tqdm warns where ipywidgets is missing, which the install cell would bring.
    complaints = [output.text for cell in cells for output in cell.outputs if output.get("name") == "stderr"]
    assert [text for text in complaints if "Warning: " in text and "IProgress not found" not in text] == []
    assert any("parameters" in data.get("text/html", "") for data in shown)


@pytest.fixture
def install_cell(monkeypatch):
    """Runs the first cell on a runtime with these packages, which pip then changes. Returns the commands."""
    (source,) = {code_cells(nbformat.read(path, as_version=4))[0].source for path in NOTEBOOKS}
    code = TransformerManager().transform_cell(source)

    def run(address, packages, changes):
        commands, names = [], {}

        def magic(name, line):
            commands.append([name, *shlex.split(line.format(**names))])
            packages.update(changes)

        def distributions():
            return [SimpleNamespace(name=name, version=version) for name, version in packages.items()]

        monkeypatch.setattr(os, "environ", {})
        monkeypatch.setattr(subprocess, "run", lambda command, check: commands.append(command))
        monkeypatch.setattr(importlib.util, "find_spec", lambda name: packages.get("flax-zoo"))
        monkeypatch.setattr(importlib.metadata, "distributions", distributions)
        monkeypatch.setattr(importlib.metadata, "packages_distributions", lambda: {"pytest": ["Py_Test"]})
        names["get_ipython"] = lambda: SimpleNamespace(run_line_magic=magic)
        exec(code.replace('REPOSITORY = ""', f"REPOSITORY = {address!r}"), names)
        return commands

    return run


@pytest.mark.parametrize(
    ("plugin", "extras"),
    [("jaxlib", "notebooks"), ("jax_cuda12_plugin", "notebooks,cuda12"), ("libtpu", "notebooks,tpu")],
)
def test_the_install_cell_takes_the_tested_versions_and_the_runtimes_plugin(install_cell, plugin, extras):
    git, pip = install_cell("file:///repository", {plugin: "1"}, {plugin: "2", "flax-zoo": "1"})
    *_, address, clone = git
    assert address == "file:///repository"
    assert pip[:6] == ["pip", "install", "--quiet", "--constraint", f"{clone}/constraints.txt", f"{clone}[{extras}]"]


def test_the_install_cell_says_what_is_left_to_do(install_cell):
    with pytest.raises(ValueError, match="set REPOSITORY"):
        install_cell("", {}, {})
    with pytest.raises(RuntimeError, match="install failed"):
        install_cell("file:///repository", {}, {})
    with pytest.raises(RuntimeError, match=r"Restart the runtime.*py-test"):
        install_cell("file:///repository", {"Py_Test": "1"}, {"Py_Test": "2", "flax-zoo": "1"})
