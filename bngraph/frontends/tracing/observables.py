"""Dtypes and devices, which are decided only when the code looks at them."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from bngraph.frontends.traces import Circumstance
from bngraph.frontends.tracing.session import ACTIVE

_DEVICES = {"cpu": "cpu", "cuda": "cuda:0", "mps": "mps:0", "xpu": "xpu:0", "meta": "meta"}
_FLOATS = ("float64", "float32", "float16", "bfloat16")


class OpenChoice:
    """One of `names`, of which the first is the usual one."""

    def __init__(
        self, subject: str, names: tuple[str, ...], circumstance: Callable[[str], Circumstance]
    ) -> None:
        self.subject, self.names = subject, names
        self._circumstances = {name: circumstance(name) for name in names[1:]}

    @property
    def name(self) -> str:
        return next(filter(self.is_named, self.names[1:]), self.names[0])

    def is_named(self, name: str) -> bool:
        session, others = ACTIVE.get(), dict(self._circumstances)
        if (own := others.pop(name, None)) is None:
            return name in self.names and self.name == name
        chosen = [each for each in others.values() if each in session.circumstances]
        return not session.ask(chosen[0]) if chosen else session.ask(own)

    def equals(self, other: "OpenChoice") -> bool:
        if other.subject == self.subject:
            return True
        both = " and ".join(sorted([self.subject, other.subject]))
        differ = Circumstance(f"{both} differ in dtype", f"{both} have one dtype", "float32")
        return not ACTIVE.get().ask(differ)


def float_dtype_of(subject: str, *, with_bfloat16: bool) -> OpenChoice:
    names = (*_FLOATS[1:], _FLOATS[0]) if ACTIVE.get().on_card else _FLOATS
    return OpenChoice(
        subject,
        tuple(name for name in names if with_bfloat16 or name != "bfloat16"),
        lambda name: Circumstance(f"{subject} is {name}", f"{subject} is not {name}", name),
    )


DEVICE = OpenChoice(
    "the device",
    tuple(_DEVICES),
    lambda name: Circumstance(f"the arrays are on {name}", "the arrays are on the CPU"),
)


class Undecided:
    """Stands in for a dtype or a device. Handing it on to a traced function decides nothing."""

    def __init__(self, choice: OpenChoice, values: Mapping[str, Any]) -> None:
        self.choice, self._values = choice, values

    @property
    def usual(self) -> Any:
        return self._values[self.choice.names[0]]

    @property
    def decided(self) -> Any:
        return self._values[self.choice.name]

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self.usual)

    def __getattr__(self, name: str) -> Any:
        if name in ("dtype", "__numpy_dtype__") and isinstance(self.usual, np.dtype | type):
            return np.dtype(self.decided)
        answers = {key: getattr(value, name) for key, value in self._values.items()}
        if name == "type" and isinstance(self.usual, np.dtype):
            return _UndecidedScalarType(self.choice, answers)
        first = answers[self.choice.names[0]]
        return (
            first if all(each is first for each in answers.values()) else answers[self.choice.name]
        )

    def __eq__(self, other: object) -> bool:
        ACTIVE.get().account_for_operation()
        if type(other) is type(self):
            return self.choice.equals(other.choice)
        other = getattr(other, "real_function", other)
        return any(self.choice.is_named(n) for n, value in self._values.items() if value == other)

    def __hash__(self) -> int:
        return hash(self.decided)

    def __repr__(self) -> str:
        return repr(self.decided)

    def __format__(self, specification: str) -> str:
        return format(str(self), specification)

    def __str__(self) -> str:
        return str(self.decided)


class _UndecidedScalarType(Undecided):
    def __call__(self, value: Any) -> Any:
        """As in `x.dtype.type(N)`, which changes nothing over the reals."""
        return value.astype(self) if hasattr(value, "astype") else np.float64(value)


def is_undecided(value: object) -> bool:
    return issubclass(type(value), Undecided)


def _observed(choice: OpenChoice, values: Mapping[str, Any]) -> Any:
    session = ACTIVE.get()
    session.has_deferred = True
    return values[choice.name] if session.eager else Undecided(choice, values)


def _is_read_by_a_library() -> bool:
    frame: Any = sys._getframe(1)
    while frame.f_globals.get("__name__", "").startswith("bngraph."):
        frame = frame.f_back
    return id(frame.f_globals) not in ACTIVE.get().namespaces


def observed_dtype(dtype: OpenChoice | str, real: Callable[[str], Any]) -> Any:
    """A library's own Python code is followed with one dtype for all arrays."""
    if isinstance(dtype, str):
        return real(dtype)
    if _is_read_by_a_library():
        return real(float_dtype_of("each array", with_bfloat16=len(dtype.names) > 3).name)
    return _observed(dtype, {name: real(name) for name in dtype.names})


def observed_device() -> Any:
    devices = {name: sys.modules["torch"].device(text) for name, text in _DEVICES.items()}
    if ACTIVE.get().on_card:
        return devices["cuda"]
    return devices["cpu"] if _is_read_by_a_library() else _observed(DEVICE, devices)


def observed_flag(text: str, usual: bool) -> bool:
    """Any other yes or no."""
    true, false = text, f"not {text}"
    other = Circumstance(false, true) if usual else Circumstance(true, false)
    return usual != ACTIVE.get().ask(other)
