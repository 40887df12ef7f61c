import os
import random
import sys

import pytest

# A back end that fails must fail its test, not hand the call to another.
os.environ["BNGRAPH_STRICT"] = "1"


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the big matrices whole")


def pytest_configure(config):
    config.addinivalue_line("markers", "sample(n): without --full, run a seeded sample of n cases")
    config.addinivalue_line("markers", "gpu: runs only where there is a card")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        from bngraph.backends.libraries import gpu_available

        if not gpu_available():
            pytest.skip("needs a GPU")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--full"):
        return
    matrices = {}
    for item in items:
        if item.get_closest_marker("sample"):
            matrices.setdefault(item.nodeid.partition("[")[0], []).append(item)
    dropped = set()
    for name, cases in matrices.items():
        count = min(cases[0].get_closest_marker("sample").args[0], len(cases))
        dropped |= set(cases) - set(random.Random(name).sample(cases, count))
    config.hook.pytest_deselected(items=[item for item in items if item in dropped])
    items[:] = [item for item in items if item not in dropped]


@pytest.fixture(autouse=True)
def _forget_temporary_files(tmp_path_factory):
    """Loading a user's file makes its neighbours importable, which must end with the test."""
    yield
    temporary = str(tmp_path_factory.getbasetemp())
    sys.path[:] = [folder for folder in sys.path if not str(folder).startswith(temporary)]


@pytest.fixture(scope="session")
def full(request):
    """Whether the big matrices run whole."""
    return request.config.getoption("--full")


@pytest.fixture(params=["cpu", "numpy"])
def host(request):
    """NumPy's arrays, on each back end that takes them."""
    from bngraph import use_backend
    from bngraph.backends.libraries import named_library

    with use_backend(request.param):
        yield named_library(request.param)


@pytest.fixture(params=["cpu", "numpy", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def library(request):
    """Each back end's array library, with `from_numpy` and `to_numpy`."""
    from bngraph import use_backend
    from bngraph.backends.libraries import named_library

    with use_backend("numpy" if request.param == "numpy" else None):
        yield named_library(request.param)
