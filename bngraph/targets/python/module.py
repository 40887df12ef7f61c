"""One emitted Python file. Each target adds its own wrapper round the forward and backward."""

import builtins
import keyword
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar

from bngraph.codegen.conditions import Conditions
from bngraph.codegen.names import Namer, ascii_text, identifiers_in
from bngraph.codegen.wrapping import wrap_python
from bngraph.targets.layer import MARK, Layer
from bngraph.targets.python.axes import AxesClass
from bngraph.targets.python.printer import ArrayPrinter
from bngraph.targets.python.sizes import size_options
from bngraph.targets.python.syntax import LOGIC, docstring, sections, value_text

# What the emitted code itself refers to, and the names that linters find ambiguous.
_RESERVED = {
    *keyword.kwlist,
    *("np", "jax", "jnp", "torch", "math", "self", "layout", "print", "exec", "l", "O", "I"),
    *("range", "len", "tuple", "isinstance", "int", "dict", "ValueError", "TypeError"),
}

_SHARED_HELPERS = '''
def _split(length, /, **parts):
    """The sizes of a dimension's parts. One of them may be left to follow from the rest."""
    missing = [name for name, size in parts.items() if size is None]
    if len(missing) > (length is not None):
        raise ValueError(f"give the size of {' or '.join(missing)}")
    known = math.prod([size for size in parts.values() if size is not None])
    length = known if length is None else length
    if known < 1 or (length % known if missing else length != known):
        raise ValueError(f"a dimension of length {length} does not split into {parts}")
    return [length // known if size is None else size for size in parts.values()]

def _nan_if_infinite(value):
    """Dividing by a sum of squares that has overflowed must not give zeros in silence."""
    return value + value * 0

def _check_shape(name, array, shape):
    if array is not None and array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, not {tuple(array.shape)}")
'''


class Module:
    """The names, parameters and saved values that a file's functions agree on."""

    framework: ClassVar[str]
    printer_type: ClassVar[type[ArrayPrinter]]
    # Each line is kept if the code uses the name beside it.
    imports: ClassVar[Mapping[str, str]]
    # Functions with a blank line between them, each of which is kept if the code calls it.
    helpers: ClassVar[str]
    # What only this target's code refers to.
    reserved: ClassVar[Sequence[str]] = ()

    def __init__(self, layer: Layer) -> None:
        self.layer, signature = layer, layer.signature
        self.name = Namer({*_RESERVED, *self.reserved}).fresh(layer.rule.name)
        self.forward_name, self.backward_name = f"{self.name}_forward", f"{self.name}_backward"
        public = Namer({*_RESERVED, *self.reserved, self.forward_name, self.backward_name})
        sizes = [axis.removeprefix("*") for axis in size_options(layer)]
        public.claim([*signature.inputs, *signature.switches, *signature.floats, *sizes])
        # A parameter keeps its name even if that hides a builtin; a local variable does not.
        self.namer = public.scope(dir(builtins))
        # A value or a gradient may have the name of one of these, and is something else.
        self.options = {
            name: self.namer.forget(name)
            for name in (*signature.switches, *sizes)
            if name not in (*signature.inputs, *signature.floats)
        }
        self.inputs = [self.namer[name] for name in signature.inputs]
        self.floats = [self.namer[name] for name in signature.floats]
        self.static = [*map(self.parameter, (*signature.switches, *sizes)), "layout"]
        self.defaults = self._defaults(sizes)
        self.namer.claim([*layer.outputs, *layer.cotangents])
        self._own: dict[str, str] = {}
        settings = [{self.parameter(k): v for k, v in each.items()} for each in layer.settings]
        self.switch_conditions = Conditions(settings, LOGIC)
        # The same, but with an abbreviation that each function defines.
        self.conditions = Conditions(settings, LOGIC)
        self.abbreviation = self._abbreviate()
        self.axes = AxesClass(
            layer, self.namer, self.options, self.switch_conditions, self.own("axes"), self.shape_of
        )
        self.axes_arguments = self.axes.arguments([*self.inputs, *self.static])

    def parameter(self, name: str) -> str:
        return self.options.get(name) or self.namer[name]

    def own(self, name: str) -> str:
        """A variable of the emitted code's own, which gives way to the rule's parameters."""
        if name not in self._own:
            self._own[name] = self.namer.fresh(name)
        return self._own[name]

    def _defaults(self, sizes: list[str]) -> dict[str, str | None]:
        """Each keyword parameter, in the rule's own order, with its default if it has one."""
        layer, signature = self.layer, self.layer.signature
        switches = {name: each.default for name, each in signature.switches.items()}
        values = {**switches, **signature.size_keywords, **layer.given, **layer.floats}
        values |= layer.options.switches
        declared = [name for name in layer.parameters if name not in signature.inputs]
        defaults: dict[str, str | None] = {}
        for name in (*declared, *sizes):
            is_required = values.get(name) is None and name not in sizes
            defaults[self.parameter(name)] = None if is_required else value_text(values.get(name))
        return defaults | {"layout": value_text(values.get("layout"))}

    def _abbreviate(self) -> list[str]:
        modes = self.layer.modes_reading_state()
        if not modes or not self.conditions.is_compound(modes):
            return []
        name = self.own("use_running_stats")
        return [f"{name} = {self.conditions.abbreviate(name, modes)}"]

    def old_state(self, name: str) -> str:
        """A state's present value, safe from later updates."""
        return f"_copy({name})"

    def shape_of(self, array: str) -> str:
        return f"{array}.shape"

    def is_empty(self, array: str) -> str:
        return f"0 in {array}.shape"

    def unless_empty(self, gradient: str, cotangent: str) -> str:
        """For a target that may learn only when it runs that there are no elements."""
        return gradient

    def failing(self, test: str) -> str:
        """The test on sizes that guards a refusal."""
        return test

    def summed_to(self, gradient: str, like: str) -> str:
        return f"_sum_to({gradient}, {like}.shape)"

    def keywords(self, names: Iterable[str] | None = None) -> list[str]:
        """Keyword-only parameters with their defaults; all of them unless some are named."""
        wanted = self.defaults if names is None else set(names)
        listed = [(name, default) for name, default in self.defaults.items() if name in wanted]
        return ["*", *(f"{name}={default}" if default else name for name, default in listed)]

    def parameters(self) -> list[str]:
        """The rule's own. Optional arrays that no required one follows default to `None`."""
        names = list(self.layer.signature.inputs)
        last = max(i for i, name in enumerate(names) if not self.layer.is_optional(name))
        arrays = [name + "=None" * (i > last) for i, name in enumerate(self.inputs)]
        return [*arrays, *self.keywords()]

    def passed(self, names: Iterable[str] | None = None) -> list[str]:
        return [f"{name}={name}" for name in (self.defaults if names is None else names)]

    def description(self, *more: str) -> list[str]:
        """The docstring of the function that has the rule's name."""
        inputs = self.layer.signature.inputs
        arrays = [
            f'  {self.namer[name]}: "{ascii_text(str(each.pattern))}"'
            + f", {each.role}" * (each.role != "data")
            + ", or what broadcasts to that" * each.broadcasts
            + " or None" * self.layer.is_optional(name)
            for name, each in inputs.items()
        ]
        summary = self.layer.summary or f"The rule {self.name}."
        return docstring(summary, ["The axes of each array:", *arrays], *more)

    def file(self, *definitions: Sequence[str]) -> dict[str, str]:
        """Adds the helpers and imports that the definitions use."""
        parts = [*definitions, self.axes.lines(self.axes_arguments), self.axes.layout_check()]
        helpers: dict[str, str] = {}
        for text in (self.helpers + _SHARED_HELPERS).strip().split("\n\n"):
            helpers.setdefault(text.removeprefix("def ").partition("(")[0], text)
        for name, text in helpers.items():
            if name in identifiers_in(_code_of(parts)):
                parts.append(text.splitlines())
        used = identifiers_in(_code_of(parts))
        imports = [line for line, name in self.imports.items() if name in used]
        origin = f"# {MARK}. Edit the rule, not this file."
        title = docstring(f"{self.name} and its derived backward, for {self.framework}.")
        head = sections([origin, *title], ["import math"] * ("math" in used), imports)
        lines = [part for line in sections(head, *parts, gap=2) for part in wrap_python(line)]
        return {f"{self.name}.py": "\n".join(lines) + "\n"}


def _code_of(parts: Iterable[Sequence[str]]) -> str:
    """The lines without their docstrings and comments."""
    text = "\n".join(line for part in parts for line in part)
    return re.sub(r'(?sm)^ *""".*?"""$|^ *#.*?$', "", text)
