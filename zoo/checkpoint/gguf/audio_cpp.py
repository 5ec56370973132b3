"""audio.cpp's GGUF files, as drama3-small is published. They carry the checkpoint's own names and small files."""

import itertools
from collections.abc import Mapping
from pathlib import PurePosixPath

import numpy as np

from zoo.checkpoint.foreign import Foreign
from zoo.checkpoint.gguf.blocks import foreign, reshaped
from zoo.checkpoint.gguf.container import Stored
from zoo.checkpoint.gguf.decoder import fuse
from zoo.checkpoint.source import SMALL_FILES
from zoo.configs.fields import Fields

_BACKBONE = "model_weights/"


def embedded_files(keys: Fields) -> dict[str, bytes]:
    """Of files with one name, that nearest the top, since the codec has a config too."""
    names, offsets = keys.sequence("embedded_files.names"), keys.integers("embedded_files.offsets")
    data = np.asarray(keys.get("embedded_files.data")).tobytes()
    if len(offsets) != len(names) + 1 or list(offsets) != sorted(offsets) or offsets[-1] > len(data):
        raise keys.error("embedded_files.offsets", "does not divide the embedded files' bytes among their names")
    places = zip((PurePosixPath(str(name)) for name in names), itertools.pairwise(offsets), strict=True)
    nearest_last = sorted(places, key=lambda place: -len(place[0].parts))
    files = {path.name: data[start:end] for path, (start, end) in nearest_last if path.name in SMALL_FILES}
    if "config.json" not in files:
        raise keys.error("embedded_files.names", "has no config.json")
    return files


def backbone_tensors(keys: Fields, stored: Mapping[str, Stored]) -> dict[str, Foreign]:
    names, ranks = keys.sequence("tensor_names"), keys.integers("tensor_ranks")
    sizes = keys.integers("tensor_shapes")
    if not len(names) == len(ranks) == len(stored) or sum(ranks) != len(sizes):
        raise keys.error("tensor_names", f"and the ranks and shapes beside it do not describe {len(stored)} tensors")
    spans = itertools.pairwise([0, *itertools.accumulate(ranks)])
    tensors = {
        name.removeprefix(_BACKBONE): reshaped(foreign(tensor), sizes[start:end] or (1,), name)
        for name, tensor, (start, end) in zip(map(str, names), stored.values(), spans, strict=True)
        if name.startswith(_BACKBONE)
    }
    for root in [
        name.removesuffix("down_proj.weight") for name in tensors if name.endswith("experts.down_proj.weight")
    ]:
        fuse(tensors, f"{root}gate_proj.weight", f"{root}up_proj.weight", f"{root}gate_up_proj")
        tensors[f"{root}down_proj"] = tensors.pop(f"{root}down_proj.weight")
    return tensors
