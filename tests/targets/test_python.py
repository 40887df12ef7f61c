"""What holds for the NumPy, PyTorch and JAX targets alike."""

import ast
import inspect
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import bngraph as bg
from bngraph import rules
from tests import references
from tests.references import NORMS
from tests.targets import own_rules
from tests.targets.emitted import TARGETS, assert_close, function_of, run
from tests.targets.own_rules import CALLS

SHIPPED = [getattr(rules, name) for name in rules.__all__]
OWN = list(dict.fromkeys(call.rule for call in CALLS))


def run_case(case, target, **more):
    options = {**case.options, **case.floats, **more}
    return run(getattr(rules, case.rule), target, case.inputs.values(), case.cotangents, **options)


def check_case(case, target, **more):
    wanted = references.expected(case)
    assert_close(run_case(case, target, **more), (wanted.outputs, wanted.grads, wanted.state))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("rule", "switches"), references.MODES, ids=references.MODE_IDS)
def test_shipped_rules_match_autograd(rule, switches, target):
    check_case(references.sample(rule, switches), target)


@pytest.mark.parametrize("target", ["numpy", "torch"])
@pytest.mark.parametrize("shape", [(6, 4), (6, 4, 3, 2, 5)])
@pytest.mark.parametrize("rule", NORMS)
def test_other_ranks(rule, shape, target):
    check_case(references.sample(rule, shape=shape, trailing=1 + (len(shape) > 2)), target)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("call", CALLS, ids=str)
def test_own_rules_match_the_numpy_back_end(call, target):
    outputs, cotangents, grads, state = call.expected()
    found = run(call.rule, target, call.arrays(), cotangents, **call.options)
    assert_close(found, (outputs, grads, state))


@pytest.mark.parametrize("target", ["numpy", "torch"])
@pytest.mark.parametrize(
    "call",
    [
        own_rules.Call(rules.batch_norm, [(3, 2, 5, 4), *[(4,)] * 4], {"layout": "nhwc"}),
        own_rules.Call(rules.batch_norm, [(3, 5, 4), *[None] * 4], {"layout": "n ... c"}),
        own_rules.Call(rules.group_norm, [(3, 5, 6), (6,), None], {"layout": "NLC", "groups": 2}),
        own_rules.Call(rules.per_activation_norm, [(3, 5, 4), *[(5, 4)] * 4], {"layout": "NLC"}),
        own_rules.Call(
            rules.adaptive_layer_norm, [(3, 4, 2, 5), (3, 4), (3, 4)], {"layout": "NHWC"}
        ),
        own_rules.Call(rules.layer_norm, [(3, 4, 5), None, (4, 5)]),
        own_rules.Call(rules.layer_norm, [(3, 4, 5), None, None], {"d": (4, 5)}),
        own_rules.Call(rules.ghost_batch_norm, [(5, 4), *[(4,)] * 4], {"training": False}),
        own_rules.Call(rules.batch_norm, [(0, 4, 3), *[(4,)] * 4]),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_layouts_absent_inputs_and_empty_batches(call, target):
    outputs, cotangents, grads, state = call.expected()
    found = run(call.rule, target, call.arrays(), cotangents, **call.options)
    given = {name: array for name, array in state.items() if array is not None}
    assert_close((found[0], {name: found[2][name] for name in given}), (outputs, given))
    assert_close(found[1], grads)


def test_a_layout_given_at_emission_may_be_any_order():
    call = own_rules.Call(rules.batch_norm, [(4, 2, 5, 3), *[(4,)] * 4], {"layout": "c ... n"})
    layer = function_of(rules.batch_norm, "numpy", layout="c ... n")
    assert_close(layer(*call.arrays()), call.expected()[0][0])
    with pytest.raises(ValueError, match="emitted for the layout"):
        layer(*call.arrays(), layout="NCHW")


@pytest.mark.parametrize("target", TARGETS)
def test_padding_and_kinks(target):
    masked = references.sample("masked_batch_norm")
    padded = np.where(masked.inputs["mask"][:, None], masked.inputs["x"], np.nan)
    check_case(masked.with_inputs(x=padded), target)
    block = references.sample("batch_norm_add_relu")
    zeros, residual = np.zeros(4), np.maximum(block.inputs["residual"], 0)
    check_case(block.with_inputs(scale=zeros, bias=zeros, residual=residual), target)
    check_case(references.sample("darknet_batch_norm").with_inputs(x=np.ones((6, 4, 3, 5))), target)


@pytest.mark.parametrize("target", TARGETS)
def test_half_inputs_are_computed_in_float32(target):
    case = references.sample("batch_norm", shape=(40, 4, 30, 5))
    single = {name: array.astype(np.float32) for name, array in case.inputs.items()}
    case = case.with_inputs(**single | {"x": (100 * case.inputs["x"]).astype(np.float16)})
    dy = case.cotangents[0].astype(np.float16)
    (y,), grads, state = run(rules.batch_norm, target, case.inputs.values(), [dy], **case.floats)
    dtypes = [np.asarray(each).dtype for each in (y, grads["x"], grads["scale"], *state.values())]
    assert dtypes == [np.float16] * 2 + [np.float32] * 3
    wanted = references.expected(case)
    assert_close(((y,), grads, state), (wanted.outputs, wanted.grads, wanted.state), 2e-3)


@pytest.mark.parametrize(
    ("rule", "shapes", "options", "message"),
    [
        (rules.batch_norm, [(1, 4)], {}, "more than one value"),
        (rules.batch_norm, [(3, 4)], {"training": False}, "needs running_mean and running_var"),
        (rules.batch_norm, [(3, 4), (1,)], {}, r"scale must have shape \(4,\), not \(1,\)"),
        (rules.batch_norm, [(3, 4)], {"layout": "NHWC"}, "rank 2"),
        (rules.batch_norm, [(3, 4)], {"layout": "CN"}, "must be one of"),
        (rules.group_norm, [(3, 4)], {"groups": 3}, "length 4 does not split"),
        (own_rules.head_norm, [(3, 4)], {}, "give the size of heads or k"),
        (own_rules.by_kind, [(3, 4), (4,)], {"kind": "l3"}, "kind must be 'l1', 'l2' or"),
        (own_rules.by_kind, [(1, 4), (4,)], {}, r'needs 100% of a "batch"\\'),
    ],
)
def test_bad_calls_are_refused(rule, shapes, options, message):
    with pytest.raises(ValueError, match=message):
        function_of(rule, "numpy")(*map(np.ones, shapes), **options)


def test_a_mode_given_at_emission_is_the_only_one():
    case = references.sample("batch_norm", {"training": False})
    layer = function_of(rules.batch_norm, "numpy", training=False, eps=0.3)
    assert_close(layer(*case.inputs.values()), references.expected(case).outputs[0])
    with pytest.raises(ValueError, match="training must be False"):
        layer(*case.inputs.values(), training=True)


@pytest.mark.parametrize("rule", SHIPPED, ids=rules.__all__)
def test_the_function_has_the_rules_signature(rule):
    own = inspect.signature(rule.function).parameters
    emitted = inspect.signature(function_of(rule, "numpy")).parameters
    assert list(emitted)[: len(own)] == list(own)
    for name, parameter in own.items():
        assert emitted[name].kind == parameter.kind
        assert parameter.default in (emitted[name].default, parameter.empty)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("emitted")
    for target in TARGETS:
        for rule in (*SHIPPED, *OWN):
            ((name, text),) = bg.emit(rule, to=target).items()
            assert name == f"{rule.name}.py"
            (folder / f"{target}_{name}").write_text(text, encoding="ascii")
    return folder


@pytest.mark.parametrize(
    "settings", ["--isolated", f"--config={Path(__file__).parents[2]}/pyproject.toml"]
)
def test_ruff_finds_nothing(folder, settings):
    command = [sys.executable, "-m", "ruff", "check", "--no-cache", settings, "."]
    finished = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout


def test_only_the_framework_is_imported(folder):
    for path in folder.iterdir():
        nodes = ast.walk(ast.parse(path.read_text()))
        imports = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
        modules = {alias.name.partition(".")[0] for node in imports for alias in node.names}
        assert modules <= {"math", path.name.partition("_")[0]}


def test_shared_work_is_written_once():
    source = bg.emit(rules.paddle_batch_norm, to="numpy")["paddle_batch_norm.py"]
    tree = ast.parse(source)
    for function in (node for node in tree.body if isinstance(node, ast.FunctionDef)):
        operations = [
            ast.unparse(node) for node in ast.walk(function) if isinstance(node, ast.BinOp)
        ]
        assert operations.count("x - mean") <= 1
    assert source.count("var + eps\n") == 1


def test_modes_with_different_numbers_of_results_are_refused():
    @bg.rule(x="n d")
    def layer(x, *, with_mean=False):
        return (x, x.mean("d")) if with_mean else x * x

    with pytest.raises(bg.OptionError, match="--set with_mean=VALUE"):
        bg.emit(layer, to="numpy")
    assert bg.emit(layer, to="numpy", with_mean=True)
