"""Checks a composite grad rule in Paddle's C++ against the backward that a rule gives."""

import itertools
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from bngraph.checker.paddle_rule.cases import wheel_cases
from bngraph.checker.paddle_rule.findings import Findings
from bngraph.checker.paddle_rule.library import Unit, build
from bngraph.checker.paddle_rule.matching import Match, match_function
from bngraph.checker.paddle_rule.placements import usual_ranks
from bngraph.checker.paddle_rule.proving import Evidence, Explorer
from bngraph.checker.paddle_rule.reading import (
    named_ranks,
    tests_presence,
    unseen_input,
    uses_stand_ins,
)
from bngraph.checker.paddle_rule.recording import Recorder, build_recorder
from bngraph.checker.paddle_rule.settings import CallSetting, call_settings
from bngraph.checker.paddle_rule.source import CppFunction, find_function
from bngraph.checker.paddle_rule.tensors import UnknownError
from bngraph.checker.paddle_rule.worker import WorkerCall, load_library, run_calls
from bngraph.checker.report import Report
from bngraph.errors import OptionError
from bngraph.graph.definition import Rule
from bngraph.targets.paddle import split_api

__all__ = ["SUFFIXES", "verify_paddle_rule"]

SUFFIXES = (".h", ".hpp", ".cc", ".cpp", ".cxx")
# One call has this rank, beyond those that a proof claims.
_PROBED_RANK = 6
# Paddle's norms over channels take no more dimensions.
_HIGHEST_WITH_LAYOUT = 5


def verify_paddle_rule(
    path: Path,
    name: str | None,
    rule: Rule,
    options: Mapping[str, Any] | None = None,
    *,
    signature: Path | None = None,
    bind: Mapping[str, str] | None = None,
    dtype: str | None = None,
) -> Report:
    """Compiles the function and runs it, so it must be trusted.

    It is recorded for every setting of its flags, layout, rank and subset of gradients, apart from
    what `options` fixes. What cannot be recorded is tested on the installed wheel.
    """
    api, own = split_api(options or {})
    function = find_function(Path(path), name)
    api = api or ("prim" if function.is_prim else "pir")
    match = match_function(function, rule, own, signature, bind or {})
    ranks, probed = usual_ranks(match.operator), {_PROBED_RANK}
    ranks |= {each for each in named_ranks(function) if each > max(ranks)}
    if match.operator.attributes.layout or match.operator.entry.name == "instance_norm_grad":
        ranks, probed = {each for each in ranks if each <= _HIGHEST_WITH_LAYOUT} or ranks, set()
    settings = list(call_settings(match, own, ranks))
    if not settings:
        raise OptionError(
            "no small shape meets the rule's requirements: give sizes with --set AXIS=N"
        )
    probes = itertools.islice(call_settings(match, own, probed), 1 if probed - ranks else 0)
    with tempfile.TemporaryDirectory() as folder:
        try:
            recorder = Recorder(build_recorder([function], Path(folder)))
            evidence = Explorer(recorder, match, api == "pir", dtype).explore([*settings, *probes])
            evidence.obstacle = unseen_input(function) or evidence.obstacle
        except UnknownError as error:
            reason = f"the recorder cannot run {error}"
            if dtype not in (None, "float64"):
                raise OptionError(f"--dtype {dtype} does not apply, as {reason}") from None
            if not find_spec("paddle"):
                raise OptionError(
                    f"{reason}; to test it: pip install paddlepaddle==3.3.1"
                ) from None
            settings = list(call_settings(match, own))
            evidence = run_on_wheel(function, match, settings, api, Path(folder))
            evidence.obstacle = reason
    if all(isinstance(outcome, str) for outcome in evidence.outcomes):
        raise OptionError(
            f"{function.name} could not be run: in every case it {evidence.outcomes[0]}"
        )
    evidence.conditions |= dict.fromkeys(_not_varied(function, match, settings))
    scope = _ranks_text(sorted({len(each.dims) for each in settings})) + ", sizes from 1"
    scope += ", static shapes" * (api == "prim") + f", {dtype}" * bool(dtype)
    scope += ", stand-ins for Paddle's helpers" * uses_stand_ins(function)
    subject = f"{function.name} against {match.operator.layer.rule.name} ({scope})"
    return Findings(match, evidence).report(f"{subject}, in {len(evidence.outcomes)} calls")


def _not_varied(
    function: CppFunction, match: Match, settings: Sequence[CallSetting]
) -> Iterator[str]:
    """The arguments that the function reads and that every call has alike."""
    for name in (each.name for each in match.operator.attributes.unread):
        if name in match.used and name == settings[0].shape_attribute:
            yield f"{match.names[name]} lists each extent of the result"
        elif name in match.used:
            yield f"{match.names[name]} == {settings[0].attributes[name]!r}"
    for name in match.operator.entry.tensors:
        given = {each.tensors[name] is not None for each in settings}
        meaning = match.operator.meanings.get(name)
        # Paddle's running statistics are optional only in name.
        is_varied = len(given) > 1 or (meaning and meaning.kind == "updated")
        if name in match.optional and not is_varied and tests_presence(function, match.names[name]):
            yield f"{match.names[name]} is {'given' if True in given else 'absent'}"


def _ranks_text(ranks: Sequence[int]) -> str:
    runs = [
        [n for _, n in run] for _, run in itertools.groupby(enumerate(ranks), lambda e: e[1] - e[0])
    ]
    return "rank " + " and ".join(f"{run[0]}" + f" to {run[-1]}" * (len(run) > 1) for run in runs)


def run_on_wheel(
    function: CppFunction, match: Match, settings: Sequence[CallSetting], api: str, folder: Path
) -> Evidence:
    cases, calls = wheel_cases(settings, with_programs=api == "pir"), list[WorkerCall]()
    for case in cases:
        wanted = [name in case.wanted for name in match.operator.entry.outputs]
        route = "dynamic" if isinstance(case.route, int) or case.route == "first" else case.route
        calls.append((list(case.tensors.values()), [*case.attributes.values(), *wanted], route))
    library = build([Unit(function.text, (function.name,), api)], folder)
    return Evidence(cases, run_calls(partial(load_library, library), calls, folder))
