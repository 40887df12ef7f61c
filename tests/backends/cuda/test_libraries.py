"""Host arrays: how they are described, viewed and refused."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import bngraph as bg
from bngraph.backends.interface import Form
from bngraph.backends.libraries import gpu_available, library_of, named_library, numpy_dtype

NUMPY, TORCH = named_library("numpy"), library_of(torch.zeros(1))
DTYPES = ["float16", "bfloat16", "float32", "float64", "bool", "uint8"]


def describe(array):
    library = library_of(array)
    return library.form(array), library.address(array)


@pytest.mark.parametrize("other", [None, 1.0, [1.0], "x", np.float32(1), memoryview(b"a")])
def test_other_objects_belong_to_no_library(other):
    assert library_of(other) is None


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("host", [NUMPY, TORCH], ids=["numpy", "torch"])
def test_host_arrays_are_viewed_not_copied(host, dtype):
    form = Form((2, 3, 4), (1, 8, 2), dtype)
    array = host.empty(form)
    view = host.to_numpy(array)
    assert library_of(array) is host
    assert host.gpu is None
    assert view.dtype == numpy_dtype(dtype)
    assert describe(array) == describe(view) == describe(host.from_numpy(view))
    assert host.form(array) == form
    assert host.address(array) % 16 == 0
    view[...] = 1
    assert array[1, 2, 3] == 1
    assert host.form(host.empty(Form((0, 3), (3, 1), dtype))).shape == (0, 3)


def test_strides_count_elements():
    x = np.zeros((4, 6), np.float32)
    assert NUMPY.form(x[::-1, ::2]) == ((4, 3), (-6, 2), "float32")
    assert NUMPY.address(x[::-1]) == NUMPY.address(x) + 72
    assert NUMPY.form(x.astype(np.complex64)).dtype == "complex64"
    assert TORCH.form(torch.zeros(2, dtype=torch.int64).expand(3, 2)) == ((3, 2), (0, 1), "int64")
    assert NUMPY.form(np.ndarray((1, 2), "f4", bytearray(8), strides=(3, 4))).shape == (1, 2)


def test_subclasses_are_plain_arrays():
    weight = torch.nn.Parameter(torch.ones(2))
    assert library_of(weight).to_numpy(weight).tolist() == [1, 1]
    records = np.ones(2).view(np.recarray)
    assert type(library_of(records).to_numpy(records)) is np.ndarray


def test_read_only_and_broadcast_arrays_are_not_writable():
    repeated = np.lib.stride_tricks.as_strided(np.zeros(1), (3,), (0,))
    assert [NUMPY.writable(each) for each in (repeated[:1], repeated)] == [True, False]
    assert not NUMPY.writable(np.frombuffer(bytes(8)))
    assert [TORCH.writable(torch.zeros(1).expand(n)) for n in (1, 3)] == [True, False]


def test_a_tensor_copies_only_what_it_cannot_view():
    assert TORCH.from_numpy(np.arange(3.0)[::-1]).tolist() == [2, 1, 0]
    assert TORCH.from_numpy(np.frombuffer(bytes(8))).tolist() == [0]


def fake_tensor():
    with torch._subclasses.FakeTensorMode():
        return torch.ones(2)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: np.ones(2, np.dtype("f4").newbyteorder()), "byte-swapped"),
        (lambda: np.ones(2, "f4,u1")["f0"], "not multiples of its item size"),
        (lambda: np.frombuffer(bytearray(9), "f4", offset=1), "not multiples of its item size"),
        (lambda: np.ma.ones(2), "masked"),
        (lambda: torch.eye(2).to_sparse(), "sparse_coo"),
        (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), "nested"),
        (lambda: torch.ones(2, dtype=torch.complex64).conj().imag, "resolve_neg"),
        (lambda: torch.ones(2, device="meta"), "device meta"),
        (lambda: torch.frombuffer(bytearray(9), dtype=torch.float32, offset=1), "not a multiple"),
        (lambda: torch.vmap(describe)(torch.ones(2, 2)), "no memory of its own"),
        (fake_tensor, "no memory of its own"),
    ],
)
def test_an_array_that_cannot_be_described_is_refused(make, message):
    with pytest.raises(bg.ArrayError, match=message):
        describe(make())


@pytest.mark.parametrize("host", [NUMPY, TORCH], ids=["numpy", "torch"])
def test_lack_of_host_memory_is_a_clean_error(host):
    with pytest.raises(bg.BackendError, match="out of memory"):
        host.empty(Form((1 << 58,), (1,), "float32"))


def test_an_unknown_or_absent_back_end_is_named():
    with pytest.raises(bg.OptionError, match="numpy, cuda, emulator"):
        named_library("tpu")
    if not gpu_available():
        with pytest.raises(bg.BackendError, match="CuPy"):
            named_library("cuda")


def test_numpy_users_import_no_framework_and_looking_for_a_card_is_quiet():
    script = """
import sys, numpy
from bngraph.backends.libraries import gpu_available, library_of
library_of(numpy.ones(1)), library_of([1])
assert not {"torch", "cupy", "ml_dtypes"} & set(sys.modules)
gpu_available()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
