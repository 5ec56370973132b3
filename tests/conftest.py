import functools

import pytest

import zoo


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Name in `tests.support.reference.MODELS` -> (transformers' model, the folder it saved, our model from it)."""
    reference = pytest.importorskip("tests.support.reference")

    @functools.cache
    def build(name):
        folder = tmp_path_factory.mktemp(name)
        peer = reference.save_model(name, folder)
        return reference.Saved(peer, folder, zoo.load(folder, dtype="float32"))

    return build


@pytest.fixture(scope="session")
def hybrid_folder(tmp_path_factory):
    """A tiny Qwen3.5-MoE with a tower and a tokenizer, made without torch."""
    from tests.support.tiny import HYBRID, write_checkpoint

    return write_checkpoint(HYBRID, tmp_path_factory.mktemp("hybrid"))


@pytest.fixture(scope="session")
def hybrid(hybrid_folder):
    return zoo.load(hybrid_folder, dtype="float32")


@pytest.fixture(scope="session")
def dense(tmp_path_factory):
    """A tiny Qwen3 with one windowed layer and a tokenizer, made without torch."""
    from tests.support.tiny import DENSE, write_checkpoint

    return zoo.load(write_checkpoint(DENSE, tmp_path_factory.mktemp("dense")), dtype="float32")
