"""`bg.verify`: reads its arguments, examines each rank, and joins what was found."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from bngraph.checker.arrays import Storage, likely_libraries, names_used
from bngraph.checker.calling import CallError
from bngraph.checker.candidates import Candidate, Function
from bngraph.checker.examination import Examination, examine
from bngraph.checker.kernels import examine_kernel
from bngraph.checker.matching import Wiring, forms_text, match_formula, match_function
from bngraph.checker.own_forward import OwnForward, read_inputs
from bngraph.checker.reference import Reference, rule_references, run_spellings, switches_text
from bngraph.checker.report import Report, Verdict
from bngraph.checker.selection import Maker, Selection
from bngraph.checker.subjects import Backward, subject_of
from bngraph.codegen.names import listing
from bngraph.errors import OptionError
from bngraph.frontends.axes import Dim, dims_text
from bngraph.graph.definition import Rule, as_rule
from bngraph.graph.signature import Declaration
from bngraph.support.dtypes import float_dtype

_USUAL_RANK = 4


def verify(
    backward: Any,
    rule: Rule | None = None,
    *,
    forward: Callable[..., Any] | None = None,
    inputs: Mapping[str, str | Declaration] | None = None,
    bind: Mapping[str, str] | None = None,
    returns: str | Sequence[str] | None = None,
    device: Any = None,
    dtype: Any = None,
    shape: Sequence[int] | None = None,
    **options: Any,
) -> Report:
    """Proves a backward for all sizes, or refutes it with a counterexample and the reason.

    `backward` is a NumPy or PyTorch function, a `torch.autograd.Function`, or a formula as text.
    It is checked against `rule`, or else against its own `forward`, whose arrays `inputs`
    describes, as in `{"x": "n d"}`. `options` are switches, floats, axis sizes and `layout`.
    `bind` maps its names to the rule's, and `returns` lists its results. Any of `device`, `dtype`
    and `shape` has it tested as an opaque kernel.
    """
    order = returns.replace(",", " ").split() if isinstance(returns, str) else returns
    wiring = Wiring(dict(bind or {}), order)
    opaque = any(each is not None for each in (device, dtype, shape))
    storage = _storage(device, dtype) if opaque else Storage()
    rank = None if shape is None else len(shape)
    if rule is not None and inputs:
        raise OptionError("a rule declares its own inputs: give --rule or --input, not both")
    if isinstance(backward, str):
        if rule is None or opaque or forward or returns:
            raise OptionError("a formula takes --rule, and no forward, results, device or dtype")
        name, libraries = "the formula", ["numpy"]
        groups = _formula_makers(backward, as_rule(rule), options, wiring)
    else:
        subject = subject_of(backward, forward)
        name, libraries = subject.name, likely_libraries(subject.functions, storage.device)
        if rule is None:
            groups = _own_makers(subject, inputs, options, wiring, storage, rank)
        else:
            groups = _rule_makers(subject, as_rule(rule), options, wiring, rank)
    starts = Selection(storage, shape, options).starts(groups, libraries)
    if opaque:
        agreeing = [start for start in starts if not start.failures] or starts
        nearest = min(agreeing, key=lambda start: abs(len(start.first.sample.shape) - _USUAL_RANK))
        found = [examine_kernel(nearest)]
    else:
        found = [examine(start, options) for start in starts]
    return _joined(found, f"{name} against {rule.name if rule else 'its own forward'}")


def _storage(device: Any, dtype: Any) -> Storage:
    place = str(device or "cpu").lower()
    if not re.fullmatch(r"cpu|cuda(:\d+)?", place):
        raise OptionError(f"the device must be cpu or cuda, not {device!r}")
    return Storage(float_dtype(dtype or "float32"), place)


def _formula_makers(
    text: str, rule: Rule, options: Mapping[str, Any], wiring: Wiring
) -> list[list[Maker]]:
    """The ranks at which the formula can be read: `H` means nothing at rank 2."""
    errors, readable = [], []
    for reference in rule_references(rule, rule.options(options), None)[0]:
        try:
            readable.append(match_formula(text, reference, wiring.bind))
        except OptionError as error:
            errors.append(error)
    if not readable:
        raise errors[min(2, len(errors) - 1)]
    return [[partial(lambda formula, _: formula, formula) for formula in readable]]


def _rule_makers(
    subject: Backward, rule: Rule, options: Mapping[str, Any], wiring: Wiring, rank: int | None
) -> list[list[Maker]]:
    signature = rule.signature
    known = {*signature.switches, *signature.floats, "layout"}
    constants = {
        name: value
        for name, value in options.items()
        if name in subject.parameters and name not in known and not signature.axis_named(name)
    }
    checked = rule.options({name: v for name, v in options.items() if name not in constants})

    def make(reference: Reference, library: str) -> Candidate:
        function = match_function(subject, reference, replace(wiring, constants=constants))
        return replace(function, library=library)

    groups = rule_references(rule, checked, rank)
    return [[partial(make, reference) for reference in group] for group in groups]


def _own_makers(
    subject: Backward, inputs: Mapping[str, str | Declaration] | None, options: Mapping[str, Any],
    wiring: Wiring, storage: Storage, rank: int | None,
) -> list[list[Maker]]:  # fmt: skip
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
    own = OwnForward(subject, read_inputs(inputs), options, wiring)

    def make(runs: Mapping[str, Dim], library: str) -> Candidate:
        whole = own.candidate(runs, library, storage)
        for split in own.splits() if whole.reference.untraced else ():
            try:
                if not (parted := split.candidate(runs, library, storage)).reference.untraced:
                    return parted
            except CallError:
                continue
        return whole

    groups = run_spellings([each.pattern for each in own.inputs.values()], rank, own.lengths)
    return [[partial(make, runs) for runs in group] for group in groups]


def _joined(found: list[Examination], subject: str) -> Report:
    """One report for all ranks. Code that fixes its axes answers only for the rank it suits."""
    wrong = [each for each in found if each.refuted]
    right = [each for each in found if not each.refuted]
    candidate = found[0].tester.candidate
    if wrong and (not right or _is_for_any_rank(candidate)):
        shown, notes = [max(wrong, key=lambda each: len(each.failures))], []
    else:
        shown, notes = right, [f"at rank {_ranks(wrong)} it runs, but is wrong"] if wrong else []
    chosen = max(reversed(shown), key=lambda each: len(each.proof.obstacles))
    report, candidate = chosen.report(), chosen.tester.candidate
    reference, outputs = candidate.reference, dict(report.outputs)
    for name, output in outputs.items():
        if output.verdict is Verdict.PROVED:
            conditions = [c for each in shown for c in each.proof.conditions.get(name[1:], ())]
            conditions += [f"the rank is {_ranks(right)}"] if notes else []
            outputs[name] = replace(output, conditions=list(dict.fromkeys(conditions)))
    switches = switches_text({k: v for k, v in reference.constants.items() if k != "layout"})
    axes = f"axes {dims_text(reference.first.dims)}" if len(shown) == 1 else f"rank {_ranks(shown)}"
    return replace(
        report,
        outputs=outputs,
        warnings=[*report.warnings, *notes],
        subject=", ".join(filter(None, [subject, switches, axes, forms_text(candidate)])),
    )


def _ranks(found: list[Examination]) -> str:
    return listing((str(len(each.first.sample.shape)) for each in found), "or")


def _is_for_any_rank(candidate: Candidate) -> bool:
    """It asks for the rank, or it gives a parameter's gradient the right shape at several."""
    if not isinstance(candidate, Function):
        return False
    used = {name for each in candidate.subject.functions for name in names_used(each)}
    reduces = any(dims != candidate.reference.first.dims for dims in candidate.returns.values())
    return reduces or not {"ndim", "dim", "ndimension"}.isdisjoint(used)
