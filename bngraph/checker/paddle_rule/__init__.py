"""Tests a composite grad rule in Paddle's C++ against the backward that a rule gives."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bngraph.checker.paddle_rule.cases import PaddleCase, make_cases
from bngraph.checker.paddle_rule.findings import Findings
from bngraph.checker.paddle_rule.library import Unit, build
from bngraph.checker.paddle_rule.matching import match_function
from bngraph.checker.paddle_rule.source import find_function
from bngraph.checker.paddle_rule.worker import WorkerCall, run_calls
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
) -> Report:
    """Compiles the function against the installed wheel and runs it, so it must be trusted.

    It is tried for every setting of its flags, layout, rank and subset of gradients, apart from
    what `options` fixes. The verdict is `tested` or `refuted`.
    """
    api, own = split_api(options or {})
    function = find_function(Path(path), name)
    api = api or ("prim" if function.is_prim else "pir")
    match = match_function(function, rule, own, signature, bind or {})
    cases = make_cases(match, own, with_programs=api == "pir")
    calls = [_call(case, match.operator.entry.outputs) for case in cases]
    with tempfile.TemporaryDirectory() as folder:
        outcomes = run_calls(
            build([Unit(function.text, (function.name,), api)], Path(folder)), calls
        )
    if all(isinstance(outcome, str) for outcome in outcomes):
        raise OptionError(f"{function.name} could not be run: in every case it {outcomes[0]}")
    subject = f"{function.name} against {match.operator.layer.rule.name}, in {len(outcomes)} calls"
    return Findings(match, cases, outcomes).report(subject)


def _call(case: PaddleCase, outputs: tuple[str, ...]) -> WorkerCall:
    wanted = [name in case.wanted for name in outputs]
    return list(case.tensors.values()), [*case.attributes.values(), *wanted], case.route
