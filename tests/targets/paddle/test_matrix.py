"""Each covered rule compiles with no warning, is proved, and matches the wheel's kernel."""

import math
import os
import random
import re
import subprocess
from dataclasses import replace
from functools import cache

import numpy as np
import paddle
import pytest

import bngraph as bg
from bngraph.checker.audit.operator_probe import eager_gradients
from bngraph.checker.audit.operators import OperatorPlan
from bngraph.checker.paddle_rule import library
from bngraph.checker.paddle_rule.cases import draw_case
from bngraph.checker.paddle_rule.findings import Findings
from bngraph.checker.paddle_rule.library import CompiledRules, Unit, build
from bngraph.checker.paddle_rule.matching import match_function
from bngraph.checker.paddle_rule.proving import Explorer
from bngraph.checker.paddle_rule.reading import unseen_input
from bngraph.checker.paddle_rule.recording import Recorder, build_recorder
from bngraph.checker.paddle_rule.settings import call_settings
from bngraph.checker.paddle_rule.source import find_function
from bngraph.targets.paddle.catalogue import CATALOGUE, coverage

KEYS = [
    (name, "pir" if file == "details.h" else "prim")
    for file, names in coverage().items()
    for name in names
]
# Emitted too, though Paddle has no such rule or it has a wider domain.
KEYS += [(name, "pir") for name, each in CATALOGUE.items() if not each.apis]
EXTREMES = [1e-25, -1e-25, 1e25, -1e25, 100, -100, 1]
# Paddle's `equal` cannot tell these apart.
TINY = [1e-17, 3e-17, -2e-17]
# Within the domain, and with no product that overflows on the way.
OWN_EXTREMES = {"acos_double": [[1e-25, -1, 1]], "prod": [[1e-25, 1e10, -100]]}
PROGRAMS = 3
STRICT = "-Wall -Wextra -Wno-unused-parameter -Werror"


def has_zero(case, _):
    return (case.inputs["x"] == 0).any()


def has_tie(case, _):
    return (case.inputs["x"] == case.inputs["y"]).any()


def has_epsilon_or_tied_norm(case, _):
    epsilon, porder = case.attributes["epsilon"], case.attributes["porder"]
    is_small = np.abs(case.tensors["out"]).min(initial=1) < 1e-6
    return (math.isinf(porder) and case.has_ties) or epsilon > 1e-6 or is_small


# Where the wheel does not give the derivative of its forward. docs/paddle.md lists these.
KERNEL_DEFECTS = {
    "leaky_relu": has_zero,
    "prod": has_zero,
    "p_norm": has_epsilon_or_tied_norm,
    "masked_fill": lambda _, pointer: pointer == "value_grad",
    **dict.fromkeys(["swish", "swiglu"], lambda case, _: (case.inputs["x"] > 1e20).any()),
    "maximum_double": has_tie,
    "minimum_double": has_tie,
    **dict.fromkeys(["multiply_double", "add_triple"], lambda case, _: 0 in case.shape),
}


def rule_of(name):
    return CATALOGUE[name].rule if name in CATALOGUE else getattr(bg.rules, name)


@cache
def plan_of(name):
    return OperatorPlan(CATALOGUE[name])


@pytest.fixture(scope="module")
def functions(request, tmp_path_factory):
    """Those of the tests that are to run."""
    items = (each for each in request.session.items if each.path == request.path)
    chosen = [getattr(each, "callspec", None) for each in items]
    folder, found = tmp_path_factory.mktemp("rules"), {}
    for name, api in dict.fromkeys(each.params["key"] for each in chosen):
        for file, text in bg.emit(rule_of(name), to="paddle", paddle_api=api).items():
            (folder / file).write_text(text)
        found[name, api] = find_function(folder / f"{name}_grad.h", None)
    return found


@pytest.fixture(scope="module")
def program(functions, tmp_path_factory):
    return build_recorder(list(functions.values()), tmp_path_factory.mktemp("recorder"))


@pytest.fixture(scope="module")
def on_wheel(functions, tmp_path_factory):
    """One library, in which a warning from a rule or from its header is an error."""
    units = [
        Unit(f"namespace v{i} {{\n{each.text}\n}}", (f"v{i}::{each.name}",), api)
        for i, ((_, api), each) in enumerate(functions.items())
    ]
    with pytest.MonkeyPatch.context() as patch:
        # As part of the compiler's name, the flags are in the cache's key.
        patch.setenv("CXX", f"{os.environ.get('CXX') or 'g++'} {STRICT}")
        patch.setattr(library, "build_library", build_with_warnings)
        compiled = CompiledRules(build(units, tmp_path_factory.mktemp("wheel")))
    return lambda key, *call: compiled.call(list(functions).index(key), *call)


def build_with_warnings(compiler, text, path, *flags):
    """Paddle's headers and the bridge are taken as the system's, whose warnings are not shown."""
    flags = [re.sub("^-I", "-isystem", each) for each in flags]
    command = [*compiler, "-std=c++17", "-shared", "-fPIC", "-o", path, "-xc++", "-", *flags]
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    return done.stderr if done.returncode else None


def check_proof(function, recorder, name, api):
    match = match_function(function, rule_of(name), {}, None, {})
    evidence = Explorer(recorder, match, api == "pir", None).explore(list(call_settings(match, {})))
    report = Findings(match, evidence).report("")
    assert not unseen_input(function)
    assert (report.verdict, report.warnings, evidence.conditions) == ("proved", [], {}), str(report)


def empty_cases(plan):
    """Each axis in turn has length 0, whether it is reduced, kept or broadcast."""
    settings = dict.fromkeys(case.setting for case in plan.samples if len(case.shape) == 2)
    for setting in settings:
        for (axis,) in setting.dims:
            yield draw_case(replace(setting, sizes={**setting.sizes, axis: 0}))


def extreme_case(plan, numbers, step):
    """In float32, each input `step` places on. Paddle's forward gives the saved output."""
    case = next(e for e in plan.samples if len(e.shape) == 1 and not e.setting.facts)
    case = draw_case(replace(case.setting, sizes=dict.fromkeys(case.setting.sizes, len(numbers))))
    values = {
        name: np.roll(np.float32(numbers), step * i) if array.dtype == float else array
        for i, (name, array) in enumerate(case.inputs.items())
    }
    tensors = {k: v.astype(np.float32) if v.dtype == float else v for k, v in case.tensors.items()}
    tensors |= {name: array for name, array in values.items() if name in tensors}
    if "out" in tensors and "out" not in values:
        arguments = plan.arguments(case, False)
        given = {name: paddle.to_tensor(array) for name, array in values.items()}
        scope = {"paddle": paddle, **given, **arguments["attributes"]}
        tensors["out"] = eval(arguments["call"], scope).numpy()
    return replace(case, inputs=values, tensors=tensors, expected=dict.fromkeys(case.expected))


def kernel_gradients(plan, case):
    """`None` if the kernel refuses the call."""
    if plan.listed.byte_mask:
        # Its forward would draw a mask of its own.
        tensors = map(paddle.to_tensor, stored_tensors(plan, case))
        return {"x": paddle._C_ops.dropout_grad(*tensors, *case.attributes.values()).numpy()}
    arguments = plan.arguments(replace(case, wanted=tuple(case.expected)), False)
    if any(each is not None and each.dtype == np.float32 for each in case.tensors.values()):
        arguments["inputs"] = {**arguments["inputs"], **case.inputs} | {
            k: case.tensors[k] for k in arguments["inputs"] if k not in case.inputs
        }
        arguments["seeds"] = [np.float32(each) for each in arguments["seeds"]]
    try:
        return eager_gradients(**arguments)[0]
    except (ValueError, RuntimeError, NameError):
        return None


def stored_tensors(plan, case):
    return [
        array.astype(np.uint8) if name == plan.listed.byte_mask else array
        for name, array in case.tensors.items()
    ]


def agree(actual, wanted, tolerance):
    """Wherever `wanted` is a finite number."""
    if actual is None or actual.shape != wanted.shape:
        return False
    defined = np.isfinite(wanted)
    return np.allclose(actual[defined], wanted[defined], tolerance, tolerance * 1e-2)


def check_kernel(call, name, api):
    plan, rng = plan_of(name), random.Random(0)
    outputs, compared, faults = plan.listed.entry.outputs, 0, []
    lists = OWN_EXTREMES.get(name, [EXTREMES, TINY])
    extremes = [extreme_case(plan, each, step) for each in lists for step in (0, 1)]
    groups = [plan.samples, list(empty_cases(plan)), extremes]
    is_excused = KERNEL_DEFECTS.get(name, lambda *_: False)
    programs = [each for group in groups for each in rng.sample(group, min(PROGRAMS, len(group)))]
    for case in (case for group in groups for case in group):
        kernel = kernel_gradients(plan, case)
        compared += kernel is not None
        routes = ("eager", "static", "dynamic") if api == "pir" and case in programs else ("eager",)
        attributes = [*case.attributes.values(), *(each in case.expected for each in outputs)]
        for route in routes:
            results = call(stored_tensors(plan, case), attributes, route)
            for pointer, derived in case.expected.items():
                actual = results[outputs.index(pointer)]
                theirs = (kernel or {}).get(pointer.removesuffix("_grad"))
                is_right = derived is None or agree(actual, derived, 1e-9)
                matches = theirs is None or agree(
                    actual, theirs, 1e-6 if derived is not None else 1e-4
                )
                if not is_right or not (matches or is_excused(case, pointer)):
                    faults.append((route, pointer, case.tensors, case.attributes, actual, theirs))
    assert not faults, f"{len(faults)} faults, such as {faults[0]}"
    assert compared > len(plan.samples) // 4


@pytest.mark.sample(4)
@pytest.mark.parametrize("key", KEYS, ids="-".join)
def test_a_rule(functions, program, on_wheel, key):
    """test_paddle_kernels.py compares the norms and softmax with their kernels."""
    check_proof(functions[key], Recorder(program, list(functions).index(key)), *key)
    if key[0] in CATALOGUE:
        check_kernel(lambda *call: on_wheel(key, *call), *key)


@pytest.mark.parametrize(
    ("key", "tensors", "attributes", "expected"),
    [
        (("divide", "pir"), [[1e-25], [1e-25], [1], [1]], [-1, False, True], [-1e25]),
        (("pow", "pir"), [[0, 2], [1, 1]], [0.0, True], [0, 0]),
        (("p_norm", "pir"), [[1, -2], 2, 1], [np.inf, 0, 0.0, False, False, True], [0, -1]),
        (("p_norm", "pir"), [[0, 0], 0, 1], [2.0, 0, 0.0, False, False, True], [0, 0]),
        (("p_norm", "pir"), [[], 0, 1], [np.inf, 0, 0.0, False, False, True], []),
        (("logsumexp", "pir"), [[], -np.inf, 1], [(0,), False, False, True], []),
        (("bce_loss", "pir"), [[0, 1, 0], [0, 1, 1], [1, 1, 1]], [True], [0, 0, -1e12]),
    ],
)
def test_extreme_values(on_wheel, key, tensors, attributes, expected):
    arrays = [np.array(each, np.float32) for each in tensors]
    results = on_wheel(key, arrays, attributes, "eager")
    np.testing.assert_allclose(next(e for e in results if e is not None), expected, 1e-6)
