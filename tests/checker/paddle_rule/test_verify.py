"""`bngraph verify` on composite rules in C++."""

import json

import pytest

import bngraph as bg
from bngraph import rules
from bngraph.checker.paddle_rule import verify_paddle_rule
from bngraph.cli import main
from tests.targets import own_rules

HAND_WRITTEN = """\
#pragma once
#include "paddle/fluid/primitive/decomp_utils/decomp_utils.h"

namespace paddle {
namespace primitive {
namespace details {
using Tensor = paddle::Tensor;

template <typename T>
void other_grad(const Tensor& x, Tensor* x_grad) {
  set_output<T>(no_such_primitive<T>(x, "}"), x_grad);  // {
}

template <typename T>
static Tensor mean_of_last(const Tensor& t) {
  if (t.shape().back() < 0) PD_THROW("needs a static width");
  return sum<T>(t, {-1}, t.dtype(), true) * (1.0 / t.shape().back());
}

template <typename T>
void rms_norm_grad(const Tensor& out_grad,
                   const Tensor& x,
                   const paddle::optional<Tensor>& weight,
                   const Tensor& r,  /* 1 / rms */
                   Tensor* x_grad,
                   Tensor* weight_grad) {
  VLOG(4) << "rms_norm_grad";
  std::vector<int64_t> shape = x.shape();
  shape.back() = 1;
  mean_of_last<T>(x);
  const Tensor inv_std = reshape<T>(r, shape), x_hat = x * inv_std;
  const Tensor g = weight ? out_grad * weight.get() : out_grad;
  if (x_grad) set_output<T>(inv_std * (g - x_hat * mean_of_last<T>(g * x_hat)), x_grad);
  if (weight_grad) {
    const Tensor rows = reshape<T>(out_grad * x_hat, {-1, x.shape().back()});
    set_output<T>(sum<T>(rows, {0}, x.dtype(), false), weight_grad);
  }
}
}  // namespace details
}  // namespace primitive
}  // namespace paddle
"""


def emitted(tmp_path, rule, *edits, **options):
    text = bg.emit(rule, to="paddle", **options)[f"{rule.name}_grad.h"]
    for old, new in edits:
        assert text.count(old) == 1
        text = text.replace(old, new)
    (tmp_path / "rule.h").write_text(text)
    return tmp_path / "rule.h"


def verdicts(report):
    return {name: str(output.verdict) for name, output in report.outputs.items()}


def refuted(tmp_path, *edits, **options):
    path = emitted(tmp_path, rules.batch_norm, *edits)
    options = {"layout": "NHWC", **options}
    report = verify_paddle_rule(path, None, rules.batch_norm, options, dtype="float64")
    assert (report.verdict, report.exit_code) == ("refuted", 1)
    wrong = {k: v for k, v in report.outputs.items() if v.verdict == "refuted"}
    assert {v.verdict for k, v in report.outputs.items() if k not in wrong} == {"proved"}
    return {name: output.diagnosis.splitlines() for name, output in wrong.items()}


def test_the_emitted_rule_is_proved(tmp_path, capsys):
    path = emitted(tmp_path, rules.layer_norm)
    with pytest.raises(SystemExit) as stop:
        main(["verify", f"{path}:layer_norm_grad", "--rule", "layer_norm", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert (stop.value.code, report["verdict"], report["warnings"]) == (0, "proved", [])
    assert list(report["outputs"]) == ["dx", "dscale", "dbias"]


def test_a_mode_test_that_differs_from_the_forwards(tmp_path):
    flags = "is wrong when is_test=true, use_global_stats=false, trainable_statistics=true"
    diagnoses = refuted(tmp_path, ("(is_test && !trainable_statistics)", "is_test"))
    assert [lines[0] for lines in diagnoses.values()] == [f"x_grad {flags}", f"scale_grad {flags}"]


def test_parameter_gradients_that_need_x_grad(tmp_path):
    edits = [
        (f"if ({name}_grad && {name})", f"if (x_grad && {name}_grad && {name})")
        for name in ("scale", "bias")
    ]
    assert refuted(tmp_path, *edits, is_test=False) == {
        f"d{name}": [f"{name}_grad is left unset when x_grad is not requested"]
        for name in ("scale", "bias")
    }


def test_dividing_by_the_inverse_deviation(tmp_path):
    diagnoses = refuted(
        tmp_path, ("dscale = sum_dy_xc * inv_std;", "dscale = sum_dy_xc / inv_std;"), is_test=False
    )
    assert list(diagnoses) == ["dscale"]
    assert diagnoses["dscale"][0] == "scale_grad is wrong in every case"
    assert "divides by inv_std" in "".join(diagnoses["dscale"])


def test_a_hand_written_rule_in_a_larger_file(tmp_path):
    (tmp_path / "details.h").write_text(HAND_WRITTEN, newline="\r\n")
    report = verify_paddle_rule(
        tmp_path / "details.h", "rms_norm_grad", rules.rms_norm, bind={"r": "inv_std"}
    )
    assert verdicts(report) == {"dx": "proved", "dscale": "proved"}
    assert any("static width" in each and "shapes are dynamic" in each for each in report.warnings)
    conditions = "; ".join(report.outputs["dx"].conditions)
    assert "not (shapes are dynamic" in conditions and "the dtype is not float16" in conditions
    # Of the later extents it refuses only the last, at any rank.
    assert "later extent" in conditions and "rank=1 or 2," not in conditions


@pytest.mark.sample(0)
def test_a_crash_is_a_refutation(tmp_path):
    edit = (
        "scale ? along_c(scale.get()) : full_scalar<T>(1, dtype)",
        "along_c(Tensor(*scale.get_ptr()))",
    )
    report = verify_paddle_rule(
        emitted(tmp_path, rules.instance_norm, edit), None, rules.instance_norm
    )
    assert report.outputs["dx"].diagnosis == "the rule crashes (SIGSEGV) when scale is absent"


@pytest.mark.sample(0)
@pytest.mark.parametrize(
    ("rule", "options"),
    [
        *((rule, {}) for rule in (rules.batch_norm, rules.group_norm, rules.softmax)),
        *((rule, {}) for rule in (rules.instance_norm, rules.ghost_batch_norm, own_rules.by_kind)),
        (rules.batch_norm, {"paddle_api": "prim"}),
    ],
    ids=str,
)
def test_other_emitted_rules_are_proved(tmp_path, rule, options):
    report = verify_paddle_rule(emitted(tmp_path, rule, **options), None, rule)
    assert (report.verdict, report.warnings) == ("proved", [])


@pytest.mark.sample(0)
def test_a_compiler_error_points_at_the_users_line(tmp_path):
    (tmp_path / "details.h").write_text(
        HAND_WRITTEN.replace("other_grad(", "other_grad(const Tensor& out_grad, ")
    )
    with pytest.raises(bg.OptionError, match=r"details\.h:11:.*no_such_primitive"):
        verify_paddle_rule(tmp_path / "details.h", "other_grad", rules.softmax)


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        (HAND_WRITTEN, None, "needs a name.*other_grad and rms_norm_grad"),
        (HAND_WRITTEN, "norm_grad", "has no `template <typename T> void norm_grad`"),
        (HAND_WRITTEN, "rms_norm_grad", "what does r hold"),
        (HAND_WRITTEN[:900], "rms_norm_grad", "incomplete"),
        ("template <typename T> void f(Widget w, Tensor* x_grad) {}", "f", "`Widget w`"),
    ],
    ids=range(5),
)
def test_bad_input(tmp_path, text, name, message):
    (tmp_path / "details.h").write_text(text)
    with pytest.raises(bg.OptionError, match=message):
        verify_paddle_rule(tmp_path / "details.h", name, rules.rms_norm)
