"""A CUDA driver and runtime with two emulated devices, behind the real CuPy and PyTorch.

It enforces the rules that the launcher must keep: a current context, the opt-in to large shared
memory, no allocation or wait during a capture. Each call is first made to CuPy's real binding,
which checks its name and arguments before it finds that there is no driver.
"""

import ctypes
import itertools
import threading
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import numpy as np
import pytest

from bngraph.backends import libraries
from bngraph.backends.cuda import card, driver, nvrtc, preparing
from bngraph.backends.emulator import Emulator
from bngraph.backends.emulator.compiler import entry
from bngraph.backends.interface import Form
from bngraph.backends.libraries.strided import extent
from bngraph.bench.skeletons import ROOMY as DEVICE

CONTEXTS = (0xC0, 0xC1)
ATTRIBUTES = {  # by the numbers of cudaDeviceAttr in driver_types.h
    16: DEVICE.sm_count,
    36: 2_500_000,
    37: 160,
    38: DEVICE.l2_bytes,
    39: DEVICE.threads_per_sm,
    81: DEVICE.shared_per_sm,
    95: 1,
    97: DEVICE.shared_per_block,
}


class ThreadState(threading.local):
    context = 0
    stream = 0
    capture_mode = 0


class MockCuda:
    def __init__(self):
        self.emulator = Emulator(DEVICE, seed=2)
        self.thread = ThreadState()
        self.sources, self.functions, self.modules = {}, [None], [None]
        self.captures, self.capture_ids = {}, itertools.count(1)
        self.allocations, self.launches, self.graph_pool = [], [], []
        self.version, self.arch, self.destroyed_streams = 13000, 90, []
        # The kinds of launch that it refuses: `True` for cooperative ones, `False` for the others.
        self.refused = set()
        self.events, self.milliseconds = {}, len

    def allocate(self, size):
        array = self.emulator.empty(Form((size,), (1,), "uint8"))
        if self.captures:
            self.graph_pool.append(array)
        return array

    def require(self, condition, error):
        if not condition:
            raise RuntimeError(error)

    def queue(self, stream, work):
        self.captures[stream][1].append(work) if stream in self.captures else work()

    @contextmanager
    def on_stream(self, stream):
        previous, self.thread.stream = self.thread.stream, stream
        try:
            yield
        finally:
            self.thread.stream = previous

    @contextmanager
    def capturing(self, stream):
        """Yields the graph: a list of functions to call."""
        self.captures[stream] = (next(self.capture_ids), [])
        try:
            with self.on_stream(stream):
                yield self.captures[stream][1]
        finally:
            del self.captures[stream]

    # The driver

    def ctxGetCurrent(self):
        return self.thread.context

    def ctxSetCurrent(self, context):
        self.thread.context = context

    def moduleLoadData(self, image):
        self.require(self.thread.context, "CUDA_ERROR_INVALID_CONTEXT")
        self.require(image.startswith(b"\x7fELF"), "CUDA_ERROR_INVALID_IMAGE")
        self.modules.append((self.thread.context, self.sources[image]))
        return len(self.modules) - 1

    def moduleGetFunction(self, module, name):
        context, source = self.modules[module]
        self.require(name == source.name, "CUDA_ERROR_NOT_FOUND")
        self.functions.append(SimpleNamespace(context=context, source=source, shared=48 << 10))
        return len(self.functions) - 1

    def funcGetAttribute(self, attribute, function):
        return {1: 0}[attribute]

    def funcSetAttribute(self, function, attribute, value):
        self.require(attribute == 8 and value <= DEVICE.shared_per_block, "INVALID_VALUE")
        self.functions[function].shared = value

    def kernel(self, handle, shared):
        function = self.functions[handle]
        self.require(function.context == self.thread.context, "CUDA_ERROR_INVALID_HANDLE")
        self.require(shared <= function.shared, "CUDA_ERROR_INVALID_VALUE")
        return self.emulator.load([function.source])[0]

    def occupancyMaxActiveBlocksPerMultiprocessor(self, function, threads, shared):
        return self.kernel(function, shared).resident_blocks(threads, shared) // DEVICE.sm_count

    def launchKernel(self, *arguments):
        assert arguments[-1] == 0
        self.launch(*arguments[:-1], cooperative=False)

    def launchCooperativeKernel(self, *arguments):
        self.launch(*arguments, cooperative=True)

    def launch(self, function, blocks, y, z, threads, ty, tz, shared, stream, table, cooperative):
        assert (y, z, ty, tz) == (1, 1, 1, 1)
        kernel = self.kernel(function, shared)
        too_large = cooperative and blocks > kernel.resident_blocks(threads, shared)
        too_large |= cooperative in self.refused
        self.require(not too_large, "CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE")
        size = entry(self.functions[function].source).argument_bytes
        packed = ctypes.string_at(ctypes.c_void_p.from_address(table).value, size)
        self.launches.append(stream)
        self.queue(stream, lambda: kernel.launch(blocks, threads, shared, packed, 0, cooperative))

    def cuStreamGetCaptureInfo_v2(self, stream, status, identity, graph, dependencies, count):
        identity._obj.value = self.captures[stream.value][0]

    def cuStreamGetId(self, stream, identity):
        self.require(stream.value not in self.captures, "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED")
        own = threading.get_ident() if stream.value == 2 else stream.value
        identity._obj.value = own + (self.destroyed_streams.count(stream.value) << 56)

    def cuDriverGetVersion(self, version):
        version._obj.value = self.version

    def cuInit(self, flags):
        assert flags == 0

    def cuDeviceGetCount(self, count):
        count._obj.value = len(CONTEXTS)

    def cuDeviceGet(self, device, index):
        device._obj.value = index

    def cuDeviceGetName(self, name, length, device):
        name.value = DEVICE.name.encode()

    def cuDeviceGetAttribute(self, value, attribute, device):
        value._obj.value = {75: self.arch // 10, 76: self.arch % 10}[attribute]

    def cuThreadExchangeStreamCaptureMode(self, mode):
        mode._obj.value, self.thread.capture_mode = self.thread.capture_mode, mode._obj.value

    # The runtime

    def getDeviceCount(self):
        return len(CONTEXTS)

    def getDevice(self):
        return CONTEXTS.index(self.thread.context or CONTEXTS[0])

    def setDevice(self, index):
        self.require(index < len(CONTEXTS), "cudaErrorInvalidDevice")
        self.thread.context = CONTEXTS[index]

    def runtimeGetVersion(self):
        return 13000

    def deviceGetAttribute(self, attribute, index):
        return ATTRIBUTES[attribute]

    def getDeviceProperties(self, index):
        return {"name": DEVICE.name.encode(), "major": self.arch // 10, "minor": self.arch % 10}

    def malloc(self, size):
        allowed = not self.captures or self.thread.capture_mode == 2
        self.require(allowed, "cudaErrorStreamCaptureUnsupported")
        self.allocations.append(self.allocate(size))
        return self.emulator.address(self.allocations[-1])

    def memsetAsync(self, address, value, size, stream):
        self.queue(stream, lambda: ctypes.memset(address, value, size))

    def memcpyAsync(self, to, source, size, kind, stream):
        self.queue(stream, lambda: ctypes.memmove(to, source, size))

    def streamSynchronize(self, stream):
        self.require(stream not in self.captures, "cudaErrorStreamCaptureUnsupported")

    def eventCreate(self):
        self.events[len(self.events) + 1] = None
        return len(self.events)

    def eventRecord(self, event, stream):
        self.require(stream not in self.captures, "an event in a capture has no time")
        self.events[event] = len(self.emulator.launches)

    def eventSynchronize(self, event):
        self.require(not self.captures, "cudaErrorStreamCaptureUnsupported")

    def eventElapsedTime(self, start, end):
        return self.milliseconds(self.emulator.launches[self.events[start] : self.events[end]])

    def eventDestroy(self, event):
        self.events[event] = "destroyed"

    def streamIsCapturing(self, stream):
        self.require(stream or not self.captures, "cudaErrorStreamCaptureImplicit")
        return stream in self.captures


class Binding:
    """One of CuPy's modules, with its constants and signatures and the mock's behaviour."""

    def __init__(self, real, mock):
        self._real, self._mock = real, mock

    def __getattr__(self, name):
        real = getattr(self._real, name)
        if not callable(real):
            return real

        def call(*arguments):
            with suppress(RuntimeError):
                real(*arguments)
            return getattr(self._mock, name)(*arguments)

        return call


def install(monkeypatch):
    cupy = pytest.importorskip("cupy")
    with suppress(OSError):
        driver.cuda_driver()
        pytest.skip("a real driver would act on the mock's handles")
    from bngraph.backends.libraries.cupy import cupy_library

    mock = MockCuda()
    compile_images = nvrtc.Nvrtc.cached_images

    def remember_sources(self, sources, arch):
        images = compile_images(self, sources, arch)
        mock.sources.update(zip(images, sources, strict=True))
        return images

    def alloc(size):
        try:
            array = mock.allocate(size)
        except RuntimeError:
            raise cupy.cuda.memory.OutOfMemoryError(size, 0) from None
        address, device = mock.emulator.address(array), mock.getDevice()
        return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address, size, array, device), 0)

    monkeypatch.setattr(nvrtc.Nvrtc, "cached_images", remember_sources)
    monkeypatch.setattr(driver, "cuda_driver", lambda: mock)
    # Most tests count launches, and a trial would add its own.
    monkeypatch.setattr(preparing, "check_new_kernels", lambda *_: None)
    monkeypatch.setattr(cupy.cuda, "driver", Binding(cupy.cuda.driver, mock))
    monkeypatch.setattr(cupy.cuda, "runtime", Binding(cupy.cuda.runtime, mock))
    monkeypatch.setattr(cupy.cuda, "alloc", alloc)
    monkeypatch.setattr(
        cupy.cuda, "get_current_stream", lambda device: SimpleNamespace(ptr=mock.thread.stream)
    )
    remembered = (card.card, card.cupy_cuda, cupy_library, libraries.gpu_available)
    for function in remembered:
        function.cache_clear()
    yield mock
    for function in remembered:
        function.cache_clear()


def torch_library(mock, monkeypatch):
    """`TorchCudaLibrary`, over CPU tensors whose memory is the mock device's."""
    import torch

    from bngraph.backends.libraries.pytorch import TorchCudaLibrary

    def empty_strided(shape, strides, *, dtype, device):
        assert device == card_0
        size = extent(Form(shape, strides, str(dtype).removeprefix("torch.")))[1]
        try:
            memory = np.asarray(mock.allocate(max(size, 16)).allocation)
        except RuntimeError:
            raise torch.OutOfMemoryError("CUDA out of memory") from None
        return torch.from_numpy(memory).view(dtype).as_strided(shape, strides)

    def on_current_device(shape, strides, dtype):
        return torch.empty_strided(shape, strides, dtype=dtype, device=card_0)

    card_0 = torch.device("cuda", 0)
    monkeypatch.setattr(torch, "empty_strided", empty_strided)
    monkeypatch.setattr(torch._C._dynamo.guards, "_empty_strided_cuda", on_current_device)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", mock.getDevice, raising=False)
    monkeypatch.setattr(
        torch._C, "_cuda_getCurrentRawStream", lambda index: mock.thread.stream, raising=False
    )
    library = TorchCudaLibrary(0)
    monkeypatch.setitem(libraries._finders, torch.Tensor, lambda _: library)
    return library
