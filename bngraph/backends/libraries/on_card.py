"""What libraries of arrays on a real GPU have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bngraph.backends.cuda.card import Card, card, cuda_errors
from bngraph.backends.cuda.counters import is_capturing
from bngraph.backends.interface import Form
from bngraph.backends.libraries.host import NUMPY
from bngraph.backends.libraries.strided import ALIGNMENT, extent, laid_over


class CardLibrary(ABC):
    def __init__(self, framework: str, index: int) -> None:
        self.name = f"{framework} on cuda:{index}"
        self.index = index

    @cached_property
    def gpu(self) -> Card:
        """Opened on first use, so that without CuPy a call can still go to another back end."""
        return card(self.index)

    @abstractmethod
    def form(self, array: Any) -> Form: ...

    @abstractmethod
    def address(self, array: Any) -> int: ...

    @abstractmethod
    def writable(self, array: Any) -> bool: ...

    @abstractmethod
    def empty(self, form: Form) -> Any: ...

    @abstractmethod
    def stream(self) -> int: ...

    @abstractmethod
    def view(self, buffer: Any, offset: int, form: Form) -> Any:
        """An array whose first element is `offset` bytes into an array of bytes."""

    def maker(self, form: Form) -> Callable[[], tuple[Any, int]]:
        return lambda: (array := self.empty(form), self.address(array))

    def activate(self) -> AbstractContextManager[object]:
        return self.gpu.activate()

    def counters(self, count: int, spare: int) -> int:
        with self.gpu.activate():
            return self.gpu.counters.address(count, self.stream(), spare)

    def capturing(self) -> bool:
        with cuda_errors("ask about a stream"), self.activate():
            return is_capturing(self.gpu.runtime, self.stream())

    def to_numpy(self, array: Any) -> NDArray[Any]:
        form = self.form(array)
        before, span = extent(form)
        staged = np.empty(span, np.uint8)
        self._copy(staged.ctypes.data, self.address(array) - before, span)
        return laid_over(staged, form)

    def from_numpy(self, array: NDArray[Any]) -> Any:
        return self._upload(array, NUMPY.form(array))

    def _upload(self, array: NDArray[Any], form: Form) -> Any:
        before, span = extent(form)
        skipped = (NUMPY.address(array) - before) % ALIGNMENT if span else 0
        padded = -(-(skipped + span) // ALIGNMENT) * ALIGNMENT
        staged = np.zeros(padded, np.uint8)
        laid_over(staged, form, skipped)[...] = array
        with self.activate():
            buffer = self.empty(Form((padded,), (1,), "uint8"))
            self._copy(self.address(buffer), staged.ctypes.data, padded)
            return self.view(buffer, skipped + before, form)

    def _copy(self, to: int, source: int, size: int) -> None:
        runtime = self.gpu.runtime
        if size:
            with cuda_errors("copy an array"), self.activate():
                runtime.memcpyAsync(to, source, size, runtime.memcpyDefault, self.stream())
                runtime.streamSynchronize(self.stream())
