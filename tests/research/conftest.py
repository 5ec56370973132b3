import pytest

from tests.research.support import with_blocks


@pytest.fixture(scope="package")
def linear(hybrid):
    """A tower, and two layers of DeltaNet with experts."""
    return with_blocks(hybrid, [0, 2])


@pytest.fixture(scope="package")
def plain(dense):
    """Two layers of full attention with a dense feed-forward."""
    return with_blocks(dense, [0, 0])
