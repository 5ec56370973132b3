"""Metadata of real checkpoints, kept outside the repository in the folder that ZOO_PUBLISHED names."""

import gzip
import os
from pathlib import Path

import pytest


def published_folder(name):
    root = os.environ.get("ZOO_PUBLISHED")
    if not root:
        pytest.skip("set ZOO_PUBLISHED to a folder of published checkpoint metadata")
    return Path(root) / name


def published_files(name):
    """File name -> content, with gzipped files unpacked."""
    files = {}
    for path in published_folder(name).iterdir():
        if path.suffix == ".gz":
            files[path.stem] = gzip.decompress(path.read_bytes())
        elif path.is_file():
            files[path.name] = path.read_bytes()
    return files
