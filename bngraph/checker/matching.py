"""Works out what each of a function's parameters is, and in which shapes it may want them."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from bngraph.checker import names
from bngraph.checker.candidates import Candidate, Formula
from bngraph.checker.formula import Reader, derived_names
from bngraph.checker.function import PythonFunction
from bngraph.checker.reference import Reference
from bngraph.checker.request import Wiring
from bngraph.checker.subjects import LayerObject, Subject, is_array, name_of
from bngraph.errors import OptionError
from bngraph.frontends.axes import Dim, Dims, Value, dims_text, flat
from bngraph.graph.node import Node

Reshaping = Callable[[Dims, Dims], Dims]


def _kept(own: Dims, first: Dims) -> Dims:
    return tuple(tuple(axis for axis in dim if axis in flat(own)) for dim in first)


# The shapes in which code expects a value that has fewer axes than the first input.
_FORMS: Sequence[Reshaping] = (
    lambda own, first: own,
    _kept,
    lambda own, first: _kept(own, tuple((axis,) for axis in flat(first))),
    lambda own, first: (*own, ()),
    lambda own, first: (flat(own),),
    lambda own, first: (flat(own), ()),
)


def natural_dims(node: Node, reference: Reference) -> Dims:
    known = next((value for value in reference.values.values() if value.node is node), None)
    every = [
        *reference.first.dims,
        *((a,) for a in reference.axes if a not in reference.first.node.axes),
    ]
    dims = (tuple(axis for axis in dim if axis in node.axes) for dim in every)
    return known.dims if known else tuple(filter(None, dims))


def match_formula(text: str, reference: Reference, bind: Mapping[str, str]) -> Formula:
    reader = Reader(reference, bind)
    gradients = reader.assignments(text)
    takes = {name: Value(node, natural_dims(node, reference)) for name, node in reader.used.items()}
    return Formula(reference, takes, gradients)


def match_function(
    subject: Subject,
    reference: Reference,
    wiring: Wiring,
    kind: type[PythonFunction] = PythonFunction,
) -> PythonFunction:
    """The function on NumPy arrays, with every value in its natural shape."""
    for name in wiring.bind:
        if name not in subject.parameters:
            own = ", ".join(subject.parameters)
            raise OptionError(f"--bind names `{name}`, but {subject.name} takes only {own}")
    takes: dict[str, Value] = {}
    lengths: dict[str, Dim | Dims] = {}
    constants = dict(wiring.constants)
    for name, ours in _meanings(subject, reference, wiring).items():
        if ours == "None":
            constants[name] = None
        elif ours in reference.constants:
            constants[name] = reference.constants[ours]
        elif ours == "normalized_shape":
            lengths[name] = tuple((axis,) for axis in reference.statistic_axes)
        elif ours == "channels" and ours not in reference.lengths:
            lengths[name] = flat(next(iter(reference.having("param").values())).dims)
        elif ours in reference.lengths and ours not in reference.values:
            lengths[name] = reference.lengths[ours]
        else:
            node = Reader(reference, {}).expression(ours)
            if spanned := _spanned(node):
                lengths[name] = tuple(axis for axis in reference.axes if axis in spanned)
            else:
                natural = Value(node, natural_dims(node, reference))
                takes[name] = reference.values.get(ours, natural)
    if subject.has_forward:
        takes |= {name: reference.values[name] for name in reference.having("cotangent")}
        reference = _without_untaken(subject, reference, takes)
    order = _result_order(subject, reference, takes, wiring.returns)
    returns = {name: reference.sources[name].dims for name in order if name}
    return kind(reference, subject, "numpy", takes, lengths, constants, order, returns)


def _spanned(node: Node) -> frozenset[str]:
    """The axes of a product of different sizes; none for anything else."""
    if node.op != "mul":
        return node.attr if node.op == "size" else frozenset()
    left, right = map(_spanned, node.args)
    return left | right if left and right and left.isdisjoint(right) else frozenset()


def _without_untaken(
    subject: Subject, reference: Reference, takes: Mapping[str, Value]
) -> Reference:
    """A forward with no argument for a parameter is the rule's with that parameter left out."""
    taken = {value.node for value in takes.values()}
    read = reference.having("param", "state")
    untaken = [n for n, s in read.items() if s.node in reference.forward and s.node not in taken]
    if isinstance(subject, LayerObject) and untaken:
        kept = {**vars(type(subject.layer)), **vars(subject.layer)}
        if any(is_array(v) or v is None for n, v in kept.items() if not n.startswith("__")):
            raise OptionError(
                f"{name_of(subject.layer)} keeps its own parameters, so it cannot be given the "
                f"rule's {' and '.join(untaken)}: make them arguments of its forward, or leave "
                "out the rule and describe its inputs with --input"
            )
    return replace(reference, untaken=frozenset(n for n in untaken if read[n].role == "param"))


def _meanings(subject: Subject, reference: Reference, wiring: Wiring) -> dict[str, str]:
    sizes = [name for name, axes in reference.lengths.items() if name.isidentifier() and axes]
    known = [*reference.values, *derived_names(reference), *reference.constants, *sizes]
    # `W` alone is a weight; beside `H` it is a width.
    letters = [axis.upper() for axis in reference.axes if axis != "w" or "H" in subject.parameters]
    shapes = ["normalized_shape", *["channels"] * bool(reference.having("param"))]
    meanings = {}
    for name, parameter in subject.parameters.items():
        if name in wiring.constants:
            continue
        if name in letters and name not in (*known, *wiring.bind):
            meanings[name] = name
            continue
        ours = wiring.bind.get(name) or names.meaning(
            name, [*known, *shapes], reference.having("cotangent")
        )
        # A flag such as `save_output=False` is not the array that its name suggests.
        if type(parameter.default) is bool and ours in reference.values and name not in wiring.bind:
            continue
        if ours is not None:
            meanings[name] = ours
        elif parameter.default is inspect.Parameter.empty:
            if not any(name in other.values for _, other in reference.other_modes()):
                raise names.unknown_name(name, subject.name, known)
            # Only another mode has this value.
            meanings[name] = "None"
    # `g` is a scale in some code, and the upstream gradient in other code.
    cotangent = next(iter(reference.having("cotangent")), None)
    if cotangent and not subject.has_forward and cotangent not in meanings.values():
        meanings |= {
            name: cotangent for name in meanings if name == "g" and name not in wiring.bind
        }
    names.check_distinct(subject.name, meanings, wiring.bind)
    return meanings


def _result_order(
    subject: Subject, reference: Reference, takes: Mapping[str, Value], given: Sequence[str] | None
) -> list[str | None]:
    inputs = reference.having("data", "param")
    if given is None and not subject.has_forward:
        return list(inputs)
    if given is None:
        by_node = {source.node: name for name, source in inputs.items()}
        ours = {name: by_node[value.node] for name, value in takes.items() if value.node in by_node}
        return [ours[name] if name else None for name in subject.result_order(list(ours))]
    order = [None if name in ("_", "None") else names.gradient_of(name, inputs) for name in given]
    found = [name for name in order if name]
    if not found or len(set(found)) < sum(name not in ("_", "None") for name in given):
        choices = ", ".join(f"d{name}" for name in inputs)
        raise OptionError(
            f"--returns takes some of {choices}, each once, and _ for a result to skip; not "
            f"{', '.join(given)!r}"
        )
    return order


def _group(node: Node, reference: Reference) -> str | None:
    """Values of one group come in one form."""
    if not node.axes or not node.axes < reference.first.node.axes:
        return None
    source = next((each for each in reference.sources.values() if each.node is node), None)
    if source is None or source.role == "state":
        return "statistics" if source is None else "state"
    return "masks" if source.role == "mask" else "parameters"


def reshaped(function: PythonFunction, *, parameters: bool) -> Iterator[PythonFunction]:
    """The function with its statistics and masks in each form; `parameters` keep their 1s too."""
    reference, first = function.reference, function.reference.first.dims
    seen = []
    for masks, statistics in itertools.product(_FORMS[:2], _FORMS):
        others = _FORMS[parameters]
        forms = {"masks": masks, "statistics": statistics, "parameters": others, "state": others}

        def formed(value: Value, forms: Mapping[Any, Reshaping] = forms) -> Dims:
            return forms.get(_group(value.node, reference), _FORMS[0])(value.dims, first)

        takes = {name: Value(value.node, formed(value)) for name, value in function.takes.items()}
        returns = {name: formed(reference.values[name]) for name in function.returns}
        if takes not in seen:
            seen.append(takes)
            yield replace(function, takes=takes, returns=returns)


def forms_text(candidate: Candidate) -> str:
    """The arguments that the function needs in another shape than their natural one."""
    unusual = [
        f"{name} as {dims_text(value.dims)}"
        for name, value in candidate.takes.items()
        if value.dims != natural_dims(value.node, candidate.reference)
    ]
    return f"given {' and '.join(unusual)}" if unusual else ""
