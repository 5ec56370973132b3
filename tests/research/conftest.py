import jax
import pytest

from tests.research.support import with_blocks


@pytest.fixture(scope="package", autouse=True)
def quick_compiling():
    """Nearly all the time here goes to compiling tiny programs that run once."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture(scope="package")
def linear(hybrid):
    """A tower, and two layers of DeltaNet with experts."""
    return with_blocks(hybrid, [0, 2])


@pytest.fixture(scope="package")
def plain(dense):
    """Two layers of full attention with a dense feed-forward."""
    return with_blocks(dense, [0, 0])
