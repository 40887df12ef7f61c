"""The catalogue from the command line, and the text of its rules."""

import json
import re

import pytest

import bngraph as bg
from bngraph.cli import main
from bngraph.targets.paddle.catalogue import CATALOGUE


def emitted(name):
    return bg.emit(CATALOGUE[name].rule, to="paddle")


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
    assert re.findall(r"`(PRIM_VJP|CUSTOM_VJP)`", emitted(name)[f"{name}_paddle.md"]) == [registry]


def test_an_order_that_paddle_lacks(capsys):
    code, text = run(capsys, "emit", "erf", "--to", "paddle", "--order", "2")
    assert code == 2 and "--order 2 is for" in text


def test_the_coverage(capsys):
    covered = json.loads(run(capsys, "rules", "--paddle", "--json")[1])["covered"]
    assert sum(map(len, covered.values())) == 119
    assert "layer_norm" in covered["details.h"] and "swiglu" not in covered["details.h"]


def test_rules_share_one_header_and_define_no_helpers():
    files = [emitted(name) for name, each in CATALOGUE.items() if each.apis[:1] == ("pir",)]
    assert len({each.get("derived_grad_utils.h") for each in files} - {None}) == 1
    rules = (text for each in files for name, text in each.items() if name.endswith("_grad.h"))
    assert [text for text in rules if "[&]" in text] == []
    relu = emitted("relu")["relu_grad.h"]
    assert len(relu[relu.index("template") :].splitlines()) <= 10


def test_the_header_beside_a_rule_is_the_one_that_is_checked(tmp_path, capsys):
    run(capsys, "emit", "relu", "--to", "paddle", "-o", str(tmp_path))
    header = tmp_path / "derived_grad_utils.h"
    header.write_text(header.read_text().replace("FullLike<T>(t, 0,", "FullLike<T>(t, 1,"))
    assert run(capsys, "verify", f"{tmp_path}/relu_grad.h", "--rule", "relu")[0] == 1


@pytest.mark.parametrize(
    ("name", "parameter"),
    [
        ("leaky_relu", "double negative_slope"),
        *((name, "const IntArray& axis") for name in ("amax", "amin", "logsumexp")),
        ("reduce_as", "const Tensor& out_grad"),
        ("add_triple", "const paddle::optional<Tensor>& grad_grad_x"),
    ],
)
def test_a_parameter_is_declared_as_in_paddles_rule(name, parameter):
    assert parameter in emitted(name)[f"{name}_grad.h"]


@pytest.mark.parametrize(
    ("name", "absent"),
    [
        *((name, "MaxOver") for name in ("logsumexp", "amin", "p_norm")),
        ("erf", "sqrt<T>"),
        ("pow", "Where"),
        ("dropout", "equal<T>"),
        ("abs", "greater_than"),
        ("relu", "ConvertToMT"),
    ],
)
def test_what_needs_no_operation_gets_none(name, absent):
    assert absent not in emitted(name)[f"{name}_grad.h"]
