"""Examines a candidate at each rank at which it runs, and joins what was found."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Real

from bngraph.checker.arrays import homes, libraries_named, names_used
from bngraph.checker.candidates import Candidate
from bngraph.checker.examination import Examination, examine
from bngraph.checker.function import PythonFunction
from bngraph.checker.kernels import examine_kernel
from bngraph.checker.matching import forms_text
from bngraph.checker.reference import switches_text
from bngraph.checker.report import Report, Verdict
from bngraph.checker.request import Request
from bngraph.checker.selection import Maker, Selection
from bngraph.frontends.axes import dims_text

_USUAL_RANK = 4


def judge(
    request: Request, name: str, groups: Sequence[Sequence[Maker]],
    libraries: Sequence[str] = ("numpy",),
) -> Report:  # fmt: skip
    """The report on the first of `groups` that runs. A group has a maker for each rank."""
    starts = Selection(request.handover, request.shape, request.options).starts(groups, libraries)
    if request.opaque:
        agreeing = [start for start in starts if not start.failures] or starts
        nearest = min(agreeing, key=lambda start: abs(len(start.first.sample.shape) - _USUAL_RANK))
        others = [start for start in starts if start.failures and not nearest.failures]
        found = [examine_kernel(start, thoroughly=start is nearest) for start in (nearest, *others)]
    else:
        found = [examine(start, request.options, thoroughly=start is starts[0]) for start in starts]
    truth = request.rule.name if request.rule else "its own forward"
    return _joined(found, f"{name} against {truth}", _guessed_library(found[0], libraries))


def _guessed_library(found: Examination, libraries: Sequence[str]) -> list[str]:
    """A condition, for code that names no library and uses a method on which they differ."""
    candidate = found.tester.candidate
    if not isinstance(candidate, PythonFunction) or len(libraries) < 2:
        return []
    functions = candidate.subject.functions
    used = {name for each in functions for name in names_used(each)}
    is_open = {"var", "std"} & used and not set(libraries) & set(libraries_named(functions))
    # Paddle differs from the others in too much to list.
    is_open = is_open or ("paddle" in libraries and candidate.library not in homes(functions))
    return [f"the arrays are {candidate.library}'s"] if is_open else []


def _joined(found: list[Examination], subject: str, given: list[str]) -> Report:
    """One report for all ranks. Code that fixes its axes answers only for the rank it suits."""
    wrong = [each for each in found if each.refuted]
    right = [each for each in found if not each.refuted]
    candidate = found[0].tester.candidate
    stretched = any(each.tester.candidate.reference.stretched for each in wrong)
    if wrong and (not right or stretched or _is_for_any_rank(candidate)):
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
            conditions += given
            outputs[name] = replace(output, conditions=list(dict.fromkeys(conditions)))
    switches = switches_text({k: v for k, v in reference.constants.items() if k != "layout"})
    axes = f"axes {dims_text(reference.first.dims)}" if len(shown) == 1 else f"rank {_ranks(shown)}"
    return replace(
        report,
        outputs=outputs,
        warnings=[*report.warnings, *notes],
        subject=", ".join(filter(None, [subject, switches, axes, *_settings(candidate, shown)])),
    )


def _settings(candidate: Candidate, shown: list[Examination]) -> list[str]:
    """How it was called, beyond what the rule says."""
    stretched = candidate.reference.stretched if len(shown) == 1 else ""
    if not isinstance(candidate, PythonFunction):
        return [stretched, forms_text(candidate)]
    given = {*candidate.takes, *candidate.lengths, *candidate.constants}
    left = {n: p.default for n, p in candidate.subject.parameters.items() if n not in given}
    plain = switches_text({n: v for n, v in left.items() if isinstance(v, Real | str | None)})
    return [stretched, forms_text(candidate), plain and f"with {plain}"]


def _ranks(found: list[Examination]) -> str:
    whole = [each for each in found if not each.tester.candidate.reference.stretched] or found
    *others, last = (str(len(each.first.sample.shape)) for each in whole)
    return f"{', '.join(others)} or {last}" if others else last


def _is_for_any_rank(candidate: Candidate) -> bool:
    """It asks for the rank, or it gives a parameter's gradient the right shape at several."""
    if not isinstance(candidate, PythonFunction):
        return False
    used = {name for each in candidate.subject.functions for name in names_used(each)}
    reduces = any(dims != candidate.reference.first.dims for dims in candidate.returns.values())
    return reduces or not {"ndim", "dim", "ndimension"}.isdisjoint(used)
