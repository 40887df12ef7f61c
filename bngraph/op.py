"""`compile`, and the operator that it returns."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from bngraph.backends.interface import Library
from bngraph.backends.table import use_backend
from bngraph.errors import ArrayError, OptionError
from bngraph.graph.definition import Rule, as_rule, unknown_option
from bngraph.runtime.arguments import describe, find_library, read_float
from bngraph.runtime.specialization import ReadyPass, Specialization
from bngraph.schedule.arrays import VECTOR_BYTES, Form
from bngraph.schedule.setting import Setting
from bngraph.support.memo import remember


@dataclass(frozen=True, eq=False)
class Context:
    """All that a backward needs of its forward, apart from the arrays."""

    op: "Op"
    specialization: Specialization
    forward: ReadyPass


@dataclass(frozen=True, eq=False, repr=False)
class Saved:
    """What one forward left for its backward. It refers to inputs, so do not change them."""

    context: Context
    values: Mapping[str, Any]

    def __repr__(self) -> str:
        return f"<saved by {self.context.op!r}: {', '.join(self.values)}>"


class Op:
    """One mode of a rule. The arrays of each call choose its back end."""

    def __init__(self, rule: Rule, given: Mapping[str, Any]) -> None:
        self.rule = as_rule(rule)
        self.options = rule.options(given)
        self.trace = rule.trace(given)
        self._given = dict(given)
        self._floats = {**rule.signature.floats, **self.options.floats}
        self._forwards: dict[Any, Context] = {}

    def __repr__(self) -> str:
        shown = {**self.trace.switches, **self._given}
        return f"{self.rule.name}({', '.join(f'{k}={v!r}' for k, v in shown.items())})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Op, (self.rule, self._given)

    def forward(self, /, *positional: Any, **keywords: Any) -> tuple[Any, Saved]:
        """Takes the rule's inputs and floats. Returns its result, and `saved` for `backward`.

        State is updated in place. A parameter or state that is left out counts as `None`.
        """
        arrays, numbers = self._sort_arguments(positional, keywords)
        first = self.trace.signature.first.name
        library = find_library(first, arrays.get(first))
        forms, addresses = describe(arrays, library)
        key = (library, use_backend.chosen, *_key(forms, addresses))
        context = self._forwards.get(key) or remember(
            self._forwards, key, self._prepare(library, forms, addresses)
        )
        values = arrays | numbers
        values |= context.forward(values, addresses)
        passes = context.specialization.setting.passes
        outputs = tuple([values[name] for name in passes.output_names.values()])
        saved = Saved(context, {name: values[name] for name in passes.saved})
        return outputs if self.trace.returns_tuple else outputs[0], saved

    def _sort_arguments(
        self, positional: tuple[Any, ...], keywords: Mapping[str, Any]
    ) -> tuple[dict[str, Any], dict[str, float]]:
        declared = self.trace.inputs
        if len(positional) > len(declared):
            raise OptionError(
                f"{self.rule.name} takes {len(declared)} arrays ({', '.join(declared)}) but was "
                f"given {len(positional)}: pass floats by name"
            )
        given = dict(zip(declared, positional, strict=False))
        for name in keywords:
            if name in given:
                raise OptionError(f"{name} is given twice, by position and by name")
            if name not in declared and name not in self._floats:
                raise self._misplaced(name)
        given |= keywords
        arrays = {name: given[name] for name in declared if given.get(name) is not None}
        numbers: dict[str, float] = {}
        for name, default in self._floats.items():
            value = given.get(name, default)
            value = value if type(value) is float else read_float(name, value)
            (numbers if type(value) is float else arrays)[name] = value
        return arrays, numbers

    def _misplaced(self, name: str) -> OptionError:
        signature = self.trace.signature
        if name == "layout" or name in signature.switches or signature.axis_named(name):
            return OptionError(f"{name} is fixed when the rule is compiled: pass it to bg.compile")
        return unknown_option(self.rule.name, name, [*self._floats, *signature.inputs])

    def _prepare(
        self, library: Library, forms: dict[str, Form], addresses: dict[str, int]
    ) -> Context:
        inputs = {name: form for name, form in forms.items() if name in self.trace.inputs}
        specialization = Specialization(Setting(self.trace, self.options, inputs))
        return Context(self, specialization, specialization.forward(library, forms, addresses))

    def backward(
        self,
        saved: Saved,
        dy: Any,
        *,
        wrt: Iterable[str] | None = None,
        add_to: Mapping[str, Any] | None = None,
        **unknown: Any,
    ) -> dict[str, Any]:
        """The gradients of the inputs in `wrt`, by default all, by input name.

        A gradient named in `add_to` is added to that array in place, and the array is returned.
        For a rule that returns a tuple, `dy` is a tuple too, in which `None` stands for zeros.
        """
        for name in unknown:
            raise unknown_option("backward", name, ["wrt", "add_to"])
        context = self._context_of(saved)
        specialization, library = context.specialization, context.forward.library
        targets = specialization.setting.passes.gradient_names
        wanted = self._wanted(specialization.setting, wrt, add_to)
        numbers = {name: value for name, value in saved.values.items() if type(value) is float}
        arrays = {name: value for name, value in saved.values.items() if name not in numbers}
        arrays |= self._cotangents(dy)
        arrays |= {targets[name]: total for name, total in (add_to or {}).items()}
        forms, addresses = describe(arrays, library)
        key, packed = (wanted, *_key(forms, addresses)), context.forward.runner.packed
        ready = specialization.backwards.get(key) or remember(
            specialization.backwards,
            key,
            specialization.backward(library, wanted, forms, addresses, packed),
        )
        arrays |= ready(arrays | numbers, addresses)
        return {name: arrays[targets[name]] for name in wanted}

    def _context_of(self, saved: object) -> Context:
        if not isinstance(saved, Saved):
            raise ArrayError(
                f"saved is a {type(saved).__name__}: pass the second result of this op's forward"
            )
        if saved.context.op is not self:
            raise ArrayError(
                f"saved comes from another op, {saved.context.op!r}, and this is {self!r}: call "
                "backward on the op whose forward made it"
            )
        return saved.context

    def _wanted(self, setting: Setting, wrt: Any, add_to: Any = None) -> tuple[str, ...]:
        targets = setting.passes.gradient_names
        if wrt is None and add_to is None:
            return tuple(targets)
        if not isinstance(wrt, Iterable | None):
            raise OptionError(f"wrt must be a list of input names, not {wrt!r}")
        if not isinstance(add_to, Mapping | None):
            raise OptionError("add_to must be a dict from input names to arrays")
        asked = list(targets) if wrt is None else [wrt] if isinstance(wrt, str) else list(wrt)
        for name in (*asked, *(add_to or ())):
            if not isinstance(name, str) or name not in targets:
                raise OptionError(
                    f"there is no gradient for {name!r}, as {self._why_no_gradient(name)}: choose "
                    f"from {', '.join(targets)}"
                )
            if name not in asked:
                raise OptionError(f"add_to names {name!r}, which wrt leaves out: add it to wrt")
        return tuple(name for name in targets if name in asked)

    def _why_no_gradient(self, name: object) -> str:
        declared = self.trace.signature.inputs.get(name) if isinstance(name, str) else None
        if declared is None:
            return f"it is not the name of an input of {self.rule.name}"
        return "it was None in the forward" if declared.differentiable else f"it is {declared.role}"

    def _cotangents(self, dy: Any) -> dict[str, Any]:
        names = [node.attr for node in self.trace.cotangents.values()]
        if not self.trace.returns_tuple:
            return {names[0]: dy}
        if not isinstance(dy, tuple | list) or len(dy) != len(names):
            raise ArrayError(
                f"{self.rule.name} has {len(names)} results, so dy must be a tuple "
                f"({', '.join(names)})"
            )
        return {name: each for name, each in zip(names, dy, strict=True) if each is not None}


def _key(forms: Mapping[str, Form], addresses: Mapping[str, int]) -> list[object]:
    return [*forms.items(), *[address % VECTOR_BYTES for address in addresses.values()]]


def compile(rule: Rule, /, **options: Any) -> Op:
    """One mode of `rule` as an operator, with `forward` and `backward`.

    The options are the rule's mode switches, the sizes of split axes, `layout`, and new defaults
    for its floats. Kernels are planned and compiled by the first call that needs them.
    """
    return Op(rule, options)
