"""The folder and the settings under which a reference library is let near a checkpoint."""

import contextlib
import json
import logging
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from zoo.checkpoint.origin import Origin


@contextlib.contextmanager
def staged(origin: Origin) -> Iterator[Path]:
    """A folder with the small files that we read and links to the same weights, so with no code and no pickle."""
    with tempfile.TemporaryDirectory(prefix="zoo-verify-") as name:
        folder = Path(name)
        for file, content in origin.files.items():
            (folder / file).parent.mkdir(exist_ok=True)
            (folder / file).write_bytes(content)
        values = json.loads(origin.files["config.json"])
        # JSON has one kind of number, but transformers refuses the -5 that Ling's configs have here.
        values |= {key: float(values[key]) for key in ["kda_lower_bound"] if values.get(key) is not None}
        (folder / "config.json").write_text(json.dumps(values))
        tensors: Any = origin.tensors
        links = {shard: f"{number}.safetensors" for number, shard in enumerate(sorted(origin.stored_files()))}
        for shard, link in links.items():
            (folder / link).symlink_to(shard)
        index = {"metadata": {}, "weight_map": {name: links[tensor.file] for name, tensor in tensors.items()}}
        (folder / f"{origin.stem}.safetensors.index.json").write_text(json.dumps(index))
        yield folder


@contextlib.contextmanager
def quiet(library: Any) -> Iterator[None]:
    """Loading in parts makes the libraries warn of every weight that is left out, and draw a bar for each part."""
    settings, accelerate = library.utils.logging, logging.getLogger("accelerate")
    verbosity, bars, level = settings.get_verbosity(), settings.is_progress_bar_enabled(), accelerate.level
    settings.set_verbosity_error()
    settings.disable_progress_bar()
    accelerate.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        settings.set_verbosity(verbosity)
        accelerate.setLevel(level)
        if bars:
            settings.enable_progress_bar()
