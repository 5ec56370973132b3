"""A run in a bucket, which is fsspec's store in memory. Orbax writes to a disk, from which its files are copied."""

import contextlib
import json
import os
import tempfile
import types

import fsspec
import jax
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import zoo
from tests.support.training import chat, failing_at, logged
from zoo.training import buckets, checkpoints
from zoo.training.run_folder import RunFolder

ROWS = [{"messages": chat(word, word.upper())} for word in ("ant", "bee", "cat")]
RECIPE = {"steps": 5, "batch_size": 1, "save_every": 1}


class Bucket(MemoryFileSystem):
    """Under a scheme that Orbax's paths take, and that no client installed here serves."""

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(os.fspath(path).removeprefix("az://") if "://" in str(path) else path)

    def _open(self, path, mode="rb", **options):
        assert mode in ("rb", "wb")
        return super()._open(path, mode, **options)

    def glob(self, path, **options):
        return [name.lstrip("/") for name in super().glob(path, **options)]


def bucket_in_memory(monkeypatch):
    fsspec.register_implementation("az", Bucket, clobber=True)
    store, checkpointer = fsspec.filesystem("az"), checkpoints._checkpointer

    @contextlib.contextmanager
    def through_a_disk(temporary):
        def save(url, args):
            assert str(url).startswith("az://") and not store.exists(url)
            real.save(f"{disk}/step", args=args)
            store.put(f"{disk}/step", str(url), recursive=True)

        def restore(url, args):
            store.get(f"{url}/", f"{disk}/step/", recursive=True)
            return real.restore(f"{disk}/step", args=args)

        with checkpointer(temporary) as real, tempfile.TemporaryDirectory() as disk:
            yield types.SimpleNamespace(save=save, restore=restore)

    monkeypatch.setattr(buckets, "_SCHEMES", ("az",))
    monkeypatch.setattr(checkpoints, "_checkpointer", through_a_disk)
    return store


def test_a_run_resumes_from_a_bucket_and_leaves_its_result_there(small, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = zoo.finetune(small, ROWS, f"file://{tmp_path}/local", **RECIPE)
    store, url = bucket_in_memory(monkeypatch), f"az://bucket/{tmp_path.name}"
    with pytest.raises(ConnectionError):
        zoo.finetune(small, ROWS, url, callback=failing_at(3), **RECIPE)
    # As a kill leaves a checkpoint that was begun.
    store.pipe({f"{url}/checkpoints/4/state/part": b"?", f"{url}/checkpoints/4.partial": b"", f"{url}/mine": b""})
    steps = []
    zoo.finetune(small, ROWS, url, callback=lambda record: steps.append(record["step"]), **RECIPE)
    store.get(url, str(copy := tmp_path / "copy"), recursive=True)
    assert steps == [4, 5] and logged(copy) == logged(tmp_path / "local")
    assert sorted(os.listdir(copy / "checkpoints")) == ["4", "5"] and sorted(os.listdir()) == ["copy", "local"]
    assert sorted(os.listdir(copy / "model")) == sorted(os.listdir("local/model"))
    jax.tree.map(np.testing.assert_array_equal, zoo.load(copy / "model").params, expected.params)

    with pytest.raises(zoo.CheckpointError, match="whose steps was 5"):
        zoo.finetune(small, ROWS, url, **RECIPE | {"steps": 6})
    store.pipe(f"{url}/model/rows.jsonl", json.dumps(ROWS[0]).encode())
    with pytest.raises(zoo.InputError, match="overwrite would remove"):
        zoo.finetune(small, f"{url}/model/rows.jsonl", url, overwrite=True)
    with RunFolder(url).claimed({}, dict, resume=False, overwrite=True):
        assert [name.rpartition("/")[2] for name in store.find(url)] == ["mine", "run.json"]


def test_another_store_is_refused(small):
    with pytest.raises(zoo.CheckpointError, match="local folder or a gs:// URL, not memory://"):
        zoo.finetune(small, ROWS, "memory://run")
