"""`@rule`, and the options that pick one of a rule's modes."""

import difflib
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from bngraph.errors import OptionError, RuleError
from bngraph.graph.node import const, input_node
from bngraph.graph.patterns import Layout, is_run, parse_layout
from bngraph.graph.recording import current_recording
from bngraph.graph.signature import Declaration, SwitchValue, read_signature
from bngraph.graph.tensor import State, Tensor
from bngraph.graph.trace import Trace, definition_site, trace_function, unused_name

MOST_SETTINGS = 256


@dataclass(frozen=True)
class Options:
    """The options that a caller gave, checked and sorted by kind. Sizes include their defaults."""

    switches: Mapping[str, SwitchValue]
    floats: Mapping[str, float]
    sizes: Mapping[str, tuple[int, ...]]
    layout: Layout

    @property
    def plain_sizes(self) -> dict[str, int]:
        return {axis: lengths[0] for axis, lengths in self.sizes.items() if not is_run(axis)}


class Rule:
    """A layer's forward. Inside another rule it can be called like the function it wraps."""

    def __init__(
        self, function: Callable[..., Any], declarations: Mapping[str, str | Declaration]
    ) -> None:
        functools.update_wrapper(self, function)
        self.function = function
        self.name: str = function.__name__
        try:
            self.signature = read_signature(function, declarations)
        except RuleError as error:
            raise RuleError(f"{definition_site(function)}: in rule {self.name}: {error}") from None
        self._traces: dict[tuple[SwitchValue, ...], list[Trace]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        recording = current_recording()
        call = inspect.signature(self.function).bind(*args, **kwargs)
        for name, declared in self.signature.inputs.items():
            if call.arguments.get(name) is not None:
                continue
            if declared.role == "param":
                call.arguments[name] = Tensor(const(declared.init or 0))
            elif declared.role == "state":
                absent = unused_name(f"{self.name}'s {name} (None)", recording.updates)
                call.arguments[name] = State(input_node(absent, declared.pattern.axes))
        return self.function(*call.args, **call.kwargs)

    def __repr__(self) -> str:
        return f"<rule {self.name}>"

    def __reduce__(self) -> str:
        # Pickled by name, and never copied, as a function is.
        return self.function.__qualname__

    def options(self, given: Mapping[str, object]) -> Options:
        """Checks mode switches, floats, axis sizes and `layout`."""
        signature = self.signature
        switches: dict[str, SwitchValue] = {}
        floats: dict[str, float] = {}
        sizes: dict[str, tuple[int, ...]] = {}
        defaults = {name: size for name, size in signature.size_keywords.items() if size}
        for name, value in {**defaults, **given}.items():
            if name in signature.switches:
                switches[name] = self._switch_value(name, value)
            elif name in signature.floats:
                if isinstance(value, bool) or not isinstance(value, Real):
                    raise OptionError(f"{name} must be a number, not {value!r}")
                floats[name] = float(value)
            elif axis := signature.axis_named(name):
                sizes[axis] = _axis_lengths(name, value, is_run(axis))
            elif name != "layout":
                axes = (axis.removeprefix("*") for axis in signature.axes if axis != "...")
                known = [*signature.switches, *signature.floats, "layout", *axes]
                raise unknown_option(self.name, name, known)
        layout: Any = given.get("layout")
        return Options(switches, floats, sizes, parse_layout(layout, signature.first.pattern))

    def trace(self, given: Mapping[str, object] | None = None) -> Trace:
        """The forward in one mode. Of the options, switches and the sizes of short axes count."""
        options = self.options(given or {})
        chosen, sizes = options.switches, options.plain_sizes
        setting: dict[str, SwitchValue] = {}
        for name, switch in self.signature.switches.items():
            value = chosen.get(name, switch.default)
            if value is None:
                raise OptionError(f"{self.name} needs the switch {name}: one of {switch.values}")
            setting[name] = value
        known = self._traces.setdefault(tuple(setting.values()), [])
        for trace in known:
            if all(sizes.get(axis, length) == length for axis, length in trace.short_axes.items()):
                return trace
        known.append(trace_function(self.function, self.signature, setting, sizes))
        return known[-1]

    def settings(
        self, fixed: Mapping[str, SwitchValue] | None = None
    ) -> list[dict[str, SwitchValue]]:
        """Every setting of the switches that agrees with `fixed`, the defaults first."""
        choices = [
            [fixed[name]]
            if fixed and name in fixed
            else sorted(switch.values, key=lambda value: value != switch.default)
            for name, switch in self.signature.switches.items()
        ]
        names = self.signature.switches
        if (count := math.prod(map(len, choices))) > MOST_SETTINGS:
            raise OptionError(
                f"the switches of {self.name} have {count:,} settings, and at most {MOST_SETTINGS} "
                f"are taken at once: fix some, as in {list(names)[-1]}={choices[-1][0]!r}"
            )
        return [dict(zip(names, values, strict=True)) for values in itertools.product(*choices)]

    def _switch_value(self, name: str, value: object) -> SwitchValue:
        values = self.signature.switches[name].values
        plain = value.item() if isinstance(value, np.generic) else value
        for allowed in values:
            if type(plain) is type(allowed) and plain == allowed:
                return allowed
        raise OptionError(f"{name} must be {' or '.join(map(repr, values))}, not {value!r}")


def _axis_lengths(name: str, value: object, run: bool) -> tuple[int, ...]:
    lengths = tuple(value) if run and isinstance(value, tuple | list) else (value,)
    for length in lengths:
        if isinstance(length, bool) or not isinstance(length, Integral) or int(length) < 1:
            raise OptionError(f"axis size {name} must be a positive integer, not {value!r}")
    return tuple(int(length) for length in lengths)


def unknown_option(owner: str, name: str, known: Iterable[str]) -> OptionError:
    choices = list(dict.fromkeys(known))
    close = difflib.get_close_matches(name, choices, n=1)
    hint = f" (did you mean {close[0]!r}?)" if close else ""
    return OptionError(
        f"{owner} has no option {name!r}{hint}: it takes {', '.join(choices) or 'none'}"
    )


def as_rule(candidate: object) -> Rule:
    if not isinstance(candidate, Rule):
        raise OptionError(f"expected a function decorated with @bg.rule(...), not {candidate!r}")
    return candidate


def rule(
    *misplaced: object, **declarations: str | Declaration
) -> Callable[[Callable[..., Any]], Rule]:
    """Makes a rule from a forward. Each keyword gives an input's axes, as in `x="n c ..."`."""
    if misplaced:
        site = f"{definition_site(misplaced[0])}: " if callable(misplaced[0]) else ""
        raise RuleError(f"{site}give each input's pattern by name, as in @bg.rule(x='n c ...')")
    return lambda function: Rule(function, declarations)
