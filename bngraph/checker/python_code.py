"""Makes candidates of a formula, and of code that is called from Python."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bngraph.checker.arrays import likely_libraries
from bngraph.checker.calling import CallError
from bngraph.checker.candidates import Candidate
from bngraph.checker.function import PythonFunction
from bngraph.checker.matching import match_formula, match_function, natural_dims
from bngraph.checker.own_forward import OwnForward, read_inputs
from bngraph.checker.ranks import judge
from bngraph.checker.reference import (
    Reference,
    Sample,
    rule_references,
    run_spellings,
    spelled_node,
)
from bngraph.checker.report import Report
from bngraph.checker.request import Request, Wiring
from bngraph.checker.samples import inside_domain
from bngraph.checker.selection import Maker
from bngraph.checker.subjects import Subject, subject_of
from bngraph.errors import OptionError
from bngraph.frontends.axes import Dim, Value
from bngraph.graph.definition import Options, Rule


def verify_formula(request: Request) -> Report:
    if request.rule is None or request.opaque or request.forward or request.wiring.returns:
        raise OptionError("a formula takes --rule, and no forward, results, device or dtype")
    groups = _formula_makers(request.backward, request.rule, request.options, request.wiring)
    return judge(request, "the formula", groups)


def verify_python(
    request: Request, subject: Subject | None = None, kind: type[PythonFunction] = PythonFunction,
    libraries: Sequence[str] = (),
) -> Report:  # fmt: skip
    """Another front end gives its own `subject` to be called, or its own `kind` of candidate."""
    subject = subject or subject_of(request.backward, request.forward)
    if request.rule is None:
        groups = _own_makers(request, subject, kind)
    else:
        groups = _rule_makers(request, request.rule, subject, kind)
    libraries = libraries or subject.libraries
    libraries = libraries or likely_libraries(subject.functions, request.handover.device)
    return judge(request, subject.name, groups, libraries)


def _formula_makers(
    text: str, rule: Rule, options: Mapping[str, Any], wiring: Wiring
) -> list[list[Maker]]:
    """The ranks at which the formula can be read: `H` means nothing at rank 2."""
    errors, readable = [], []
    for reference in rule_references(rule, rule.options(options), None)[0]:
        try:
            readable.append(match_formula(text, _defined(reference), wiring.bind))
        except OptionError as error:
            errors.append(error)
    if not readable:
        raise errors[min(2, len(errors) - 1)]
    return [[partial(lambda formula, _: formula, formula) for formula in readable]]


def _split_options(
    request: Request, rule: Rule, parameters: Container[str]
) -> tuple[Options, dict[str, Any]]:
    """The rule's own options, and the values of those parameters that the rule does not know."""
    signature, options = rule.signature, request.options
    known = {*signature.switches, *signature.floats, "layout"}
    constants = {
        name: value
        for name, value in options.items()
        if name in parameters and name not in known and not signature.axis_named(name)
    }
    return rule.options({n: v for n, v in options.items() if n not in constants}), constants


def references_by_rank(
    request: Request, rule: Rule, parameters: Container[str]
) -> tuple[Iterator[Reference], dict[str, Any]]:
    checked, constants = _split_options(request, rule, parameters)
    groups = rule_references(rule, checked, request.rank)
    return (_defined(each) for group in groups for each in group), constants


def _rule_makers(
    request: Request, rule: Rule, subject: Subject, kind: type[PythonFunction]
) -> list[list[Maker]]:
    checked, constants = _split_options(request, rule, subject.parameters)

    def make(reference: Reference, library: str) -> Candidate:
        wiring = replace(request.wiring, constants=constants)
        reference = _defined(reference)
        try:
            function = match_function(subject, reference, wiring, kind)
        except OptionError:
            if subject.name != f"{rule.name}_backward":
                raise
            function = match_function(subject, *_as_emitted(rule, checked, reference, wiring), kind)
        return replace(function, library=library)

    groups = rule_references(rule, checked, request.rank)
    return [[partial(make, reference) for reference in group] for group in groups]


def _defined(reference: Reference) -> Reference:
    outputs = [output for output, _ in reference.seeds]

    def is_defined(sample: Sample) -> bool:
        return all(np.isfinite(value).all() for value in sample.evaluate(outputs))

    return inside_domain(reference, is_defined) or reference


def _as_emitted(
    rule: Rule, options: Options, reference: Reference, wiring: Wiring
) -> tuple[Reference, Wiring]:
    """With the names that `emit` gives to the values that its forward saves."""
    from bngraph.targets.numpy import saved_arguments

    trace = rule.trace({**options.plain_sizes, **options.switches})
    sizes = {axis: options.plain_sizes[axis] for axis in trace.short_axes if axis in options.sizes}
    named, constants = dict(reference.named), dict(wiring.constants)
    for name, node in saved_arguments(rule, sizes, trace.switches).items():
        if node is None:
            constants[name] = None
        elif name not in reference.values:
            spelled = spelled_node(node, reference, rule)
            named[name] = Value(spelled, natural_dims(spelled, reference))
    return replace(reference, named=named), replace(wiring, constants=constants)


def _own_makers(
    request: Request, subject: Subject, kind: type[PythonFunction]
) -> list[list[Maker]]:
    inputs, handover, rank = request.inputs, request.handover, request.rank
    if not subject.has_forward:
        raise OptionError(
            f"there is nothing to check {subject.name} against: give --rule RULE, or its own "
            "forward with --forward FILE:NAME"
        )
    if not inputs:
        raise OptionError(
            "give the axes of each array that the forward takes, as in --input 'x=n d' --input "
            f"'gamma=d'; its arguments are {', '.join(subject.parameters)}"
        )
    own = OwnForward(subject, read_inputs(inputs), request.options, request.wiring, kind)

    def make(runs: Mapping[str, Dim], library: str) -> Candidate:
        whole = own.candidate(runs, library, handover)
        for split in own.splits() if whole.reference.untraced else ():
            try:
                if not (parted := split.candidate(runs, library, handover)).reference.untraced:
                    return parted
            except CallError:
                continue
        return whole

    groups = run_spellings([each.pattern for each in own.inputs.values()], rank, own.lengths)
    return [[partial(make, runs) for runs in group] for group in groups]
