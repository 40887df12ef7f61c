import pytest

from bngraph.backends.emulator import Emulator, prewarm
from bngraph.backends.libraries import named_library
from tests.backends.cuda import kernels
from tests.backends.cuda.mock_cuda import install, torch_library


@pytest.fixture(params=[0, 1, 2, pytest.param("cuda", marks=pytest.mark.gpu)])
def on_gpu(request):
    """The emulator in each order of threads, and a card."""
    if request.param == "cuda":
        return named_library("cuda")
    prewarm(kernels.ALL)
    return Emulator(seed=request.param)


@pytest.fixture
def mock_cuda(monkeypatch):
    yield from install(monkeypatch)


@pytest.fixture(params=["cupy", "torch"])
def mocked(request, mock_cuda, monkeypatch):
    if request.param == "cupy":
        return named_library("cuda")
    return torch_library(mock_cuda, monkeypatch)
