"""Records one module's own forward as calls, with guards that say when the record still holds.

`torch.fx` would fix whatever the forward reads at that moment: `self.training`, a random number,
the absence of a hook. Here every function that it calls is recorded and called again, every
attribute that it reads is guarded, and whatever is neither makes the forward `Unrecordable`.
"""

import builtins
import dis
import inspect
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from bngraph.torch.guards import (
    MISSING,
    Guard,
    has_children,
    is_equal,
    is_instance,
    is_quiet,
    lacks_own,
    look_up,
)
from bngraph.torch.steps import (
    AttributeRead,
    Path,
    RecordedStep,
    StepStandIn,
    StepValue,
    Unrecordable,
    is_constant,
    meaning_of,
    record,
)
from bngraph.torch.subclassing import CONVERTED, ORIGINALS

_PURE_BUILTINS = ("range", "len", "enumerate", "zip", "reversed", "getattr", "int", "float", "sum")
_SIDE_EFFECTS = ("STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT", "MATCH")
_CONTAINERS = (nn.Sequential, nn.ModuleList)


class ForwardRecording:
    """The forward of `module` on its required arguments, with every `training` flag as given."""

    def __init__(self, module: nn.Module, forward: Any, training: bool) -> None:
        self.module, self.training = module, training
        self._guards: dict[Path, list[Guard]] = {}
        # The modules that the steps so far have used, and whether one of those has a hook.
        self._used: set[Path] = set()
        self._steps_seen, self._is_hooked = 0, False
        parameters = list(inspect.signature(forward, follow_wrapped=False).parameters.values())[1:]
        if any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters):
            raise Unrecordable("it takes *args or **kwargs")
        self.steps = [RecordedStep(None) for each in parameters if each.default is each.empty]
        arguments = [StepValue(self.steps, step) for step in self.steps]
        self.arity = len(arguments)
        self.returned = meaning_of(self.rebound(forward)(_Module(self, ()), *arguments))

    def guard(self, path: Path, test: Callable[[Any, Any], bool], expected: Any) -> None:
        """Guards run in order, so a module's comes before those of its attributes."""
        guard, weakest = Guard(path, test, expected), Guard(path, is_instance, nn.Module)
        own = self._guards.setdefault(path, [])
        if guard in own or (guard == weakest and own):
            return
        if test is is_quiet and weakest in own:
            own[own.index(weakest)] = guard
        else:
            own.append(guard)

    @property
    def guards(self) -> tuple[Guard, ...]:
        return tuple(
            guard for path in sorted(self._guards, key=len) for guard in self._guards[path]
        )

    def rebound(self, function: Any) -> Callable[..., Any]:
        """`function`, seeing stand-ins for all that lies outside it."""
        if not isinstance(function, FunctionType):
            raise Unrecordable("it is not a Python function")
        _check_code(function.__code__)
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        if not is_constant(defaults):
            raise Unrecordable("a default argument of it can change")
        free = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        cells = tuple(CellType(_outside(self.steps, n, cell.cell_contents)) for n, cell in free)
        scope = _Globals(self.steps, function.__globals__)
        copy = FunctionType(function.__code__, scope, None, function.__defaults__, cells)
        copy.__kwdefaults__ = function.__kwdefaults__
        return copy

    def read(self, owner: Path, name: str) -> Any:
        path, holder = (*owner, name), look_up(self.module, owner)
        value = self.training if name == "training" else look_up(self.module, path)
        if isinstance(value, nn.Module):
            self.guard(path, is_instance, nn.Module)
            return _Module(self, path)
        if name not in vars(holder):
            declared = inspect.getattr_static(type(holder), name, None)
            if isinstance(declared, FunctionType) and not owner:
                self.guard(owner, lacks_own, name)
                return MethodType(self.rebound(declared), _Module(self, ()))
            own_getattr = type(holder).__getattr__ is not nn.Module.__getattr__
            if (own_getattr and value is MISSING) or inspect.isdatadescriptor(declared):
                raise Unrecordable(f"it reads {name}, which is computed")
            if hasattr(declared, "__get__"):
                return record(self.steps, getattr, _Module(self, owner), name)
        if not (value is MISSING or is_constant(value) or _is_function(value)):
            self.guard(path, is_instance, torch.Tensor if torch.is_tensor(value) else type(value))
            return record(self.steps, getattr, _Module(self, owner), name)
        if name != "training" and self.may_have_changed(owner):
            raise Unrecordable(f"it reads {name} after a call that may have set it")
        self.guard(path, is_equal, value)
        if value is MISSING:
            raise AttributeError(name)
        return value if is_constant(value) else StepStandIn(self.steps, value)

    def may_have_changed(self, owner: Path) -> bool:
        """Guards run first. A call may set the module's own attributes, and a hook anyone's."""
        used = [
            each.path
            for step in self.steps[self._steps_seen :]
            for each in step.operands()
            if isinstance(each, AttributeRead) and (each.path or step.function is not getattr)
        ]
        modules = (inner for path in used for inner in look_up(self.module, path).modules())
        self._is_hooked |= any(each._forward_hooks or each._forward_pre_hooks for each in modules)
        self._steps_seen = len(self.steps)
        self._used.update(used)
        return self._is_hooked or any(owner[:n] in self._used for n in range(len(owner) + 1))


def _is_function(value: object) -> bool:
    return inspect.isfunction(value) or inspect.isbuiltin(value)


def _is_norm(module: Any) -> bool:
    return isinstance(module, _BatchNorm) or CONVERTED in getattr(module, "__dict__", ())


def _forward_of(module: nn.Module) -> Any:
    kind = ORIGINALS.get(type(module), type(module))
    is_usual = kind.__call__ is nn.Module.__call__ and module._compiled_call_impl is None
    return inspect.getattr_static(kind, "forward") if is_usual else None


def _ends_in_a_norm(module: Any, training: bool) -> bool:
    """A sequence, or a wrapper of plain layers such as a convolution and its norm."""
    if _is_norm(module) or not is_quiet(module, type(module)):
        return False
    forward, children = _forward_of(module), list(module.children())
    if forward is nn.Sequential.forward:
        return any(_is_norm(last) or _ends_in_a_norm(last, training) for last in [*module][-1:])
    if not any(map(_is_norm, children)) or any(each._modules for each in children):
        return False
    try:
        recording = ForwardRecording(module, forward, training)
    except Exception:
        return False
    callee = getattr(recording.returned, "function", None)
    ends = isinstance(callee, AttributeRead) and _is_norm(look_up(module, callee.path))
    return ends and recording.arity == 1


class _Module(StepStandIn):
    def __init__(self, recording: ForwardRecording, path: Path) -> None:
        super().__init__(recording.steps, AttributeRead(path))
        self.__recording, self.__path = recording, path
        self.__real = look_up(recording.module, path)

    def __getattr__(self, name: str) -> Any:
        return self.__recording.read(self.__path, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or not _ends_in_a_norm(self.__real, self.__recording.training):
            return super().__call__(*args, **kwargs)
        # Its last layer may fuse with what follows it here.
        self.__recording.guard(self.__path, is_quiet, type(self.__real))
        (value,) = args
        if (forward := _forward_of(self.__real)) is not nn.Sequential.forward:
            return self.__recording.rebound(forward)(self, value)
        for child in self:
            value = child(value)
        return value

    def __children(self) -> list[Any]:
        kind = type(self.__real)
        methods = ("__iter__", "__len__", "__getitem__")
        if not any(all(getattr(kind, m, 0) is getattr(c, m) for m in methods) for c in _CONTAINERS):
            raise Unrecordable(f"it looks into a {kind.__name__}")
        names = tuple(self.__real._modules)
        self.__recording.guard(self.__path, has_children, names)
        return [self.__recording.read(self.__path, name) for name in names]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.__children())

    def __len__(self) -> int:  # type: ignore[override]
        return len(self.__children())

    def __getitem__(self, index: Any) -> Any:
        return self.__children()[index]

    def __bool__(self) -> bool:  # type: ignore[override]
        self.__recording.guard(self.__path, is_instance, type(self.__real))
        return bool(len(self)) if hasattr(type(self.__real), "__len__") else bool(self.__real)


class _Outside(StepStandIn):
    """A Python module, a class or a function."""

    def __getattr__(self, name: str) -> Any:
        return _outside(self._stand_in_steps, name, getattr(self._stand_in_for, name))


def _outside(steps: list[RecordedStep], name: str, value: Any) -> Any:
    if isinstance(value, torch.dtype | torch.memory_format):
        return value
    if isinstance(value, ModuleType | type) or inspect.isroutine(value):
        return _Outside(steps, value)
    raise Unrecordable(f"it reads {name}, which can change")


class _Globals(dict[str, Any]):
    def __init__(self, steps: list[RecordedStep], real: dict[str, Any]) -> None:
        self.steps, self.real = steps, real

    def __missing__(self, name: str) -> Any:
        if name in self.real:
            return _outside(self.steps, name, self.real[name])
        if name in _PURE_BUILTINS:
            return getattr(builtins, name)
        raise Unrecordable(f"it uses {name}")


def _check_code(code: CodeType) -> None:
    """Refuses what no stand-in can notice."""
    instructions = list(dis.get_instructions(code))
    if any(each.opname.startswith(_SIDE_EFFECTS) for each in instructions):
        raise Unrecordable("it sets an attribute or a global, imports, or matches a pattern")
    if any(each.opname == "PUSH_EXC_INFO" for each in instructions):
        raise Unrecordable("it has a `with` or a `try`")
    stored = {each.argval for each in instructions if each.opname == "STORE_DEREF"}
    if stored.intersection(code.co_freevars):
        raise Unrecordable("it sets a nonlocal variable")
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    for owner, tested, test in zip(instructions, instructions[1:], instructions[2:], strict=False):
        # A stand-in is never `None`, so only an argument or a guarded attribute may be tested.
        guarded = tested.opname == "LOAD_ATTR" and owner.argval == "self"
        argument = tested.opname.startswith("LOAD_FAST") and tested.argval in arguments
        if test.opname == "IS_OP" or (test.opname.endswith("_NONE") and not (guarded or argument)):
            raise Unrecordable("it tests the identity of a computed value")
    for nested in code.co_consts:
        if isinstance(nested, CodeType):
            _check_code(nested)
