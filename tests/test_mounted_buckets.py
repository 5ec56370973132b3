"""Saving on a disk that renames no directory, as gcsfuse, and after a kill."""

import errno
import os
import subprocess
import sys
import time

import pytest

import zoo
from tests.support.jobs import folder_of
from tests.support.training import chat
from zoo.files import remove_leftovers, staged

KILLED_WHILE_SAVING = """
import os, signal, sys, zoo, zoo.checkpoint.write
zoo.checkpoint.write._publish = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
zoo.load(sys.argv[1]).save(sys.argv[2])
"""


@pytest.fixture
def no_directory_renames(monkeypatch):
    def refusing(rename):
        def checked(source, *arguments, **options):
            if os.path.isdir(source):
                raise OSError(errno.EMFILE, "Too many open files")
            return rename(source, *arguments, **options)

        return checked

    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))


@pytest.mark.usefixtures("no_directory_renames")
def test_a_run_saves_and_resumes_without_renaming_a_directory(dense, tmp_path):
    rows = [{"messages": chat("a", "b")}]
    zoo.finetune(dense, rows, tmp_path, steps=3, save_every=1)
    # As a kill leaves a checkpoint that was begun.
    (tmp_path / "checkpoints/4/state").mkdir(parents=True)
    (tmp_path / "checkpoints/4.partial").touch()
    zoo.finetune(dense, rows, tmp_path, steps=4, resume=True)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["3", "4"]
    assert zoo.load(tmp_path / "model").config == dense.config


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_the_next_save_clears_what_a_killed_one_left(dense, tmp_path):
    command = [sys.executable, "-c", KILLED_WHILE_SAVING, folder_of(dense), str(tmp_path / "saved")]
    assert subprocess.run(command, timeout=300).returncode == -9 and list(tmp_path.rglob(".saving-*"))
    with pytest.raises(zoo.CheckpointError, match=r"has no config\.json"):
        zoo.load(tmp_path / "saved")
    dense.save(tmp_path / "saved")
    assert not list(tmp_path.rglob(".saving-*"))


@pytest.mark.skipif(os.name != "posix", reason="needs locks")
def test_only_what_was_abandoned_is_cleared(tmp_path):
    mine, recent, old = (tmp_path / f".saving-{end}" for end in ("notes", "0" * 32, "1" * 32))
    for path in (mine, recent, old):
        path.touch()
    os.utime(old, (0, time.time() - 7200))
    with staged(tmp_path) as live:
        remove_leftovers(tmp_path, shared=True)
        assert set(tmp_path.iterdir()) == {mine, recent, live}
        remove_leftovers(tmp_path)
        assert set(tmp_path.iterdir()) == {mine, live}
