"""What lies around a rule in its file and its headers is compiled as it stands."""

import pytest

import bngraph as bg
from bngraph.checker.paddle_rule.reading import unseen_input
from bngraph.checker.paddle_rule.source import find_function
from bngraph.targets.paddle.catalogue import CATALOGUE

SQUARE = CATALOGUE["square"].rule
RULE = """
template <typename T>
void f_grad(const Tensor& x, const Tensor& out_grad, Tensor* x_grad) {{
  set_output<T>(out_grad * x * full_scalar<T>({}, x.dtype()), x_grad);
}}
""".format


def written(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path / next(iter(files))


@pytest.mark.parametrize(
    ("before", "factor", "reason"),
    [
        ("double slope = 2;", "slope", "variable slope"),
        ("namespace { int a = 0, slope = 2; }", "slope", "variable"),
        ("const double* slope = Find();", "*slope", "variable slope"),
        ("struct S { inline static double slope = 2; };", "S::slope", "`static`"),
        ("static int Next() { static int n = 1; return ++n; }", "Next()", "`static`"),
        ("COMMON_DECLARE_bool(steep);", "FLAGS_steep ? 3 : 2", "FLAGS_steep"),
        ("#ifdef CUDA\n#define K 3\n#else\n#define K 2\n#endif", "K", "preprocessor"),
        ("#ifndef K\n#define K 2\n#endif", "K", "preprocessor"),
        ("#if CUDA\nint K(int) { return 3; }\n#endif\nint K(long) { return 2; }", "K(0)", "prepro"),
        (
            "template <class T> int K() { return 2; }\ntemplate <> int K<Tensor>() { return 3; }",
            "K<T>()", "template <>",
        ),
        ('#define K (getenv("STEEP") ? 3 : 2)', "K", "getenv"),
        ("int K() { return std::random_device()() ? 2 : 3; }", "K()", "random_device"),
        ("constexpr double kSlope = 2; double unused = 0;", "kSlope", ""),
        ("#ifndef GUARD\n#define GUARD\nconst int kSlope = 2;\n#endif", "kSlope", ""),
        ("#ifdef CUDA\nint other() { return 1; }\n#endif", "2", ""),
        ("struct S { static int K() { int time = 2; return time; } };", "S::K()", ""),
    ],
)  # fmt: skip
def test_what_a_recording_cannot_see(tmp_path, before, factor, reason):
    found = unseen_input(find_function(written(tmp_path, {"r.h": before + RULE(factor)}), None))
    assert reason in found if reason else found == ""


FILES = {
    "a macro that is defined again": (
        {"r.h": "#define K 3\n" + RULE("K") + "#undef K\n#define K 2\n"}, "refuted",
    ),
    "helpers of one name": (
        {"r.h": "namespace a { int K(long) { return 3; } } namespace b { int K(int) { return 2; } }"
                "\nusing namespace a;" + RULE("K(0)")},
        "refuted",
    ),
    "an operator of its own": (
        {"r.h": "struct Two { operator Scalar() const { return 2; } };"
                "Scalar operator-(Two) { return 3; }" + RULE("-Two()")},
        "refuted",
    ),
    "a header of a header": (
        {"r.h": '#include "more/a.h"' + RULE("2").replace("* x *", "* ConvertToMT<T>(x) *"),
         "more/a.h": '#pragma once\n#include "b.h"\n#include "a.h"\n',
         "more/b.h": "template <class T> Tensor ConvertToMT(const Tensor& x) { return x + x; }"},
        "refuted",
    ),
    "a flag": ({"r.h": "PHI_DECLARE_bool(steep);" + RULE("FLAGS_steep ? 3 : 2")}, "tested"),
    "code that needs a real int": (
        {"r.h": "template <int N> std::int64_t K() { return N; }" + RULE("K<2>()")}, "proved",
    ),
    "the older system's layout": (
        {"paddle/fluid/prim/api/rules/r.h":
            '#include "paddle/fluid/prim/api/all.h"\nnamespace paddle::prim {\n'
            "using Tensor = paddle::Tensor;\n"
            "template <typename T> void x_grad() { lacking<T>(); }"
            + RULE("prim::Two()").replace("out_grad * x", "paddle::prim::assign<T>(out_grad) * x")
            + "}",
         "paddle/fluid/prim/api/all.h": '#include "paddle/fluid/prim/api/tools/utils.h"',
         "paddle/fluid/prim/api/tools/utils.h":
            "namespace paddle { class Tensor; namespace prim { int Two() { return 2; } } }"},
        "proved",
    ),
}  # fmt: skip


@pytest.mark.sample(2)
@pytest.mark.parametrize("name", FILES)
def test_files(tmp_path, name):
    files, verdict = FILES[name]
    assert bg.verify(f"{written(tmp_path, files)}:f_grad", SQUARE).verdict == verdict


def test_a_rules_namespace_and_no_comment_says_which_system_it_is_for(tmp_path):
    text = f"// Unlike paddle::prim.\nnamespace paddle {{ namespace primitive {{ {RULE(2)} }} }}"
    assert not find_function(written(tmp_path, {"r.h": text}), None).is_prim


def test_two_rules_of_one_name(tmp_path):
    path = written(tmp_path, {"r.h": f"namespace a {{ {RULE(3)} }} namespace b {{ {RULE(2)} }}"})
    with pytest.raises(bg.OptionError, match="several namespaces"):
        find_function(path, "f_grad")


@pytest.mark.sample(0)
def test_a_saved_result_is_not_taken_for_the_input(tmp_path):
    text = """template <typename T>
    void f_grad(const Tensor& out, const Tensor& out_grad, Tensor* x_grad) {
      set_output<T>(out_grad * (out + out), x_grad);
    }"""
    assert bg.verify(str(written(tmp_path, {"r.h": text})), SQUARE).verdict == "refuted"


@pytest.mark.sample(0)
@pytest.mark.parametrize(
    ("name", "parameters", "body"),
    [
        (
            "silu_double",
            "const Tensor& out, const Tensor& grad_out, const Tensor& grad_x_grad, Tensor* x_grad, "
            "Tensor* grad_out_grad",
            """const Tensor s = sigmoid<T>(x), slope = out + s * (1 - out);
            if (grad_out_grad) set_output<T>(grad_x_grad * slope, grad_out_grad);
            const Tensor bend = (1 - s) * (slope + s * (1 - out));
            if (x_grad) set_output<T>(grad_x_grad * grad_out * bend, x_grad);""",
        ),
        (
            "expand",
            "const Tensor& out_grad, const IntArray& shape, Tensor* x_grad",
            "set_output<T>(reduce_as<T>(reshape<T>(out_grad, shape), x), x_grad);",
        ),
        (
            "elementwise_pow",
            "const Tensor& y, const Tensor& out_grad, Tensor* x_grad, Tensor* y_grad",
            """const Tensor scaled = out_grad * x.pow(y);
            if (x_grad) set_output<T>(reduce_as<T>(out_grad * y * x.pow(y - 1), x), x_grad);
            if (y_grad) set_output<T>(reduce_as<T>(scaled * log<T>(x), y), y_grad);""",
        ),
    ],
    ids=["a double grad reads out", "expand reads its shape", "the plain slopes of a power"],
)
def test_right_rules_that_read_more_than_the_emitted_ones(tmp_path, name, parameters, body):
    text = f"template <typename T> void f_grad(const Tensor& x, {parameters}) {{ {body} }}"
    path = written(tmp_path, {"r.h": f"namespace paddle::prim {{ {text} }}"})
    report = bg.verify(str(path), CATALOGUE[name].rule, dtype="float64")
    assert report.verdict == "proved", str(report)
