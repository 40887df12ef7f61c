"""A forward as a list of calls, and the way back from such a list to a Python function."""

import dis
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeAlias

import torch

Path: TypeAlias = tuple[str, ...]

_CONSTANTS = (type(None), type(...), bool, int, float, str, torch.dtype, torch.memory_format)
_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
_OTHERS = ("neg", "pos", "invert", "lt", "le", "gt", "ge", "eq", "ne", "getitem", "setitem")


class Unrecordable(Exception):
    """The forward does something that a list of calls would not do again."""


def is_constant(value: object) -> bool:
    return all(map(is_constant, value)) if type(value) is tuple else isinstance(value, _CONSTANTS)


@dataclass(frozen=True)
class AttributeRead:
    """What lies at `path` in the module when the function runs."""

    path: Path


@dataclass(eq=False)
class RecordedStep:
    """A call. `function` may be a method's name; it is `None` for an argument of the forward."""

    function: Any
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)

    def operands(self) -> list[Any]:
        return list(leaves((self.function, self.args, self.kwargs)))


def leaves(value: Any) -> Iterator[Any]:
    if type(value) is slice:
        value = value.start, value.stop, value.step
    if type(value) in (tuple, list, dict):
        for item in value.values() if type(value) is dict else value:
            yield from leaves(item)
    else:
        yield value


class StepStandIn:
    """What a forward holds in place of a real object while it is recorded."""

    def __init__(self, steps: list[RecordedStep], meaning: Any) -> None:
        self._stand_in_steps, self._stand_in_for = steps, meaning

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return record(self._stand_in_steps, self, *args, **kwargs)

    def _refuse(self, *_: object) -> NoReturn:
        raise Unrecordable("its control flow depends on a value that only a real call has")

    __bool__ = __len__ = __contains__ = __int__ = __float__ = __index__ = _refuse
    __hash__ = __eq__ = __format__ = __str__ = __repr__ = _refuse


class StepValue(StepStandIn):
    """The result of a step."""

    def __getattr__(self, name: str) -> Any:
        if callable(getattr(torch.Tensor, name, None)):
            return _Method(self, name)
        return record(self._stand_in_steps, getattr, self, name)

    def __iter__(self) -> Iterator[Any]:
        caller = sys._getframe(1)
        operation, count = caller.f_code.co_code[caller.f_lasti : caller.f_lasti + 2]
        if dis.opname[operation] != "UNPACK_SEQUENCE":
            self._refuse()
        items = record(self._stand_in_steps, tuple, self)
        return iter(
            [record(self._stand_in_steps, operator.getitem, items, i) for i in range(count)]
        )


class _Method(StepStandIn):
    """It can only be called: on an object that is no tensor, the same name may be a flag."""

    def __init__(self, owner: StepValue, name: str) -> None:
        super().__init__(owner._stand_in_steps, name)
        self.__owner = owner

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(self.__owner, *args, **kwargs)


def _recording(function: Callable[..., Any], reflected: bool = False) -> Callable[..., StepValue]:
    def method(*operands: Any) -> StepValue:
        steps = operands[0]._stand_in_steps
        return record(steps, function, *(operands[::-1] if reflected else operands))

    return method


for _name in (*_BINARY, *_OTHERS, *(f"i{each}" for each in _BINARY)):
    setattr(StepValue, f"__{_name}__", _recording(getattr(operator, f"__{_name}__")))
for _name in _BINARY:
    setattr(
        StepValue, f"__r{_name}__", _recording(getattr(operator, f"__{_name}__"), reflected=True)
    )


def record(steps: list[RecordedStep], function: Any, /, *args: Any, **kwargs: Any) -> StepValue:
    target = function._stand_in_for if isinstance(function, StepStandIn) else function
    known = str(getattr(target, "__module__", None)).partition(".")[0] in ("torch", "_operator")
    if not (known or isinstance(target, str)) and any(
        type(each) in (list, dict) for each in (*args, *kwargs.values())
    ):
        raise Unrecordable("it hands a list or a dict to code that may change it")
    steps.append(RecordedStep(target, meaning_of(args), meaning_of(kwargs)))
    return StepValue(steps, steps[-1])


def meaning_of(value: Any) -> Any:
    if isinstance(value, StepStandIn) and not isinstance(value, _Method):
        return value._stand_in_for
    if type(value) in (tuple, list):
        return type(value)(map(meaning_of, value))
    if type(value) is dict and is_constant(tuple(value)):
        return {key: meaning_of(item) for key, item in value.items()}
    if type(value) is slice:
        return slice(*meaning_of((value.start, value.stop, value.step)))
    if not is_constant(value):
        raise Unrecordable(f"it passes on a {type(value).__name__}")
    return value


def as_function(steps: Sequence[RecordedStep], returned: Any) -> Callable[..., Any]:
    """Takes the module and the forward's arguments. It drops each value after its last use."""
    names = {step: f"v{number}" for number, step in enumerate(steps)}
    scope: dict[str, Any] = {}

    def text(value: Any) -> str:
        if isinstance(value, RecordedStep):
            return names[value]
        if isinstance(value, AttributeRead):
            return "getattr(" * len(value.path) + "self" + "".join(f", {n!r})" for n in value.path)
        if type(value) in (tuple, list):
            items = "".join(f"{text(item)}, " for item in value)
            return f"({items})" if type(value) is tuple else f"[{items}]"
        if type(value) is dict:
            return "{" + "".join(f"{text(k)}: {text(item)}, " for k, item in value.items()) + "}"
        if type(value) is slice:
            return f"slice{text((value.start, value.stop, value.step))}"
        scope[name := f"c{len(scope)}"] = value
        return name

    last_use = {
        each: step for step in steps for each in step.operands() if isinstance(each, RecordedStep)
    }
    kept = {each for each in leaves(returned) if isinstance(each, RecordedStep)}
    lines = [f"def fused(self, {', '.join(names[s] for s in steps if s.function is None)}):"]
    for step in (each for each in steps if each.function is not None):
        arguments = [*map(text, step.args), *([f"**{text(step.kwargs)}"] if step.kwargs else [])]
        is_method = isinstance(step.function, str)
        callee = f"{arguments.pop(0)}.{step.function}" if is_method else text(step.function)
        lines.append(f"{names[step]} = {callee}({', '.join(arguments)})")
        own = dict.fromkeys(each for each in step.operands() if isinstance(each, RecordedStep))
        lines += [f"del {names[s]}" for s in own if last_use[s] is step and s not in kept]
    lines.append(f"return {text(returned)}")
    exec(compile("\n    ".join(lines), "<forward fused by bngraph>", "exec"), scope)
    function: Callable[..., Any] = scope["fused"]
    return function
