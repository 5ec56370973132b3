import jax
import pytest


@pytest.fixture(scope="package", autouse=True)
def quick_compiling():
    """Nearly all the time here goes to compiling tiny programs that run once."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
