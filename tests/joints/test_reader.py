"""A checkpoint reader that is defined here, and nowhere in the package, works everywhere."""

import dataclasses

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import zoo
from tests.support.compare import assert_close
from tests.support.devices import on_devices
from tests.support.tiny import picture, token_ids
from tests.support.training import chat

IDS, OPTIONS = token_ids(1, 12), {"max_new_tokens": 4, "ignore_eos": True, "logprobs": True}


@dataclasses.dataclass
class Member(zoo.Tensor):
    path: object
    name: str
    dtype: np.dtype
    shape: tuple

    def read(self, rows=None):
        with np.load(self.path) as archive:
            return archive[self.name][slice(None) if rows is None else slice(rows.start, rows.stop)]


class Archive(zoo.Reader, suffix=".npz"):
    """One NumPy archive, in which the small files are arrays of bytes."""

    def __init__(self, path):
        self.path = path

    def files(self):
        with np.load(self.path) as archive:
            return {name.removeprefix("file:"): archive[name].tobytes() for name in archive if name.startswith("file:")}

    def tensors(self, wanted):
        with np.load(self.path) as archive:
            names = [name for name in archive if not name.startswith("file:")]
            return {name: Member(self.path, name, archive[name].dtype, archive[name].shape) for name in names}


def write_archive(folder, file, **more):
    small = {
        f"file:{path.name}": np.fromfile(path, np.uint8) for path in folder.iterdir() if path.suffix != ".safetensors"
    }
    np.savez(file, **load_file(folder / "model.safetensors"), **small, **more)
    return file


@pytest.fixture(scope="module")
def archive(hybrid_folder, tmp_path_factory):
    return write_archive(
        hybrid_folder, tmp_path_factory.mktemp("archive") / "model.npz", **{"mtp.fc.weight": np.ones(3)}
    )


def test_it_gives_the_same_model_which_resumes_the_same_job(archive, hybrid, tmp_path):
    model, rows = zoo.load(archive, dtype="float32"), [{"prompt": "What?", "images": [picture(32, 32)]}]
    jax.tree.map(np.testing.assert_array_equal, model.params, hybrid.params)
    model.run_job(rows, tmp_path / "out.jsonl", **OPTIONS)
    assert_close(
        next(zoo.read_results(tmp_path / "out.jsonl"))["logprobs"], hybrid.generate(**rows[0], **OPTIONS).logprobs
    )
    assert hybrid.run_job(rows, tmp_path / "out.jsonl", **OPTIONS).resumed == 1


@pytest.mark.parametrize(
    "options", [{"quantize": "int4"}, {"only": "text"}, {"disk_experts": True, "expert_cache_size": 4}], ids=str
)
def test_the_options_of_load_and_inspect_apply(archive, hybrid_folder, options):
    ours, usual = (zoo.load(source, dtype="float32", **options) for source in (archive, hybrid_folder))
    assert_close(ours.logits(IDS), usual.logits(IDS))
    report = zoo.inspect(archive, dtype="float32", **options)
    assert report.problems == () and report.plan.weights == ours.plan().weights


def test_it_trains_and_saves_as_safetensors_with_its_unused_tensors(archive, tmp_path):
    trained = zoo.finetune(
        zoo.load(archive, dtype="float32"), [{"messages": chat("a", "b")}], tmp_path, steps=1, overwrite=True
    )
    jax.tree.map(np.testing.assert_array_equal, zoo.load(tmp_path / "model", dtype="float32").params, trained.params)
    assert load_file(tmp_path / "model/model.safetensors")["mtp.fc.weight"].tolist() == [1, 1, 1]


def test_its_tensors_are_checked(hybrid_folder, tmp_path):
    with pytest.raises(zoo.CheckpointError, match=r"unexpected tensors \(1\): stray"):
        zoo.load(write_archive(hybrid_folder, tmp_path / "model.npz", stray=np.ones(1)))
    with pytest.raises(zoo.CheckpointError, match="does not exist"):
        zoo.load(tmp_path / "absent.npz")


def test_a_mesh(archive):
    on_devices(2, check_a_mesh, str(archive))


def check_a_mesh(archive):
    assert_close(*(zoo.load(archive, mesh=mesh).logits(IDS) for mesh in ("expert=2", "single")))
