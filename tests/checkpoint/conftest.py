import pytest

from tests.support.tiny import HYBRID, write_checkpoint


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    """A Qwen3.5-MoE folder in the published layout. Tests change copies of it."""
    return write_checkpoint(HYBRID, tmp_path_factory.mktemp("original"))
