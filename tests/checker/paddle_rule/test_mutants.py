"""Single edits of emitted rules. The wheel says whether each still gives the right gradient."""

import random
import re

import numpy as np
import pytest

import bngraph as bg
from bngraph.checker.paddle_rule.cases import draw_case
from bngraph.checker.paddle_rule.findings import Findings
from bngraph.checker.paddle_rule.library import CompiledRules, Unit, build
from bngraph.checker.paddle_rule.matching import match_function
from bngraph.checker.paddle_rule.proving import Explorer
from bngraph.checker.paddle_rule.recording import Recorder, build_recorder
from bngraph.checker.paddle_rule.settings import call_settings
from bngraph.checker.paddle_rule.source import code_only, find_function
from bngraph.checker.paddle_rule.tensors import UnknownError
from bngraph.targets.paddle.catalogue import CATALOGUE

# The prover spends minutes on a near miss in these.
SLOW = ("prod", "p_norm")
EDITS = [
    (r" \* (?=[\w(])", " / "),
    (r" / ", " * "),
    (r" - (?=\w)", " + "),
    (r" \+ (?=\w+<T>)", " - "),
    (r"greater_than", "greater_equal"),
    (r"greater_equal", "greater_than"),
    (r"full_scalar<T>\(1,", "full_scalar<T>(2,"),
    (r"full_scalar<T>\(0,", "full_scalar<T>(1,"),
    (r"(?<!-)\bdy \* (?!-)", "-dy * -"),
    (r"axis, reduce_all\)", "axis, false)"),
    (r" \* (?=[\w(])", " + "),
    (r" / ", " - "),
]


def mutants(count):
    found = []
    for name in (k for k, each in CATALOGUE.items() if "pir" in each.apis and k not in SLOW):
        text = bg.emit(CATALOGUE[name].rule, to="paddle")[f"{name}_grad.h"]
        for old, new in EDITS:
            places = re.finditer(old, code_only(text))
            found += [(name, text[: each.start()] + new + text[each.end() :]) for each in places]
    return random.Random(0).sample(found, count)


def is_wrong_on_wheel(library, number, match, settings):
    outputs = match.operator.entry.outputs
    for setting in settings:
        for case in (draw_case(setting, seed > 0, seed) for seed in range(5)):
            attributes = [*case.attributes.values(), *(True for _ in outputs)]
            try:
                results = library.call(number, list(case.tensors.values()), attributes, "eager")
            except ValueError:
                return True
            for actual, expected in zip(results, case.expected.values(), strict=False):
                if actual.shape != expected.shape:
                    return True
                defined = np.isfinite(expected) & (np.isfinite(actual) | (not case.has_ties))
                if not np.allclose(actual[defined], expected[defined], 1e-6, 1e-9):
                    return True
    return False


@pytest.mark.sample(0)
def test_no_mutant_gets_a_false_verdict(tmp_path):
    chosen, functions, verdicts = mutants(200), [], []
    for number, (_, text) in enumerate(chosen):
        (path := tmp_path / f"rule{number}.h").write_text(text)
        functions.append(find_function(path, None))
    program = build_recorder(functions, tmp_path)
    units = [
        Unit(f"namespace v{i} {{\n{each.text}\n}}", (f"v{i}::{each.name}",))
        for i, each in enumerate(functions)
    ]
    library, false = CompiledRules(build(units, tmp_path)), []
    for number, (name, text) in enumerate(chosen):
        match = match_function(functions[number], CATALOGUE[name].rule, {}, None, {})
        settings = list(call_settings(match, {}))
        try:
            evidence = Explorer(Recorder(program, number), match, True, "float64").explore(settings)
        except UnknownError:
            continue
        verdicts.append(verdict := str(Findings(match, evidence).report("").verdict))
        is_wrong = is_wrong_on_wheel(library, number, match, settings)
        if verdict == ("proved" if is_wrong else "refuted"):
            false.append((verdict, text))
    assert false == []
    # A few edits make the rule do something that the recorder does not know.
    assert len(verdicts) >= 195 and verdicts.count("tested") <= 20 and "proved" in verdicts
