"""Plain loops in C, in the manners of several code bases."""

import shutil

import pytest

import bngraph as bg
from bngraph import rules
from bngraph.testing import assert_backward

pytest.importorskip("pycparser")
pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs a compiler")

ROWS = """
#include <assert.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
typedef float real;
#define EACH(i, count) for (int i = 0; i < (count); i++)
void elsewhere(FILE *file);
int main(void) { elsewhere(stdout); }

static inline real unit(real x, real mean, real rstd) { return (x - mean) * rstd; }

void backward(real *restrict dinp, real *dweight, real *dbias, real *dout, const real *inp,
              const real *weight, const real *mean, const real *rstd, int B, int T, int C) {
    assert(C > 0);
    EACH(b, B) EACH(t, T) {
        size_t row = b * T + t;
        const real *x = &inp[row * C], *dy = dout + row * C;
        real shift = 0, tilt = 0.0f;
        EACH(i, C) {
            shift += dy[i] * weight[i];
            tilt += dy[i] * weight[i] * unit(x[i], mean[row], rstd[row]);
        }
        EACH(i, C) {
            real u = unit(x[i], mean[row], rstd[row]);
            if (dbias != NULL) dbias[i] += dy[i];
            dweight[i] += dy[i] * u;
            dinp[row * C + i] += (dy[i] * weight[i] - shift / C - u * tilt / (real)C) * rstd[row];
        }
    }
}
"""
CHANNELS = """
#include <math.h>
#include <stdlib.h>
static void add_up(const float *a, const float *b, const float *centre, float *total, int batch,
                   int filters, int spatial) {
    int i, j, k;
    for (i = 0; i < filters; ++i)
        for (j = batch - 1; j >= 0; j--)
            for (k = 0; k <= spatial - 1; k += 1) {
                int at = spatial * (j * filters + i) + k;
                total[i] += b ? a[at] * (b[at] - centre[i]) : a[at];
            }
}

void backward(const float *x, const float *mean, const float *variance, const float *scales,
              float eps, int batch, int filters, int spatial, float *delta, float *bias_updates) {
    float *tilt = calloc(filters, sizeof(float)), *next = delta;
    int j, f, k;
    add_up(delta, NULL, NULL, bias_updates, batch, filters, spatial);
    add_up(delta, x, mean, tilt, batch, filters, spatial);
    for (j = 0; j < batch; ++j)
        for (f = 0; f < filters; ++f)
            for (k = 0; k < spatial; ++k, ++x) {
                float count = batch * spatial, spread = variance[f] + eps;
                float away = (bias_updates[f] + tilt[f] * (*x - mean[f]) / spread) / count;
                float dy = *next;
                *next++ = scales[f] * (dy - away) * powf(spread, -.5f);
            }
    free(tilt);
}
"""
FLAT = """
#include <math.h>
void backward(const int count, const double *top_diff, const double *a, const double *b,
              double *a_diff, double *b_diff) {
    for (int i = 0; i < count; ++i) {
        const double opened = 1. / (1 + exp(-a[i]));
        a_diff[i] = top_diff[i] * b[i] * opened * (1 + a[i] * (1 - opened));
        b_diff[i] = top_diff[i] * a[i] * opened;
    }
}
"""
RULES = {ROWS: rules.layer_norm, CHANNELS: rules.batch_norm, FLAT: rules.swiglu}


@pytest.fixture
def target(tmp_path):
    def written(source, old="", new="", encoding="utf-8"):
        assert old in source
        (tmp_path / "my loops.c").write_text(source.replace(old, new, 1), encoding, newline="")
        return f"{tmp_path / 'my loops.c'}:backward"

    return written


@pytest.mark.parametrize("source", RULES, ids=["rows", "channels", "flat"])
def test_right_loops_are_proved(source, target):
    report = assert_backward(target(source), RULES[source], require_proof=True)
    conditions = {each for output in report.outputs.values() for each in output.conditions}
    assert conditions == ({"dbias is not NULL"} if source is ROWS else set())


@pytest.mark.parametrize(
    ("old", "new", "condition"),
    [("shift / C", "shift * C / (C * C)", "d**2 < 2**31"), ("C > 0", "C <= 4096", "d <= 4096")],
)
def test_what_the_code_needs_of_sizes_is_a_condition(old, new, condition, target):
    output = bg.verify(target(ROWS, old, new), rules.layer_norm).outputs["dx"]
    assert output.verdict == "proved" and condition in output.conditions


def test_a_maximum_may_be_found_with_a_test(target):
    source = """#include <math.h>
    void backward(float *dx, const float *dy, const float *x, int n, int d) {
        for (int r = 0; r < n; r++, x += d, dy += d) {
            float top = -INFINITY, total, along;
            total = along = 0;
            for (int i = 0; i < d; i++) if (x[i] > top) top = x[i];
            for (int i = 0; i < d; i++) total += expf(x[i] - top);
            for (int i = 0; i < d; i++) along += dy[i] * expf(x[i] - top) / total;
            for (int i = 0; i < d; i++) *dx++ = (dy[i] - along) * expf(x[i] - top) / total;
        }
    }"""
    assert_backward(target(source), rules.softmax, require_proof=True)


def test_the_layout_says_how_the_arrays_lie(target):
    assert bg.verify(target(CHANNELS), rules.batch_norm, layout="NLC").verdict == "refuted"


def test_other_names_are_bound(target):
    source = FLAT.replace("a_diff", "first").replace("count", "many")
    with pytest.raises(bg.OptionError, match="`many`"):
        bg.verify(target(source), rules.swiglu)
    report = bg.verify(target(source), rules.swiglu, bind={"first": "da", "many": "B*T"})
    assert (report.verdict, list(report.outputs)) == ("proved", ["da", "db"])


def test_a_pointer_may_be_room_to_work_in(target):
    source = CHANNELS.replace("*tilt = calloc(filters, sizeof(float)), ", "").replace(
        "free(tilt);", ""
    )
    path = target(source, "float *bias_updates", "float *bias_updates, float *tilt")
    assert bg.verify(path, rules.batch_norm, bind={"tilt": "scratch(mean)"}).verdict == "proved"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "latin-1"])
def test_a_file_from_another_editor_is_read(encoding, target):
    source = f"// d\xe9riv\xe9e{FLAT}".replace("\n", "\r\n")
    assert bg.verify(target(source, encoding=encoding), rules.swiglu).verdict == "proved"


@pytest.mark.parametrize(
    ("source", "old", "new", "words"),
    [
        (ROWS, "dweight[i] +=", "dweight[i] =", "dscale: refuted"),
        (ROWS, "shift / C", "shift * (1 / C)", "dx: refuted"),
        (ROWS, "real shift = 0", "static real shift = 0", "dx: refuted"),
        (ROWS, "b * T + t", "b * B + t", "refuted"),
        (ROWS, "shift / C", "shift / (C > 700 ? 700 : C)", "d > 700"),
        (CHANNELS, "j >= 0", "j > 0", "dbias: refuted"),
        (CHANNELS, "calloc(filters,", "malloc(filters *", "dx: refuted"),
        (FLAT, "i < count", "i <= count", "out of the bounds of"),
        (
            FLAT,
            "= top_diff[i] * a[i]",
            "= top_diff[i] * a[i] + 0 * a[i - 1]",
            "out of the bounds of a",
        ),
    ],
    ids=range(9),
)
def test_wrong_loops_are_refuted(source, old, new, words, target):
    report = bg.verify(target(source, old, new), RULES[source])
    assert report.verdict == "refuted" and words in str(report), str(report)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("for (int i = 0; i < count; ++i) {", "int i = count; while (i--) {"),
        ("const double opened", "if (i == 50000000) break; const double opened"),
        ("const double opened", "if (i == 50000000) continue; const double opened"),
        ("const double opened", "if (i == 50000000) ++i; const double opened"),
        ("b_diff[i] =", "if (i != 50000000) b_diff[i] ="),
        ("b_diff[i] =", "b_diff[i % 50000000] ="),
        ("b_diff[i] =", "b_diff[i] = 1000000 - count > (unsigned)2000000 ? 0 :"),
        ("(1 + exp(-a[i]))", "({ 1 + exp(-a[i]); })"),
    ],
)
def test_what_cannot_be_lifted_is_compiled_and_tested(old, new, target):
    report = bg.verify(target(FLAT, old, new), rules.swiglu)
    assert report.verdict == "tested" and "my loops.c line" in str(report), str(report)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("void backward", "void other", "no function named 'backward'.*defines other"),
        ("<math.h>", '"absent.h"', "absent.h"),
        ("opened;", "opened", "does not compile"),
        ("const int count", "int count, struct layer *l", "`l` of backward is no number"),
    ],
)
def test_bad_input_names_its_cause(old, new, words, target):
    with pytest.raises(bg.OptionError, match=f"(?s){words}"):
        bg.verify(target(FLAT, old, new), rules.swiglu)
