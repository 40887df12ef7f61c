"""What a rule takes: arrays, mode switches, floats and axis sizes."""

import inspect
import math
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Literal, TypeAlias

from bngraph.errors import RuleError
from bngraph.graph.patterns import Pattern, parse_pattern

Role: TypeAlias = Literal["data", "param", "state", "mask", "label"]
SwitchValue: TypeAlias = bool | str
Switches: TypeAlias = Mapping[str, SwitchValue]

RESERVED = ("layout", "wrt", "add_to")


@dataclass(frozen=True)
class Declaration:
    """An input as it is written in `@rule(...)`."""

    role: Role
    pattern: str
    init: float | None = None
    broadcasts: bool = False


def param(pattern: str, *, init: float = 0) -> Declaration:
    """A learned input. `None` in a call stands for the constant `init`, with no gradient."""
    return Declaration("param", pattern, init)


def state(pattern: str, *, init: float = 0) -> Declaration:
    """An input that the forward may update, once, in place. It has no gradient."""
    return Declaration("state", pattern, init)


def mask(pattern: str) -> Declaration:
    """A boolean input. It has no gradient."""
    return Declaration("mask", pattern)


def label(pattern: str) -> Declaration:
    """An integer input, such as a class index. It has no gradient."""
    return Declaration("label", pattern)


def broadcast(pattern: str) -> Declaration:
    """An input that broadcasts, as in NumPy, against the others that are declared so."""
    return Declaration("data", pattern, broadcasts=True)


@dataclass(frozen=True)
class ResultForm:
    """A result has the promoted dtype of `dtypes` and `inputs`, if there are any."""

    dtypes: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()
    keepdims: bool = False


@dataclass(frozen=True)
class Input:
    name: str
    role: Role
    pattern: Pattern
    init: float | None
    broadcasts: bool = False

    @property
    def required(self) -> bool:
        return self.role not in ("param", "state")

    @property
    def differentiable(self) -> bool:
        return self.role in ("data", "param")


@dataclass(frozen=True)
class Switch:
    values: tuple[SwitchValue, ...]
    default: SwitchValue | None


@dataclass(frozen=True)
class Signature:
    """A default of `None` means that the caller must give the option."""

    inputs: Mapping[str, Input]
    switches: Mapping[str, Switch]
    floats: Mapping[str, float | None]
    # Keyword arguments named after an axis: the rule sees that axis's size.
    size_keywords: Mapping[str, int | None]

    @property
    def first(self) -> Input:
        return next(iter(self.inputs.values()))

    @property
    def axes(self) -> tuple[str, ...]:
        """Every axis, in the order of first appearance."""
        patterns = (declared.pattern for declared in self.inputs.values())
        return tuple(dict.fromkeys(axis for pattern in patterns for axis in pattern.axes))

    @property
    def broadcasting(self) -> list[str]:
        return [name for name, each in self.inputs.items() if each.broadcasts]

    def axis_named(self, name: str) -> str | None:
        """The axis that `name` refers to; a run's star may be left out."""
        return next((axis for axis in (name, f"*{name}") if axis in self.axes), None)


def read_signature(
    function: Callable[..., object], declarations: Mapping[str, str | Declaration]
) -> Signature:
    parameters = inspect.signature(function).parameters.values()
    for parameter in parameters:
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise RuleError(f"a rule names each of its arguments: remove {parameter}")
        if parameter.name in RESERVED:
            raise RuleError(f"{parameter.name!r} is a reserved name: rename that argument")
    positional = [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY]
    for name in declarations:
        if name not in positional:
            raise RuleError(f"{name!r} has a pattern but is not a positional argument of the rule")
    if not positional:
        raise RuleError("a rule needs at least one input")
    inputs = {name: _read_input(name, declarations) for name in positional}
    arrays_only = Signature(inputs, {}, {}, {})
    _check_axis_names(arrays_only)
    _check_broadcasting(arrays_only)
    return _with_keywords(
        arrays_only, [p for p in parameters if p.kind is p.KEYWORD_ONLY], function
    )


def _read_input(name: str, declarations: Mapping[str, str | Declaration]) -> Input:
    if name not in declarations:
        raise RuleError(
            f"argument {name!r} has no pattern: give it one in @rule(...), or put it after `*` "
            "if it is a float or a mode switch"
        )
    given = declarations[name]
    declared = given if isinstance(given, Declaration) else Declaration("data", given)
    init = declared.init
    if declared.role in ("param", "state") and (not isinstance(init, Real) or math.isnan(init)):
        raise RuleError(f"init of {name!r} must be a number, not {init!r}")
    return Input(name, declared.role, parse_pattern(declared.pattern), init, declared.broadcasts)


def _check_axis_names(signature: Signature) -> None:
    for axis in signature.axes:
        if f"*{axis}" in signature.axes:
            raise RuleError(f"{axis!r} names both an axis and a run of axes: rename one")
        if axis.removeprefix("*") in RESERVED:
            raise RuleError(f"{axis!r} is a reserved name: rename that axis")


def _check_broadcasting(signature: Signature) -> None:
    patterns = {signature.inputs[name].pattern for name in signature.broadcasting}
    if len(patterns) > 1:
        raise RuleError("inputs that broadcast against each other must have the same pattern")
    if any(len(item) > 1 for pattern in patterns for item in pattern.items):
        raise RuleError("an input that broadcasts cannot split a dimension")


def _annotation(parameter: inspect.Parameter, function: Callable[..., object]) -> Any:
    """Resolves one annotation alone, so that those of the arrays need not be importable."""
    if not isinstance(parameter.annotation, str):
        return parameter.annotation
    holder = type("Holder", (), {"__annotations__": {"value": parameter.annotation}})
    scope = {"Literal": Literal, **getattr(function, "__globals__", {})}
    try:
        return typing.get_type_hints(holder, scope, {})["value"]
    except NameError as error:
        raise RuleError(f"cannot read the annotation of {parameter.name!r}: {error}") from error


def _with_keywords(
    signature: Signature, keywords: list[inspect.Parameter], function: Callable[..., object]
) -> Signature:
    switches: dict[str, Switch] = {}
    floats: dict[str, float | None] = {}
    sizes: dict[str, int | None] = {}
    for parameter in keywords:
        name, annotation = parameter.name, _annotation(parameter, function)
        default = None if parameter.default is parameter.empty else parameter.default
        if signature.axis_named(name):
            if default is not None and (type(default) is not int or default < 1):
                raise RuleError(f"{name!r} names an axis, so its default must be a positive int")
            sizes[name] = default
        elif typing.get_origin(annotation) is Literal:
            values = typing.get_args(annotation)
            if default is not None and default not in values:
                raise RuleError(f"the default of {name!r}, {default!r}, is not among {values}")
            switches[name] = Switch(values, default)
        elif annotation is bool or isinstance(default, bool):
            switches[name] = Switch((True, False), default)
        elif isinstance(default, Real) or (default is None and annotation is float):
            floats[name] = None if default is None else float(default)
        else:
            raise RuleError(
                f"option {name!r} must be a bool, a float, or a str annotated with Literal[...]"
            )
    return replace(signature, switches=switches, floats=floats, size_keywords=sizes)
