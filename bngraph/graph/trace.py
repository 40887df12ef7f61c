"""Runs a rule's function on symbolic values, for one setting of its switches."""

import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count

from bngraph.errors import Error, RuleError
from bngraph.graph.node import Node, input_node, size, walk
from bngraph.graph.patterns import Item, Pattern, result_pattern
from bngraph.graph.recording import ACTIVE, Recording, Requirement
from bngraph.graph.signature import ResultForm, Signature, SwitchValue
from bngraph.graph.tensor import DeclaredResult, State, Tensor, node_of

_LIBRARIES = (
    "bngraph.graph.",
    "bngraph.support.",
    "numpy.",
    "torch.",
    "jax.",
    "cupy.",
    "scipy.",
    "sympy.",
)


@dataclass(frozen=True, eq=False)
class Trace:
    """The forward of one rule in one mode."""

    name: str
    signature: Signature
    switches: Mapping[str, SwitchValue]
    inputs: Mapping[str, Node]
    floats: Mapping[str, Node]
    # `y`; or, for a tuple, each result's local name, else `y0`, `y1`, ...
    outputs: Mapping[str, Node]
    returns_tuple: bool
    updates: Mapping[str, Node]
    requirements: tuple[Requirement, ...]
    # Every name of a value. In eval mode `mean` and `running_mean` may be one node.
    named: Mapping[str, Node]
    # The outputs that `bg.result` has declared.
    forms: Mapping[str, ResultForm] = field(default_factory=dict)
    # The axes that are unbound or stacked, with their lengths.
    short_axes: Mapping[str, int] = field(default_factory=dict)

    @cached_property
    def labels(self) -> Mapping[Node, str]:
        """The one name under which each named value is shown."""
        return {node: name for name, node in reversed(list(self.named.items()))}

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        """All that the outputs and updates compute, operands first."""
        return tuple(walk([*self.outputs.values(), *self.updates.values()]))

    @cached_property
    def cotangents(self) -> Mapping[str, Node]:
        """The backward's input for each output: `dy` for `y`."""
        taken = set(self.named) | set(self.outputs) | {f"d{name}" for name in self.inputs}
        return {
            name: input_node(unused_name(f"d{name}", taken), node.axes)
            for name, node in self.outputs.items()
        }

    @cached_property
    def differentiable(self) -> tuple[str, ...]:
        return tuple(name for name, each in self.signature.inputs.items() if each.differentiable)

    def pattern_of(self, node: Node) -> Pattern:
        """The dimensions of a computed value, before any layout is applied."""
        return result_pattern(node.axes, [each.pattern for each in self.signature.inputs.values()])

    def uses_split(self, item: Item) -> bool:
        """Whether this mode tells the parts of a split dimension apart."""
        parts = frozenset(item)
        conditions = walk(requirement.condition for requirement in self.requirements)
        for node in (*self.nodes, *conditions):
            spanned = node.attr if node.op == "size" else node.axes
            if spanned & parts and not parts <= spanned:
                return True
        patterns = (each.pattern for each in self.signature.inputs.values())
        return any(other != item and parts & set(other) for p in patterns for other in p.items)


def unused_name(name: str, taken: "set[str] | Mapping[str, object]") -> str:
    numbered = (f"{name}_{number}" for number in count(2))
    return name if name not in taken else next(new for new in numbered if new not in taken)


def definition_site(function: Callable[..., object]) -> str:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else repr(function)


def trace_function(
    function: Callable[..., object],
    signature: Signature,
    switches: Mapping[str, SwitchValue],
    lengths: Mapping[str, int],
) -> Trace:
    inputs = {
        name: input_node(name, each.pattern.axes, boolean=each.role == "mask")
        for name, each in signature.inputs.items()
    }
    floats = {name: input_node(name) for name in signature.floats}
    sizes = {name: size([signature.axis_named(name) or name]) for name in signature.size_keywords}
    recording = Recording(signature, inspect.currentframe(), lengths)
    token = ACTIVE.set(recording)
    try:
        arrays = [
            (State if signature.inputs[name].role == "state" else Tensor)(node)
            for name, node in inputs.items()
        ]
        options = {name: Tensor(node) for name, node in (floats | sizes).items()}
        returned = function(*arrays, **options, **switches)
        results = _result_nodes(returned)
        # Updates of a called rule's absent state are dropped.
        updates = {name: recording.updates[name] for name in inputs if name in recording.updates}
        for node in walk([*results, *updates.values()]):
            if node.op == "input" and node is not (inputs | floats).get(node.attr):
                raise RuleError(f"the result needs {node.attr}, which is not an input of the rule")
    except Exception as error:
        cause = error if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        site = _failure_site(error) or definition_site(function)
        raise RuleError(f"{site}: in rule {function.__name__}: {cause}") from error
    finally:
        ACTIVE.reset(token)

    returns_tuple = not isinstance(returned, Tensor)
    named = _name_values(recording, inputs | floats | sizes, None if returns_tuple else results[0])
    outputs = _name_outputs(results, named, returns_tuple, {*inputs, *floats, *sizes})
    values = returned if isinstance(returned, tuple | list) else [returned]
    return Trace(
        function.__name__,
        signature,
        dict(switches),
        inputs,
        floats,
        outputs,
        returns_tuple,
        updates,
        tuple(recording.requirements),
        named | outputs,
        {
            n: each.form
            for n, each in zip(outputs, values, strict=True)
            if isinstance(each, DeclaredResult)
        },
        recording.short_axes,
    )


def _result_nodes(returned: object) -> list[Node]:
    results = list(returned) if isinstance(returned, tuple | list) else [returned]
    if not results or not all(isinstance(result, Tensor) for result in results):
        raise RuleError(
            f"a rule returns a value computed from its inputs, or a tuple of them, not {returned!r}"
        )
    return [node_of(result) for result in results]


def _failure_site(error: Exception) -> str | None:
    """The innermost line of the user's own code."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        module = frame.f_globals.get("__name__", "")
        if module != "bngraph" and not f"{module}.".startswith(_LIBRARIES):
            return f"{frame.f_code.co_filename}:{line}"
    return None


def _local_values(recording: Recording) -> Iterator[tuple[str, Node, bool]]:
    """Name, value and whether it is an argument, for the rule's locals and then its helpers'."""
    for frame in sorted(recording.frames, key=recording.frames.__getitem__):
        code = frame.f_code
        if code.co_name.startswith("<"):
            continue
        arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        for name, value in frame.f_locals.items():
            if isinstance(value, Tensor) and name.strip("_"):
                yield name, value.node, name in arguments


def _name_values(
    recording: Recording, given: Mapping[str, Node], only_output: Node | None
) -> dict[str, Node]:
    named = dict(given)
    # A helper's argument names are the least telling, so they come last.
    for name, node, _ in sorted(_local_values(recording), key=lambda local: local[2]):
        clashes_with_output = name == "y" and only_output not in (None, node)
        if node.op == "const":
            continue
        if name not in named and not clashes_with_output:
            named[name] = node
        elif node not in named.values() and node is not only_output:
            named[unused_name(name, {*named, name})] = node
    return named


def _name_outputs(
    results: list[Node], named: Mapping[str, Node], returns_tuple: bool, given: set[str]
) -> dict[str, Node]:
    if not returns_tuple:
        return {unused_name("y", given): results[0]}
    outputs: dict[str, Node] = {}
    for position, node in enumerate(results):
        free = (name for name in named if name not in given and name not in outputs)
        local = next((name for name in free if named[name] is node), None)
        outputs[local or unused_name(f"y{position}", {*named, *outputs})] = node
    return outputs
