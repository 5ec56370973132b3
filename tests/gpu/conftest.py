import pytest

from zoo.layers.kernels.dispatch import cuda_generation


@pytest.fixture(autouse=True)
def require_gpu():
    if not cuda_generation():
        pytest.skip("needs an NVIDIA GPU")
