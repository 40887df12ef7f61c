"""What a recording may prove, and what must stop it."""

import math

import pytest

import bngraph as bg
from bngraph.checker import paddle_rule
from bngraph.targets.paddle.catalogue import CATALOGUE


@bg.rule(x="...")
def scaled(x, *, k=2.0):
    return k * x * x


@bg.rule(x="... *d")
def mean(x):
    return x.mean("*d")


@bg.rule(x="...")
def leaky(x, *, k=0.5):
    return bg.where(x > 0, x, k * x)


@bg.rule(x=bg.broadcast("..."), y=bg.broadcast("..."))
def product(x, y):
    return x * y


RIGHT = "out_grad * x * full_scalar<T>(2 * k, x.dtype())"
MEAN = """
template <typename T>
void mean_grad(const Tensor& x, const Tensor& out_grad, const IntArray& axis, bool keepdim,
               Tensor* x_grad) {
  const int rank = x.dims().size();
  std::vector<int64_t> axes = axis.GetData();
  for (auto& i : axes) i += i < 0 ? rank : 0;
  for (int i = 0; axis.size() == 0 && i < rank; ++i) axes.push_back(i);
  std::sort(axes.begin(), axes.end());
  Tensor count = full<T>({1}, 1, DataType::INT64), dy = out_grad;
  for (int64_t i : axes) count = count * get_slice<T>(shape64<T>(x), i);
  if (!keepdim) dy = unsqueeze<T>(dy, axes);
  dy = dy / reshape<T>(cast<T>(count, x.dtype()), std::vector<int64_t>{});
  set_output<T>(backend::expand<T>(dy, shape64<T>(x)), x_grad);
}
"""


def check(tmp_path, text, rule, **options):
    (tmp_path / "rule.h").write_text(text)
    return bg.verify(str(tmp_path / "rule.h"), rule, **options)


def pointwise(before="", result=RIGHT):
    return f"""template <typename T>
void f_grad(const Tensor& x, const Tensor& out_grad, float k, Tensor* x_grad) {{
  {before}
  set_output<T>({result}, x_grad);
}}"""


WRONG_IF = "if ({}) return set_output<T>(x + x, x_grad);".format
CASES = {
    "arithmetic on a float": ("", "proved", ""),
    "an assignment to a choice": (
        "float a = 1; int64_t b = 0, c = 0; (true ? b : c) += 1; k = k * a * b;", "proved", "",
    ),
    "a right special case": (
        "if (k == 0.5f) return set_output<T>(out_grad * x, x_grad);", "proved", "",
    ),
    "a wrong special case": (WRONG_IF("k == 3"), "refuted", "when k is 3"),
    "right only for the default": ("k = 2;", "refuted", "in every case"),
    "a threshold on a float": (WRONG_IF("k > 100"), "refuted", "when k is above 100"),
    "a narrow interval": (WRONG_IF("k > 7 && k < 7.001"), "refuted", "above 7 and below 7.001"),
    "a bound itself": (WRONG_IF("k >= 5 && !(k > 5)"), "refuted", "when k is 5"),
    "a clamped float": ("k = std::min(k, 50.0f);", "refuted", "above 50"),
    "a float's sign": ("k = k < 0 ? -std::abs(k) : std::abs(k);", "proved", ""),
    "a test on a computed float": (WRONG_IF("k * k > 1e4"), "tested", "compares"),
    "a truncated float": (WRONG_IF("static_cast<int>(k) == 9"), "tested", "plain C++ number"),
    "a threshold on a size": (WRONG_IF("x.numel() > 1000"), "tested", "1000"),
    "a size as an int": (WRONG_IF("int(x.numel()) == 1000"), "tested", "compares"),
    "a test for no elements": ("if (x.numel() == 0) return by_pass<T>(x, x_grad);", "proved", ""),
    "a multiple of a size": (WRONG_IF("x.numel() * -3 < -3000"), "tested", "compares"),
    "a size as a short": (WRONG_IF("short(x.numel()) == 999"), "tested", "plain C++ number"),
    "a size's bits": (WRONG_IF("(x.numel() | 1) == 999"), "tested", "plain C++ number"),
    "a size as text": (WRONG_IF("std::to_string(x.numel()).size() > 4"), "tested", "plain"),
    "an unsigned difference": (
        "size_t one = 1;" + WRONG_IF("x.dims().size() == 1 && x.numel() - one * 900 < 9"),
        "tested", "unsigned",
    ),
    "an unsigned rank": (
        "int64_t last = -1;" + WRONG_IF("!(last + x.shape().size() < 0) && !x.dims().size()"),
        "refuted", "rank=0",
    ),
    "a high rank": (WRONG_IF("x.dims().size() == 5"), "refuted", "when rank=5"),
    "a rank that is not named": (WRONG_IF("x.dims().size() * 10 > 45"), "refuted", "rank=6"),
    "a number that is never set": (
        "int64_t total; if (x.dims().size()) total = 0; total += 1; k = k * total;",
        "refuted", "reads a number that was never set",
    ),
    "a flag that is never set": (
        "bool odd; if (x.dims().size()) odd = false;" + WRONG_IF("odd"), "refuted", "never set",
    ),
    "a tensor that is never set": (
        "Tensor t; if (x.dims().size()) t = x;" + WRONG_IF("t.dims().size() != x.dims().size()"),
        "refuted", "reads a tensor that was never set",
    ),
    "a constant from the first call": (
        "static const bool is_half = is_half_dtype(x.dtype());" + WRONG_IF("is_half"),
        "tested", "`static`",
    ),
    "a cache": (
        "static std::map<int, int> seen;" + WRONG_IF("++seen[0] > 9999"), "tested", "`static`",
    ),
    "a static constant": ("static const double kOne = 1.0; k = k * kOne;", "proved", ""),
    "a test on a type": (WRONG_IF("std::is_floating_point_v<float>"), "tested", "is_floating"),
    "a whole shape as numbers": (
        "if (x.dims().size() > 1) { auto n = sum<T>(cast<T>(shape64<T>(x), x.dtype()));"
        "auto big = cast<T>(n > full_scalar<T>(999, x.dtype()), x.dtype());"
        f"return set_output<T>({RIGHT} + big, x_grad); }}",
        "tested", "whole shape",
    ),
    "a remainder": (WRONG_IF("x.numel() % 64 == 0"), "tested", "rounds"),
    "a quotient": (WRONG_IF("x.numel() / 1000"), "tested", "rounds"),
    "two equal sizes": (
        WRONG_IF("x.dims().size() > 1 && x.dims()[0] > 0 && x.dims()[0] == x.dims()[1]"),
        "tested", "compares",
    ),
    "a size of one": (
        WRONG_IF("x.dims().size() > 1 && x.dims()[1] == 1"), "refuted", "some extent is 1",
    ),
    "a dtype": (WRONG_IF("x.dtype() == DataType::BFLOAT16"), "refuted", "dtype is bfloat16"),
    "one dynamic extent": (
        WRONG_IF("x.dims().size() > 1 && x.dims()[0] > 0 && x.dims()[1] < 0"),
        "refuted", "one later extent is dynamic",
    ),
    "a counter": ("static int calls = 0;" + WRONG_IF("++calls > 9999"), "tested", "`static`"),
    "another build": ("\n#ifdef PADDLE_WITH_CUDA\nk = 0;\n#endif\n", "tested", "preprocessor"),
}  # fmt: skip


@pytest.mark.sample(4)
@pytest.mark.parametrize("name", CASES)
def test_branches(tmp_path, name):
    before, verdict, phrase = CASES[name]
    output = check(tmp_path, pointwise(before), scaled).outputs["dx"]
    assert (output.verdict, list(output.conditions)) == (verdict, [])
    assert phrase in output.diagnosis


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("old", "new", "phrase"),
    [
        ("", "", None),
        ("std::sort(axes.begin(), axes.end());", "", "when axis is out of order"),
        (
            "  for (auto& i : axes) i += i < 0 ? rank : 0;",
            "  std::sort(axes.begin(), axes.end()); for (auto& i : axes) i += i < 0 ? rank : 0;"
            "if (!std::is_sorted(axes.begin(), axes.end())) return;",
            "when axis is",
        ),
        ("Tensor count", "if (rank == 4 && axes.size() == 1) return; Tensor count", "rank=4"),
        ("if (!keepdim) dy", "dy", "keepdim=true"),
        ("axis.size() == 0 &&", "false &&", "axis is empty"),
    ],
)
def test_axis_lists(tmp_path, old, new, phrase):
    report = check(tmp_path, MEAN.replace(old, new), mean)
    assert report.verdict == ("refuted" if phrase else "proved")
    assert (phrase or "") in report.outputs["dx"].diagnosis


def test_a_slope_that_is_wrong_only_at_the_kink(tmp_path):
    test = "greater_equal<T>(x, full_scalar<T>(0, x.dtype()))"
    report = check(tmp_path, pointwise(result=f"where<T>({test}, out_grad, out_grad * k)"), leaky)
    example = report.counterexample
    assert example.inputs["x"] == 0
    assert example.actual == example.inputs["out_grad"] == 2 * example.expected


def test_a_gradient_that_is_not_summed_back(tmp_path):
    text = """template <typename T>
    void f_grad(const Tensor& x, const Tensor& y, const Tensor& out_grad, Tensor* x_grad,
                Tensor* y_grad) {
      if (x_grad) set_output<T>(reduce_as<T>(out_grad * y, x), x_grad);
      if (y_grad) set_output<T>(out_grad * x, y_grad);
    }"""
    outputs = check(tmp_path, text, product).outputs
    assert outputs["dx"].verdict == "proved"
    assert outputs["dy"].diagnosis == "y_grad has the wrong shape when y is broadcast"


def test_a_checkouts_own_helpers_are_used_and_no_wheel(tmp_path, monkeypatch):
    monkeypatch.setattr(paddle_rule, "run_on_wheel", None)
    header = "paddle/fluid/primitive/decomp_utils/decomp_utils.h"
    (tmp_path / header).parent.mkdir(parents=True)
    (tmp_path / header).write_text("""namespace paddle { class Tensor; namespace primitive {
      template <typename T> void set_output(const Tensor& value, Tensor* out);
      template <typename T> Tensor ConvertToMT(const Tensor& x) { return x + x; }
    } }""")
    text = f'#include "{header}"\n' + pointwise(result=f"ConvertToMT<T>({RIGHT})")
    example = check(tmp_path / "paddle" / "fluid", text, scaled).counterexample
    assert example.actual == pytest.approx(2 * example.expected)


def test_a_dtype_applies_and_a_device_is_refused(tmp_path):
    text = pointwise(result=f"sum<T>(unsqueeze<T>({RIGHT}, {{0}}), {{0}})")
    assert "rounds a sum" in check(tmp_path, text, scaled, dtype="float16").warnings[0]
    assert check(tmp_path, text, scaled, dtype="float32").warnings == []
    with pytest.raises(bg.OptionError, match="do not apply"):
        check(tmp_path, text, scaled, device="cuda")


@pytest.mark.sample(0)
def test_what_cannot_be_recorded_is_tested_on_the_wheel(tmp_path):
    text = pointwise(result=f"squeeze<T>(concat<T>({{unsqueeze<T>({RIGHT}, {{0}})}}), {{0}})")
    output = check(tmp_path, text, scaled).outputs["dx"]
    assert output.verdict == "tested" and "concat" in output.diagnosis
    with pytest.raises(bg.OptionError, match="--dtype float16 does not apply"):
        check(tmp_path, text, scaled, dtype="float16")


def test_a_gradient_never_takes_the_dtype_of_a_mask(tmp_path):
    @bg.rule(x="...", keep=bg.mask("..."))
    def gate(x, keep):
        return bg.where(keep, x, 0), bg.where(keep, 0, 2 * x)

    (entry := tmp_path / "gate.yaml").write_text("""
    forward : gate (Tensor x, Tensor keep) -> Tensor(a), Tensor(b)
    args : (Tensor keep, Tensor a_grad, Tensor b_grad)
    output : Tensor(x_grad)
    optional : a_grad, b_grad
    """)
    text = bg.emit(gate, to="paddle", signature=entry)["gate_grad.h"]
    assert check(tmp_path, text, gate, signature=entry).verdict == "proved"


CONDITIONS = {
    "a size in an int": (
        "auto n = 1; for (int e : x.shape()) n *= std::max(e, 1);",
        f"{RIGHT} * n / full_scalar<T>(n, x.dtype())", "element counts fit in an int",
    ),
    "a product by accumulate": (
        "auto s = x.shape(); int n = std::accumulate(s.begin(), s.end(), 1, std::multiplies<>());",
        f"{RIGHT} * n / full_scalar<T>(n, x.dtype())", "element counts fit in an int",
    ),
    "a rounded constant": (
        "float third = 1 / 3.0;", f"{RIGHT} * third * 3", "0.333333343 stands for",
    ),
    "a number beside a tensor": ("", f"{RIGHT} + 0.0", "not (some extent is dynamic)"),
    "a refused float": (
        'PADDLE_ENFORCE_LT(k, 9, "too steep");', RIGHT, "not (k is 9 or above 9)",
    ),
    "a refused size": (
        'PADDLE_ENFORCE(x.shape().empty() || x.shape()[0] != 1, "too short");', RIGHT,
        "some extent is 1",
    ),
    "an attribute that may be a tensor": (
        WRONG_IF("Scalar(k).FromTensor()"), RIGHT, "no attribute is given as a tensor",
    ),
}  # fmt: skip


@pytest.mark.sample(2)
@pytest.mark.parametrize("name", CONDITIONS)
def test_what_a_proof_assumes_is_stated(tmp_path, name):
    before, result, condition = CONDITIONS[name]
    output = check(tmp_path, pointwise(before, result), scaled).outputs["dx"]
    assert output.verdict == "proved", output.diagnosis
    assert [each for each in output.conditions if condition in each], output.conditions


@pytest.mark.sample(0)
@pytest.mark.parametrize(
    ("result", "verdict"),
    [
        (f"where<T>(isfinite<T>(x), {RIGHT}, x)", "proved"),
        (f"where<T>(isnan<T>(log<T>(x + full_scalar<T>(50, x.dtype()))), x, {RIGHT})", "tested"),
        (f"{RIGHT} * full_scalar<T>(1, DataType::INT64)", "proved"),
        (f"{RIGHT} * cast<T>(x == x, DataType::INT64)", "refuted"),
        (f"tile<T>(full_scalar<T>(1, x.dtype()), Longs(x.dims().size(), 1)) * {RIGHT}", "proved"),
        (f"x.dtype() == DataType::COMPLEX64 ? conj<T>(x) : {RIGHT}", "proved"),
    ],
    ids=["isfinite", "isnan", "an int of rank 0", "an int tensor", "tile", "an untaken conj"],
)
def test_primitives(tmp_path, result, verdict):
    assert check(tmp_path, pointwise(result=result), scaled).verdict == verdict


@bg.rule(x="... c", w=bg.param("c", init=1))
def weighted(x, w):
    return x * w


WEIGHTED = """template <typename T>
void f_grad(const Tensor& x, const paddle::optional<Tensor>& w, const Tensor& out_grad,
            Tensor* x_grad) {{
  set_output<T>({} ? x : w ? out_grad * w.get() : out_grad, x_grad);
}}""".format


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("test", "phrase"),
    [
        ("w && w->dims()[0] > 0 && x.shape().back() < 0", "only the first input is dynamic"),
        ("!w && x.dtype() == DataType::FLOAT16", "w is absent, the dtype is float16"),
    ],
)
def test_weights(tmp_path, test, phrase):
    assert phrase in check(tmp_path, WEIGHTED(test), weighted).outputs["dx"].diagnosis


@pytest.mark.sample(0)
@pytest.mark.parametrize(
    ("test", "verdict"),
    [
        ("false", "proved"),
        ("x.dims().size() == 3 && y.dims().size() == 1", "refuted"),
        ("x.dims().size() == 4 && y.dims().size() == 1", "refuted"),
        ("y.dims().size() == 2 && x.dims().size() == 2 && x.dims()[0] == 1 && y.dims()[1] == 1 "
         "&& out_grad.dims()[0] > 1 && out_grad.dims()[1] > 1", "refuted"),
    ],
)  # fmt: skip
def test_broadcasting_and_an_optional_input(tmp_path, test, verdict):
    text = f"""template <typename T>
    void f_grad(const Tensor& x, const paddle::optional<Tensor>& y0, const Tensor& out_grad,
                Tensor* x_grad) {{
      if (!y0) return;
      const Tensor y = y0.get();
      if (!({test})) set_output<T>(reduce_as<T>(out_grad * y, x), x_grad);
    }}"""
    output = check(tmp_path, text, product, bind={"y0": "y"}).outputs["dx"]
    assert output.verdict == verdict
    assert list(output.conditions) == ["y0 is given"] * (verdict == "proved")


@pytest.mark.sample(0)
@pytest.mark.parametrize(
    ("before", "conditions"),
    [("", ["k != 0"]), ("if (k == 0) return set_output<T>(x * 0, x_grad);", [])],
)
def test_a_slope_of_a_power_that_is_undefined_at_zero(tmp_path, before, conditions):
    @bg.rule(x="...")
    def power(x, *, k=2.0):
        return x**k

    report = check(tmp_path, pointwise(before, "x.pow(k - 1) * k * out_grad"), power)
    assert (report.verdict, list(report.outputs["dx"].conditions)) == ("proved", conditions)


@pytest.mark.sample(0)
def test_a_float_that_the_forward_sets_apart_and_the_rule_does_not(tmp_path):
    @bg.rule(x="...")
    def limited(x, *, k=2.0):
        return bg.where(k == math.inf, x, k * x * x)

    assert "when k is inf" in check(tmp_path, pointwise(), limited).outputs["dx"].diagnosis


def test_paddles_equal_is_not_exact(tmp_path):
    at_zero = "equal<T>(x, full_scalar<T>(0, x.dtype()))"
    report = check(tmp_path, pointwise(result=f"where<T>({at_zero}, x - x, {RIGHT})"), scaled)
    (condition,) = report.outputs["dx"].conditions
    assert report.verdict == "proved" and "tolerance" in condition


def test_a_cotangent_is_broadcast_under_the_users_own_entry(tmp_path):
    entry, rule = tmp_path / "backward.yaml", tmp_path / "rule.h"
    entry.write_text(
        "- backward_op : reduce_as_grad\n"
        "  args : (Tensor x, Tensor target, Tensor out_grad)\n"
        "  output : Tensor(x_grad)\n"
    )
    rule.write_text("""template <typename T>
void reduce_as_grad(const Tensor& x, const Tensor& target, const Tensor& out_grad, Tensor* x_grad) {
  by_pass<T>(out_grad, x_grad);
}""")
    report = paddle_rule.verify_paddle_rule(
        rule, None, CATALOGUE["reduce_as"].rule, signature=entry
    )
    assert "wrong shape" in report.outputs["dx"].diagnosis
