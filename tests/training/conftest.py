import dataclasses

import pytest

import zoo
from tests.support.tiny import DENSE, write_checkpoint


@pytest.fixture(scope="session")
def small_folder(tmp_path_factory):
    """One layer, since every run compiles its own step."""
    config = dataclasses.replace(DENSE, decoder=dataclasses.replace(DENSE.decoder, blocks=DENSE.decoder.blocks[:1]))
    return write_checkpoint(config, tmp_path_factory.mktemp("small"))


@pytest.fixture(scope="session")
def small(small_folder):
    return zoo.load(small_folder, dtype="float32")
