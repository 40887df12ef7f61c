import pytest
import torch

from tests.torch.emulated import emulated_kernels

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def launches():
    """CPU tensors run the generated kernels, whose launches are listed here."""
    with emulated_kernels() as launched:
        yield launched


def _device(name):
    if name == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    return name


@pytest.fixture(params=["cpu", CUDA])
def device(request):
    return _device(request.param)


@pytest.fixture(params=["cpu", "emulator", CUDA])
def any_device(request):
    """Like `device`, and also the CPU with emulated kernels, each of which takes a compile."""
    if request.param != "emulator":
        yield _device(request.param)
        return
    with emulated_kernels() as launched:
        yield "cpu"
        assert launched


@pytest.fixture
def card():
    return _device("cuda")
