"""`bg.derive` and `bngraph derive`."""

import ast
import json
import os
import re
import subprocess
import sys
from typing import Literal

import numpy as np
import pytest
import torch

import bngraph as bg
from bngraph import rules
from bngraph.cli import main
from tests import references
from tests.autodiff.random_rules import AXES, ON_TORCH, PATTERNS, random_case


@pytest.fixture
def derive(capsys):
    def run(*arguments, code=0):
        with pytest.raises(SystemExit) as stop:
            main(["derive", *arguments])
        printed = capsys.readouterr()
        assert stop.value.code == code, printed.err
        return printed.err if code else printed.out

    return run


def test_batch_norm_as_a_person_would_write_it(derive):
    train, frozen = json.loads(derive("batch_norm", "--json"))["modes"]
    assert list(train["formulas"].items())[-6:] == [
        ("sum_dy", 'sum(dy, "n ...")'),
        ("sum_dy_xc", 'sum(dy * (x - mean), "n ...")'),
        ("k1", "sum_dy_xc * inv_std**2 / count"),
        ("dx", "scale * inv_std * (dy - k1 * (x - mean) - sum_dy / count)"),
        ("dscale", "sum_dy_xc * inv_std"),
        ("dbias", "sum_dy"),
    ]
    assert frozen["formulas"]["dx"] == "dy * scale * inv_std"
    assert (train["switches"], frozen["switches"]) == ({"training": True}, {"training": False})
    assert (train["reductions"], train["passes"], train["proved"]) == (2, 1, True)
    assert sorted(train["saved"]) == ["inv_std", "mean", "scale", "x"]


def test_steps_show_the_stages_and_the_identity(derive):
    text = derive("batch_norm", "--mode", "train", "--steps")
    assert "dvar = -dinv_std * inv_std**3 / 2" in text
    assert 'sum(x - mean, "n ...") = 0' in text
    assert "training=False" not in text
    assert "Step" not in derive("batch_norm")
    [mode] = json.loads(derive("softmax", "--steps", "--json"))["modes"]
    assert ['sum(y, "d") = 1'] in [step["equations"] for step in mode["steps"]]


def test_settings_that_give_one_graph_are_one_mode(derive):
    batch, frozen = json.loads(derive("paddle_batch_norm", "--json"))["modes"]
    assert (len(batch["settings"]), len(frozen["settings"])) == (3, 5)
    assert not any(batch["switches"].values())
    assert len(bg.derive(rules.mxnet_batch_norm).modes) == 4
    assert [mode.heading for mode in bg.derive(rules.paddle_batch_norm, is_test=False).modes] == [
        "paddle_batch_norm with is_test=False, use_global_stats=False",
        "paddle_batch_norm with is_test=False, use_global_stats=True",
    ]


def test_modes_that_differ_only_in_their_state_are_not_merged():
    @bg.rule(x="n c", seen=bg.state("c"))
    def tracked(x, seen, *, track=True, unused=False):
        if track:
            seen.update(x.mean("n"))
        return x * 2

    headings = [mode.heading for mode in bg.derive(tracked).modes]
    assert headings == ["tracked with track=True", "tracked with track=False"]


@pytest.mark.parametrize(
    ("flags", "results"),
    [
        (["--jvp"], ["y_dot"]),
        (["--order", "2"], ["d2x", "d2scale", "d2bias", "ddy"]),
        (["--jvp", "--order", "2"], ["y_ddot"]),
    ],
)
def test_other_derivatives(derive, flags, results):
    [mode] = json.loads(derive("layer_norm", "--json", *flags))["modes"]
    assert mode["proved"]
    assert list(mode["results"].values()) == results
    assert all(f"\n    {name} = " in derive("layer_norm", "--steps", *flags) for name in results)


class ComparisonsAsNumbers(ast.NodeTransformer):
    """In a rule a comparison counts as 0 or 1, but PyTorch does not subtract one."""

    def visit_Compare(self, node):
        return ast.Call(ast.Name("number"), [self.generic_visit(node)], [])


def evaluate_formulas(formulas, case, cotangents):
    def spread(array, axes):
        return torch.tensor(array)[tuple(slice(None) if a in axes else None for a in AXES)]

    def size(axes):
        return np.prod([case.inputs["x"].shape[AXES.index(axis)] for axis in axes.split()])

    def number(value):
        return torch.as_tensor(value, dtype=torch.float64)

    def where(condition, *choices):
        return torch.where(condition != 0, *map(number, choices))

    scope = {**ON_TORCH, "sum": ON_TORCH["total"], "max": ON_TORCH["largest"], "eps": 0.3}
    scope |= {"size": size, "where": where, "pi": torch.tensor(np.pi, dtype=torch.float64)}
    scope |= {"number": number, "sqrt": lambda value: number(value).sqrt()}
    scope["prod"] = ON_TORCH["product"]
    scope["position"] = lambda axis: spread(np.arange(float(size(axis))), [axis])
    scope |= {name: spread(array, PATTERNS[name].split()) for name, array in case.inputs.items()}
    scope |= dict(zip(cotangents, map(spread, case.cotangents, case.result_axes), strict=True))
    for name, formula in formulas.items():
        assert name not in scope
        scope[name] = eval(ast.unparse(ComparisonsAsNumbers().visit(ast.parse(formula))), scope)
    return scope


def test_printed_formulas_compute_the_gradients():
    """Python's `and`, `or` and `not` take no tensors, so rules that print those are passed over."""
    checked = 0
    for case in map(random_case, range(60)):
        [mode] = bg.derive(case.definition).modes
        if re.search(r"\b(and|or|not|inf|log\(1)\b", " ".join(mode.formulas.values())):
            continue
        cotangents = [node.attr for node in mode.trace.cotangents.values()]
        found = evaluate_formulas(mode.formulas, case, cotangents)["dx"]
        wanted = references.expected(case).grads["x"]
        np.testing.assert_allclose(
            found.expand(wanted.shape), wanted, 1e-7, 1e-7, err_msg=case.rule
        )
        checked += 1
    assert checked >= 15


def test_python_prints_what_the_command_prints(derive):
    shown = bg.derive(rules.batch_norm, training=False, layout="NHWC", eps=0.1)
    assert str(shown) == repr(shown)
    assert derive("batch_norm", "--set", "training=false").startswith(str(shown))


@bg.rule(x="n c", gain_2="c")
def awkward(x, gain_2, *, kind: Literal["50%_{", "a\\b^$"] = "50%_{"):
    x_hat = x - x.mean("n")
    return x_hat * gain_2 if kind == "50%_{" else x * x.sum("n") * x


def assert_balanced(latex):
    bare = re.sub(r"\\[\\{}%$_&#]", "", latex)
    assert bare.count("{") == bare.count("}")
    assert bare.count(r"\left") == bare.count(r"\right")
    assert "%" not in bare
    assert not re.search(r"_[^{]", bare)


def test_latex_and_jupyter(derive):
    printed = derive("batch_norm", "--latex", "--steps")
    assert r"\mathrm{dx} &= \mathrm{dy} \cdot \mathrm{scale} \cdot \mathrm{inv\_std}" in printed
    assert_balanced(printed)
    derivation = bg.derive(awkward, steps=True)
    assert r"\hat{x} &= x - \operatorname*{mean}_{n} \left(x\right)" in derivation.latex()
    assert r"x \cdot \left(\sum_{n} \left(x\right)\right) \cdot x" in derivation.latex()
    assert_balanced(derivation.latex())
    display = derivation._repr_latex_()
    assert display.startswith("$$") and display.endswith("$$")
    assert_balanced(display)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["batchnorm"], "did you mean batch_norm"),
        (["batch_norm", "--order", "3"], "order must be 1 or 2"),
        (["batch_norm", "--set", "trainng=1"], "did you mean 'training'"),
        (["batch_norm", "--layout", "HWCN"], "unknown layout"),
        (["layer_norm", "--mode", "eval"], "which layer_norm lacks"),
    ],
)
def test_bad_arguments(derive, arguments, message):
    assert message in derive(*arguments, code=2)


def test_a_rules_own_option_comes_before_one_of_derives():
    @bg.rule(x="n c")
    def block(x, *, order: Literal["pre", "post"] = "pre"):
        return x * (2 if order == "pre" else 3)

    assert [mode.formulas["dx"] for mode in bg.derive(block, order="post").modes] == ["3 * dy"]


def test_only_a_rule_can_be_derived():
    with pytest.raises(bg.OptionError, match=r"@bg\.rule"):
        bg.derive(lambda x: x)


def test_a_mistake_in_one_mode_names_its_line_and_its_mode(derive, tmp_path):
    path = tmp_path / "mine.py"
    path.write_text(
        "import bngraph as bg\n"
        "@bg.rule(x='n c')\n"
        "def mine(x, *, order=False):\n"
        "    return x.mean('h') if order else x * x\n"
    )
    message = derive(f"{path}:mine", code=2)
    assert "mine.py:4" in message and "order=True" in message
    assert "dx = 2 * dy * x" in derive(f"{path}:mine", "--set", "order=false")


def test_the_result_depends_on_no_hash_and_on_no_earlier_derivation():
    script = (
        "import sys, bngraph as bg, bngraph.rules as r\n"
        "names = ['group_norm', 'masked_batch_norm', 'batch_renorm'][::int(sys.argv[1])]\n"
        "print(sorted(str(bg.derive(getattr(r, n), order=2, steps=True)) for n in names))\n"
        "assert not {'torch', 'cupy', 'jax'} & set(sys.modules)"
    )
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", script, step], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for step, seed in [("1", "1"), ("-1", "2")]
    )
    assert first == second


def test_rules_of_scalars_of_unrelated_axes_and_with_nothing_to_differentiate():
    @bg.rule(x="", w="")
    def scalars(x, w):
        return bg.exp(x) * w + bg.relu(x)

    @bg.rule(x="n", w="c")
    def unrelated(x, w):
        return x - x.mean(), w * w.sum()

    @bg.rule(x=bg.mask("n c"))
    def counted(x):
        return x.sum("n")

    for rule in (scalars, unrelated, counted):
        for options in ({}, {"jvp": True}, {"order": 2}, {"jvp": True, "order": 2}):
            derivation = bg.derive(rule, steps=True, **options)
            assert derivation.modes[0].proved
            assert "Forward" in str(derivation)
    assert bg.derive(scalars).modes[0].formulas["dw"] == "dy * exp(x)"
    assert bg.derive(unrelated).modes[0].formulas["dx"] == 'dy0 - mean(dy0, "n")'
