"""Reading an operator's entry, and matching it to a rule."""

import textwrap

import pytest
import yaml

import bngraph as bg
from bngraph import rules
from tests.targets.own_rules import by_kind, gelu, log_softmax

ENTRY = """\
- backward_op : log_softmax_grad
  forward : log_softmax(Tensor x,  int axis = -1) -> Tensor(out)
  args : (Tensor out, Tensor out_grad, int axis)
  output : Tensor(x_grad)
  infer_meta :
    func : UnchangedInferMeta
    param: [out]
  kernel :
    func : log_softmax_grad
"""
OTHER = ENTRY.replace("log_softmax", "softplus").replace(", int axis)", ")")
FORWARD = "- op : log_softmax\n  args : (Tensor x, int axis = -1)\n  output : Tensor(out)\n"


def header(rule, signature, **options):
    files = bg.emit(rule, to="paddle", signature=signature, **options)
    return next(text for name, text in files.items() if name.endswith("_grad.h"))


def fragment(arguments, outputs="Tensor(x_grad)", *more):
    return "\n".join([f"args : ({arguments})", f"output : {outputs}", *more])


@pytest.mark.parametrize(
    "pasted",
    [
        ENTRY.replace("\n", "\r\n"),
        "\ufeff" + ENTRY,
        ENTRY[2:],
        "  " + ENTRY[2:],
        textwrap.indent(ENTRY, "    "),
        textwrap.indent(ENTRY, "    ").lstrip(),
        textwrap.indent(ENTRY, "+"),
        ENTRY.replace("\n  ", "\n\t"),
        ENTRY.replace(" : ", ":"),
        f"```yaml\n{ENTRY}```\n",
        f"---\n# from: backward.yaml\n\n{ENTRY}".replace("axis)\n", "axis)  # args: é\n"),
        ENTRY.replace("Tensor out_grad,", "Tensor out_grad,\n  # why\n      "),
        ENTRY.replace(
            "(Tensor out, Tensor out_grad, int axis)", '"(Tensor out, Tensor out_grad, int axis)"'
        ),
        "\n".join(ENTRY.splitlines()[2:4]),
        f"{OTHER}\n{ENTRY}\n{OTHER.replace('softplus', 'swish')}",
        FORWARD + ENTRY,
    ],
)
def test_an_entry_is_read_as_people_paste_it(pasted):
    assert header(log_softmax, pasted) == header(log_softmax, ENTRY)
    text = bg.emit(log_softmax, to="paddle", signature=pasted)["log_softmax_backward.yaml"]
    (entry,) = yaml.safe_load(text)
    assert entry["composite"] == "log_softmax_grad(out, out_grad, axis, x_grad)"
    assert entry.get("kernel", {"func": "log_softmax_grad"}) == {"func": "log_softmax_grad"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_a_file_may_have_any_encoding(tmp_path, encoding):
    (tmp_path / "entry.yaml").write_text(f"# café\n{ENTRY}", encoding=encoding)
    assert header(log_softmax, tmp_path / "entry.yaml") == header(log_softmax, ENTRY)


def test_the_backward_is_rewritten_in_the_output():
    assert '//   dx = dy - sum(dy, "d") * exp(y)\n' in header(log_softmax, ENTRY)


@pytest.mark.parametrize(
    "name", ["batch_norm", "group_norm", "instance_norm", "layer_norm", "softmax"]
)
def test_a_built_in_entry_goes_by_the_same_route_as_a_pasted_one(name):
    files = bg.emit(getattr(rules, name), to="paddle")
    assert (
        bg.emit(getattr(rules, name), to="paddle", signature=files[f"{name}_backward.yaml"])
        == files
    )


def test_a_name_that_could_mislead_is_read_only_when_bound():
    entry = fragment(
        "Tensor x, Tensor scale, Tensor saved_variance, Tensor out_grad, float epsilon"
    )
    assert "(saved_variance" not in header(rules.rms_norm, entry)
    for meaning in ("var", "inv_std"):
        text = header(rules.rms_norm, entry, bind={"saved_variance": meaning})
        assert "(saved_variance" in text
        assert ("rsqrt<T>" in text) == (meaning == "var")


def test_what_the_entry_lacks_is_fixed_and_said():
    text = header(gelu, fragment("Tensor x, Tensor out_grad, int seed"), approximate=True)
    assert "Fixed at emission: approximate = true." in text
    assert "nothing that matches seed" in text
    assert "tanh<T>" in text


def test_a_switch_may_be_bound_to_its_opposite():
    entry = fragment("Tensor x, Tensor out_grad, bool exact")
    text = header(gelu, entry, bind={"exact": "not approximate"})
    assert text.index("// If exact:") < text.index("erf(") < text.index("// If !exact:")


NORM = "Tensor x, Tensor scale, Tensor out_grad"
UNMATCHED = fragment(
    "Tensor x, Tensor w, Tensor b, Tensor out_grad",
    "Tensor(x_grad)",
    "forward : norm (Tensor x, Tensor w, Tensor b) -> Tensor(out)",
    "optional : w, b",
)


@pytest.mark.parametrize(
    ("rule", "entry", "options", "message"),
    [
        (log_softmax, "\n\n", {}, "no backward entry"),
        (log_softmax, FORWARD, {}, "no backward entry"),
        (log_softmax, "missing.yaml", {}, "cannot read missing.yaml"),
        (gelu, f"{ENTRY}{OTHER}", {}, "entries for log_softmax_grad and softplus_grad"),
        (log_softmax, ENTRY.replace("  args", "  #"), {}, "no `args` line"),
        (log_softmax, ENTRY.replace("Tensor out_grad", "out_grad"), {}, "argument 'out_grad'"),
        (log_softmax, ENTRY.replace("out_grad", "out"), {}, "lists out twice"),
        (log_softmax, ENTRY.replace("int axis)", "int axis"), {}, "round brackets"),
        (log_softmax, ENTRY.replace("int axis)", "str axis)"), {}, "whose type is int"),
        (log_softmax, ENTRY, {"bind": {"output": "y"}}, "the entry has no output"),
        (log_softmax, ENTRY, {"bind": {"out": "z"}}, "the rule's values are"),
        (log_softmax, None, {"bind": {"out": "y"}}, "give one with --signature"),
        (log_softmax, ENTRY, {"paddle_api": "old"}, "pir or prim"),
        (log_softmax, fragment("Tensor out, int axis"), {}, "no argument such as out_grad"),
        (rules.softmax, fragment("Tensor out_grad"), {}, r"needs x \(for y\)"),
        (gelu, fragment("Tensor out, Tensor out_grad"), {}, "needs x"),
        (
            rules.weight_standardization,
            fragment("Tensor out, Tensor out_grad"),
            {},
            "needs x.*inv_std",
        ),
        (rules.layer_norm, UNMATCHED, {}, "--bind w=NAME"),
        (rules.rms_norm, fragment("Tensor x, Tensor out_grad"), {}, "needs scale"),
        (rules.rms_norm, fragment(NORM, "Tensor(x_grad)", "no_need_buffer : x"), {}, "needs x"),
        (rules.rms_norm, fragment(f"{NORM}, float tiny"), {}, "--bind tiny=eps"),
        (rules.rms_norm, fragment(NORM, "Tensor(w_grad), Tensor(v_grad)"), {}, "--bind w_grad=dx"),
        (rules.group_norm, fragment(f"{NORM}, int parts"), {}, "--bind parts=groups"),
        (by_kind, fragment("Tensor x, Tensor out_grad, str norm"), {}, "--bind norm=kind"),
    ],
)
def test_a_bad_entry_is_refused_with_the_reason(rule, entry, options, message):
    with pytest.raises(bg.OptionError, match=message):
        header(rule, entry, **options)
