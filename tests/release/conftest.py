import shutil
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def in_a_copy_of_the_files(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("files"), tmp_path / "files"))
