"""The catalogue's rules: proved, and run on the wheel. CI takes a seeded sample of them."""

import json
import random
from dataclasses import replace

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
from bngraph.checker.paddle_rule.source import find_function
from bngraph.cli import main
from bngraph.targets.paddle.catalogue import CATALOGUE

RULES = [(name, api) for name, each in CATALOGUE.items() for api in each.apis or ["pir"]]
ON_THE_EDGES = [("divide", "pir"), ("pow", "pir"), ("p_norm", "pir"), ("bce_loss", "pir")]


def pytest_generate_tests(metafunc):
    if "key" in metafunc.fixturenames:
        metafunc.parametrize("key", chosen(metafunc.config), ids="-".join)


def chosen(config):
    return RULES if config.getoption("--full") else random.Random(0).sample(RULES, 4)


@pytest.fixture(scope="module")
def functions(request, tmp_path_factory):
    folder, found = tmp_path_factory.mktemp("rules"), {}
    for name, api in dict.fromkeys([*chosen(request.config), *ON_THE_EDGES]):
        text = bg.emit(CATALOGUE[name].rule, to="paddle", paddle_api=api)[f"{name}_grad.h"]
        (path := folder / f"{name}_{api}.h").write_text(text)
        found[name, api] = find_function(path, None)
    return found


@pytest.fixture(scope="module")
def program(functions, tmp_path_factory):
    return build_recorder(list(functions.values()), tmp_path_factory.mktemp("recorder"))


@pytest.fixture(scope="module")
def on_wheel(functions, tmp_path_factory):
    units = [
        Unit(f"namespace v{i} {{\n{each.text}\n}}", (f"v{i}::{each.name}",), api)
        for i, ((_, api), each) in enumerate(functions.items())
    ]
    library = CompiledRules(build(units, tmp_path_factory.mktemp("wheel")))
    return lambda key, *call: library.call(list(functions).index(key), *call)


def match_of(functions, key):
    return match_function(functions[key], CATALOGUE[key[0]].rule, {}, None, {})


def test_a_rule_is_proved(functions, program, key):
    match, recorder = match_of(functions, key), Recorder(program, list(functions).index(key))
    settings = list(call_settings(match, {}))
    evidence = Explorer(recorder, match, key[1] == "pir", None).explore(settings)
    report = Findings(match, evidence).report("")
    assert (report.verdict, report.warnings, evidence.conditions) == ("proved", [], {}), str(report)


def test_a_rule_runs_on_the_wheel(functions, on_wheel, key):
    match, rng = match_of(functions, key), random.Random(0)
    settings, outputs = list(call_settings(match, {})), match.operator.entry.outputs
    routes = ("static", "dynamic") if key[1] == "pir" else ()
    calls = [(each, "eager") for each in settings]
    calls += [
        (each, route) for route in routes for each in (settings[0], *rng.choices(settings, k=3))
    ]
    for setting, route in calls:
        case = draw_case(setting, has_ties=rng.random() < 0.5)
        attributes = [*case.attributes.values(), *(name in case.expected for name in outputs)]
        results = on_wheel(key, list(case.tensors.values()), attributes, route)
        for name, expected in case.expected.items():
            actual, defined = results[outputs.index(name)], np.isfinite(expected)
            assert actual.shape == expected.shape, (route, case.attributes)
            np.testing.assert_allclose(actual[defined], expected[defined], 1e-9, 1e-12)


def test_an_empty_tensor_has_an_empty_gradient(functions, on_wheel, key):
    match = match_of(functions, key)
    # The last of them keeps an axis. Paddle has no maximum over an empty one.
    *_, setting = (e for e in call_settings(match, {}) if len(e.dims) == 2 and not e.facts)
    case = draw_case(replace(setting, sizes={**setting.sizes, setting.reference.axes[0]: 0}))
    attributes = [*case.attributes.values(), *(True for _ in case.expected)]
    results = on_wheel(key, list(case.tensors.values()), attributes, "eager")
    for actual, expected in zip(results, case.expected.values(), strict=False):
        assert actual.shape == expected.shape and not actual.size


@pytest.mark.parametrize(
    ("name", "tensors", "attributes", "expected"),
    [
        ("divide", [[1e-25], [1e-25], [1], [1]], [-1, False, True], [-1e25]),
        ("pow", [[0, 2], [1, 1]], [0.0, True], [0, 0]),
        ("p_norm", [[1, -2], 2, 1], [np.inf, 0, 0.0, False, False, True], [0, -1]),
        ("p_norm", [[0, 0], 0, 1], [2.0, 0, 0.0, False, False, True], [0, 0]),
        ("bce_loss", [[0, 1, 0], [0, 1, 1], [1, 1, 1]], [True], [0, 0, -1e12]),
    ],
)
def test_extreme_values(on_wheel, name, tensors, attributes, expected):
    arrays = [np.array(each, np.float32) for each in tensors]
    results = on_wheel((name, "pir"), arrays, attributes, "eager")
    np.testing.assert_allclose(next(e for e in results if e is not None), expected, 1e-6)


def run(capsys, *arguments):
    try:
        code = main(list(arguments))
    except SystemExit as stop:
        code = stop.code
    printed = capsys.readouterr()
    return code or 0, printed.out + printed.err


def test_from_an_operators_name_to_a_proof(tmp_path, capsys):
    assert run(capsys, "emit", "exp", "--to", "paddle", "--order", "2", "-o", str(tmp_path))[0] == 0
    assert "composite_double_backward_api.h" in (tmp_path / "exp_double_paddle.md").read_text()
    code, text = run(capsys, "verify", f"{tmp_path}/exp_double_grad.h", "--rule", "exp_double")
    assert code == 0, text


@pytest.mark.parametrize(("name", "registry"), [("erf", "PRIM_VJP"), ("relu", "CUSTOM_VJP")])
def test_the_note_names_the_registration_list(name, registry):
    note = bg.emit(CATALOGUE[name].rule, to="paddle")[f"{name}_paddle.md"]
    assert note.count("_VJP") == note.count(registry) == 1


def test_an_order_that_paddle_lacks(capsys):
    code, text = run(capsys, "emit", "erf", "--to", "paddle", "--order", "2")
    assert code == 2 and "--order 2 is for" in text


def test_the_coverage(capsys):
    covered = json.loads(run(capsys, "rules", "--paddle", "--json")[1])["covered"]
    assert sum(map(len, covered.values())) >= 115
    assert "layer_norm" in covered["details.h"] and "swiglu" not in covered["details.h"]
