"""Every cell of every notebook runs, with tiny models in place of the published ones."""

import importlib.metadata
import importlib.util
import os
import re
import shlex
import subprocess
import textwrap
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import nbclient
import nbformat
import pytest
from IPython.core.inputtransformer2 import TransformerManager

from tests.manual.pages import NOTEBOOKS
from tests.manual.stand_ins import example_environment, with_stand_ins
from tests.support.gguf_files import model_keys, model_tensors, random_blocks, widened, write
from tests.support.tiny import DENSE, write_checkpoint

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_dense(folder):
    """Like that model, and unlike the demo, it has dense feed-forwards and the same heads in each layer."""
    write_checkpoint(DENSE, folder / SMOLLM)


def write_gguf(folder):
    """Of one packed type, since each compiles its own programs."""
    shapes = {name: values.view("float32").shape for name, (values, _) in widened(model_tensors()).items()}
    kinds = {name: "Q4_K" if len(shape) > 1 else "F32" for name, shape in shapes.items()}
    tensors = {name: (random_blocks(shapes[name], kind, seed), kind) for seed, (name, kind) in enumerate(kinds.items())}
    write(folder / "granite-Q4_K_M.gguf", model_keys(), tensors)


class Expected(NamedTuple):
    """`checks` is a last cell. `write` makes a model for the notebook to find in its folder, under its real name."""

    pictures: int
    checks: str
    write: Callable | None = None


EXPECTED = {
    "1_photographs": Expected(
        2,
        """
        assert len(chat.messages) == 4 and 0 < reply.cached_tokens < reply.prompt_tokens
        assert answer["drink"] in fields["drink"]["enum"] and answer["spoons"] in range(10)
        np.testing.assert_allclose([sum(bar.get_width() for bar in axis.patches) for axis in below], 1)
        """,
    ),
    "2_a_job_from_a_folder": Expected(
        1,
        """
        assert (summary.answered, summary.failed, summary.resumed) == (6, 1, 3)
        assert table.dropna(subset="error").id.tolist() == ["outdoors/broken.jpg"]
        assert [text.strip() in ("Yes", "No") for text in pandas.read_csv("checks.csv").text] == [True] * 6
        """,
    ),
    "3_the_vae": Expected(
        4,
        """
        seams, rounding = (gap.max() for gap in gaps.values())
        assert rounding < 1e-4 and seams > 0.1
        """,
    ),
    "4_looking_inside": Expected(
        4,
        """
        plain = model.logits(inputs)[0, -1]
        np.testing.assert_allclose(lens[-1], jax.nn.softmax(plain), atol=1e-5)
        # After the last layer, only the last position is read.
        np.testing.assert_allclose(margins[-1][:-1], plain[rome] - plain[paris], atol=1e-4)
        assert abs(margins[0] - (plain[rome] - plain[paris])).max() > 1e-3
        assert on_country.shape == (2, 4) and all(load.shape == (2, 8) for load in loads.values())
        """,
        write_dense,
    ),
    "5_a_layer_of_your_own": Expected(
        2,
        """
        np.testing.assert_allclose(perplexities[0], perplexity(model), rtol=1e-4)
        assert len(set(perplexities)) == len(SHARES) and recalled == unseen[:, 2 * PAIRS + 1].tolist()
        """,
        write_dense,
    ),
    "6_post_training": Expected(
        1,
        """
        assert [len(log) for log in logs.values()] == [4, 4, 4]
        assert logs["examples"][-1]["loss"] < logs["examples"][0]["loss"] and logs["preferences"][-1]["margin"] > 0
        models = base.with_adapter("reward/adapter"), zoo.load("merged"), base
        tuned, merged, plain = (one.logits([[1, 2]]) for one in models)
        assert abs(merged - tuned).max() < 1e-4 < abs(merged - plain).max()
        """,
        write_dense,
    ),
    "7_gguf_on_a_small_card": Expected(
        2,
        """
        assert reply.token_ids == resident.token_ids and min(hits) > 0 and min(misses) > 0
        assert plans[0].weights > plans[1].weights > plans[2].weights
        """,
        write_gguf,
    ),
}


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def shown_by(cells):
    return [output.get("data", {}) for cell in cells for output in cell.outputs]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_is_committed_with_the_outputs_of_one_clean_run(path):
    cells = code_cells(nbformat.read(path, as_version=4))
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1)), "run colab/execute.py"
    assert sum("image/png" in data for data in shown_by(cells)) == EXPECTED[path.stem].pictures
    for output in (output for cell in cells for output in cell.outputs):
        assert output.output_type != "error" and output.get("name") != "stderr"
        texts = [output.get("text", ""), *(text for kind, text in output.get("data", {}).items() if "text/" in kind)]
        # Paths of the machine, progress bars and speeds.
        assert not re.search(r"/(tmp|home|root|usr|Users)/|%\||/s\b", "".join(texts))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs(path, tmp_path, programs):
    pictures, checks, write_model = EXPECTED[path.stem]
    notebook = nbformat.read(path, as_version=4)
    cells = code_cells(notebook)
    if write_model:
        write_model(tmp_path)
    for cell in cells:
        cell.source = with_stand_ins(cell.source, keep=[SMOLLM] if write_model else ())
    notebook.cells.append(nbformat.v4.new_code_cell(textwrap.dedent(checks)))
    try:
        client = nbclient.NotebookClient(notebook, timeout=600)
        client.execute(cwd=str(tmp_path), env=example_environment(1, programs))
    finally:
        # For looking at: `pytest --basetemp` says where it goes.
        nbformat.write(notebook, tmp_path / path.name)
    shown = shown_by(cells)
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
