import pytest


@pytest.fixture(scope="session")
def original(hybrid_folder):
    """A Qwen3.5-MoE folder in the published layout. Tests change copies of it."""
    return hybrid_folder
