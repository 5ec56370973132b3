"""Runs notebooks with their real models, each in an empty folder, and saves their outputs in place.

python colab/execute.py --beside granite-Q4_K_M.gguf [NOTEBOOK ...]
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import nbclient
import nbformat

HERE = Path(__file__).resolve().parent


def execute(path: Path, beside: list[Path]) -> None:
    notebook = nbformat.read(path, as_version=4)
    metadata = notebook.metadata.copy()
    with tempfile.TemporaryDirectory() as folder:
        for file in beside:
            Path(folder, file.name).symlink_to(file.resolve(strict=True))
        client = nbclient.NotebookClient(notebook, timeout=None, record_timing=False, coalesce_streams=True)
        client.execute(cwd=folder, env=os.environ | {"PYTHONPATH": str(HERE.parent)})
    notebook.metadata = metadata
    for cell in notebook.cells:
        if cell.cell_type == "code":
            for output in cell.outputs:
                if output.get("name") == "stderr":
                    sys.stderr.writelines(line + "\n" for line in output.text.splitlines() if "Warning: " in line)
            cell.outputs = [output for output in cell.outputs if not _is_noise(output)]
    nbformat.write(notebook, path)


def _is_noise(output: nbformat.NotebookNode) -> bool:
    """Progress bars, as text or as widgets, and warnings, which name files of the machine."""
    return output.get("name") == "stderr" or "application/vnd.jupyter.widget-view+json" in output.get("data", {})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("notebooks", nargs="*", type=Path, default=sorted(HERE.glob("*.ipynb")))
    parser.add_argument("--beside", action="append", type=Path, default=[], help="a file that a notebook opens by name")
    args = parser.parse_args()
    for path in args.notebooks:
        print(path.name, flush=True)
        execute(path, args.beside)
