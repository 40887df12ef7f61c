"""Rules that get a signature of their own: the forward decomposition, and then the grad rule."""

import re

import numpy as np
import pytest
import yaml

import bngraph as bg
from bngraph import rules
from tests import references
from tests.references import NORMS
from tests.targets import own_rules
from tests.targets.emitted import assert_close
from tests.targets.own_rules import CALLS, Call
from tests.targets.paddle.compiled import ROUTES, check_operator, compile_all

BUILT_IN = ("batch_norm", "layer_norm", "group_norm", "instance_norm", "softmax")
SHIPPED = [getattr(rules, name) for name in NORMS if name not in BUILT_IN]
OWN = list(dict.fromkeys(call.rule for call in CALLS))


def shipped_call(rule, switches, shape=(6, 4, 3, 5), layout=None):
    case = references.sample(rule, switches, shape=shape)
    shapes = [array.shape for array in case.inputs.values()]
    if layout:
        shapes = [(*s[:1], *s[2:], s[1]) if s == shape else s for s in shapes]
    # An attribute is a C float.
    floats = {name: float(np.float32(value)) for name, value in case.floats.items()}
    return Call(
        getattr(rules, rule), shapes, case.options | floats | ({"layout": layout} if layout else {})
    )


SHIPPED_CALLS = [
    *(shipped_call(rule, switches) for rule, switches in references.MODES if rule not in BUILT_IN),
    *(shipped_call(rule.name, {}, (6, 4)) for rule in SHIPPED),
    *(shipped_call(name, {}, layout="NHWC") for name in ("masked_batch_norm", "ghost_batch_norm")),
    Call(rules.ghost_batch_norm, [(5, 4), *[(4,)] * 4], {"training": False, "eps": 0.25}),
    Call(rules.batch_norm_relu, [(5, 4), None, None, (4,), (4,)], {"eps": 0.25, "momentum": 0.5}),
]


def fixed_options(call):
    """A layout that no attribute can give has to be chosen at emission."""
    return (
        {"layout": "NHWC"} if call.rule is own_rules.head_norm and "layout" in call.options else {}
    )


@pytest.fixture(scope="module")
def compiled(tmp_path_factory, full):
    older = [*SHIPPED, *OWN] if full else [own_rules.every_primitive, own_rules.transposed]
    calls = [*SHIPPED_CALLS, *CALLS]
    emissions = {(c.rule, "pir", *fixed_options(c)): (c.rule, fixed_options(c)) for c in calls}
    emissions |= {(rule, "prim"): (rule, {"paddle_api": "prim"}) for rule in older}
    return compile_all(emissions, tmp_path_factory.mktemp("paddle"))


@pytest.mark.parametrize("call", [*SHIPPED_CALLS, *CALLS], ids=str)
def test_matches_the_numpy_back_end(compiled, call):
    for route in ROUTES:
        check_operator(compiled[call.rule, "pir", *fixed_options(call)], call, route)
    if older := compiled.get((call.rule, "prim", *fixed_options(call))):
        check_operator(older, call, "eager")


@pytest.mark.parametrize("route", ROUTES)
def test_padding_may_hold_nan(compiled, route):
    case = references.sample("masked_batch_norm")
    case = case.with_inputs(x=np.where(case.inputs["mask"][:, None], case.inputs["x"], np.nan))
    operator = compiled[rules.masked_batch_norm, "pir"]
    values = {
        **case.inputs,
        **case.floats,
        "training": True,
        "data_format": "NCHW",
        "out_grad": case.dy,
    }
    grads = operator.grad(values | operator.forward(values, route), route)
    assert_close(tuple(grads.values()), tuple(references.expected(case).grads.values()), 1e-7)


def test_an_unknown_switch_value_is_refused(compiled):
    values = {"x": np.ones((3, 4)), "level": np.ones(4), "steps": np.ones(()), "kind": "l3"}
    with pytest.raises(ValueError, match="kind must be l1, l2 or"):
        compiled[own_rules.by_kind, "pir"].forward(values)


@pytest.mark.parametrize("api", ["pir", "prim"])
@pytest.mark.parametrize(
    "rule", [*(getattr(rules, name) for name in rules.__all__), *OWN], ids=repr
)
def test_the_text_follows_paddles_conventions(rule, api):
    files = bg.emit(rule, to="paddle", paddle_api=api)
    assert (f"{rule.name}_decomp.h" in files) == (rule not in [getattr(rules, n) for n in BUILT_IN])
    (entry,) = yaml.safe_load(files[f"{rule.name}_backward.yaml"])
    assert entry["composite"].startswith(f"{rule.name}_grad(")
    for text in (text for name, text in files.items() if name.endswith(".h")):
        assert text.isascii()
        assert [line for line in text.splitlines() if len(line) > 80] == []
        # Arithmetic on attributes is within the constant that it makes.
        code = re.sub(r'//.*|".*"|(?<=(?:scalar|alarOf)<T>)\([^;]*?dtype\)', "", text)
        assert "scale<T>" not in code
        assert not re.search(r"[*/] [\d.]+|\b[\d.]+ [*/] (?!\(i )", code), "tensor * constant"
        assert api == "pir" or not re.search(r"\b(rsqrt|shape64|ConvertTo\w+|full_scalar)<", code)
