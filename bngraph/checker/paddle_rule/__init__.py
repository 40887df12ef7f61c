"""Checks a composite grad rule in Paddle's C++ against the backward that a rule gives."""

import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from bngraph.checker.paddle_rule.cases import wheel_cases
from bngraph.checker.paddle_rule.findings import Findings
from bngraph.checker.paddle_rule.library import Unit, build
from bngraph.checker.paddle_rule.matching import Match, match_function
from bngraph.checker.paddle_rule.proving import Evidence, Explorer, unseen_input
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
    settings = list(call_settings(match, own))
    if not settings:
        raise OptionError(
            "no small shape meets the rule's requirements: give sizes with --set AXIS=N"
        )
    with tempfile.TemporaryDirectory() as folder:
        try:
            recorder = Recorder(build_recorder([function], Path(folder)))
            evidence = Explorer(recorder, match, api == "pir", dtype).explore(settings)
            evidence.obstacle = unseen_input(function)
        except UnknownError as error:
            reason = f"the recorder cannot run {error}"
            if dtype not in (None, "float64"):
                raise OptionError(f"--dtype {dtype} does not apply, as {reason}") from None
            if not find_spec("paddle"):
                raise OptionError(
                    f"{reason}; to test it: pip install paddlepaddle==3.3.1"
                ) from None
            evidence = run_on_wheel(function, match, settings, api, Path(folder))
            evidence.obstacle = reason
    if all(isinstance(outcome, str) for outcome in evidence.outcomes):
        raise OptionError(
            f"{function.name} could not be run: in every case it {evidence.outcomes[0]}"
        )
    unread = [each.name for each in match.operator.attributes.unread if each.name in match.used]
    for name in unread:
        evidence.conditions[f"{match.names[name]} == {settings[0].attributes[name]!r}"] = None
    ranks = sorted({len(each.dims) for each in settings})
    scope = f"rank {ranks[0]}" + f" to {ranks[-1]}" * (len(ranks) > 1) + f", {dtype}" * bool(dtype)
    subject = f"{function.name} against {match.operator.layer.rule.name} ({scope})"
    return Findings(match, evidence).report(f"{subject}, in {len(evidence.outcomes)} calls")


def run_on_wheel(
    function: CppFunction, match: Match, settings: Sequence[CallSetting], api: str, folder: Path
) -> Evidence:
    cases, calls = wheel_cases(settings, with_programs=api == "pir"), list[WorkerCall]()
    for case in cases:
        wanted = [name in case.wanted for name in match.operator.entry.outputs]
        route = case.route if isinstance(case.route, str) else "dynamic"
        calls.append((list(case.tensors.values()), [*case.attributes.values(), *wanted], route))
    library = build([Unit(function.text, (function.name,), api)], folder)
    return Evidence(cases, run_calls(partial(load_library, library), calls, folder))
