"""Writes the note that says where each file goes in Paddle's tree."""

from collections.abc import Sequence

from bngraph.codegen.names import ascii_text, camel_case, paragraph
from bngraph.targets.layer import MARK
from bngraph.targets.paddle.catalogue import CATALOGUE
from bngraph.targets.paddle.helpers import HEADERS
from bngraph.targets.paddle.schema.builtin import DECOMPOSED, EAGER_ENTRIES, SPLIT_ENTRIES
from bngraph.targets.paddle.schema.operator import Operator

_YAML = "paddle/phi/ops/yaml"
_PRIM_RULES = "paddle/fluid/prim/api/composite_backward/composite_backward_api.h"
_HIGHER_RULES = "paddle/fluid/prim/api/composite_backward/composite_double_backward_api.h"
_GRAD_RULES = "paddle/fluid/primitive/decomp_rule/decomp_vjp/details.h"
_GRAD_LIST = "paddle/fluid/primitive/codegen/decomp_vjp_gen.py"
_DYNAMIC_LIST = "python/paddle/autograd/backward_utils.py"
_FORWARD_RULES = "paddle/fluid/primitive/decomp_rule/decomp_rule/composite.h"
_FORWARD_LIST = "paddle/fluid/pir/dialect/op_generator/decomp_interface_gen_op_list.py"


def note_lines(
    operator: Operator, api: str, is_new: bool, has_header: bool, caveats: Sequence[str]
) -> list[str]:
    name, stem = operator.entry.name, operator.entry.name.removesuffix("_grad")
    steps = [*_rule_steps(name, api, is_new), _entry_step(stem, is_new)]
    if has_header:
        steps.insert(
            1,
            f"Copy `{HEADERS[api]}` beside that file, and move the rule's `#include` line below "
            "the file's own. All rules share the header, so it may be there already.",
        )
    if is_new:
        steps += _forward_steps(operator, stem, api)
    lines = [f"<!-- {MARK}. -->", f"# Adding {name} to Paddle", ""]
    for number, step in enumerate(steps, 1):
        lines += paragraph(f"{number}. {step}", 100, "   ")
    switch = "_set_prim_backward_enabled" if api == "pir" else "set_prim_eager_enabled"
    closing = [
        f"`paddle.base.core.{switch}(True)` then selects the rule. After any edit, check it with "
        f"`bngraph verify {name}.h:{name} --rule RULE`.",
        *caveats,
    ]
    return [*lines, *(line for text in closing for line in ("", *paragraph(text, 100)))]


def _rule_steps(name: str, api: str, is_new: bool) -> list[str]:
    stem = name.removesuffix("_grad")
    if api == "prim":
        home = _HIGHER_RULES if stem.endswith(("_double", "_triple")) else _PRIM_RULES
        return [
            f"Paste `{name}.h` into `{home}`, inside `namespace paddle::prim`. The entry's "
            "`composite` line registers it. This system has no shapes as tensors, so the extents "
            "that the rule uses must be static."
        ]
    names = "`CUSTOM_VJP`" if is_new or stem in DECOMPOSED else "`PRIM_VJP`"
    if not is_new and stem not in DECOMPOSED and stem not in CATALOGUE:
        names += " (or `CUSTOM_VJP`, if the forward has a decomposition)"
    return [
        f"Paste `{name}.h` into `{_GRAD_RULES}`, inside `namespace paddle::primitive::details`, "
        "in place of any rule of that name.",
        f"Register it: {names} in `{_GRAD_LIST}` must list `'{name}'`. For dynamic shapes, "
        f"`ALLOW_DYNAMIC_SHAPE_VJP_OPS` in `{_DYNAMIC_LIST}` must list `pd_op.{stem}`. To "
        f"decompose the operation in a program that is built already, `GENERATE_IMPL_VJP` in "
        f"`{_FORWARD_LIST}` must list it too. These ignore "
        "the entry's `composite` line, which serves the older `paddle::prim` system and needs a "
        "rule there too (`--set paddle_api=prim`).",
    ]


def _entry_step(stem: str, is_new: bool) -> str:
    if is_new:
        return f"Add `{stem}_backward.yaml` to `{_YAML}/backward.yaml`."
    home = f"`{_YAML}/backward.yaml`"
    if f"{stem}_grad" in SPLIT_ENTRIES:
        home = f"both `dygraph_backward.yaml` and `static_backward.yaml` in `{_YAML}/inconsistent`"
    elif f"{stem}_grad" in EAGER_ENTRIES:
        home = f"`{_YAML}/inconsistent/dygraph_backward.yaml`"
    return f"The rule follows `{stem}_backward.yaml`. See that its `composite` line is in {home}."


def _forward_steps(operator: Operator, stem: str, api: str) -> list[str]:
    entry = (
        f"Add `{stem}_ops.yaml` to `{_YAML}/ops.yaml`, and write the `{camel_case(stem)}InferMeta` "
        "and the kernel that it names."
    )
    if messages := dict.fromkeys(each.message for each in operator.layer.requirements()):
        entry += f" They should refuse what the rule refuses: {ascii_text('; '.join(messages))}."
    if api == "prim":
        return [entry, f"`{stem}_decomp.h` is that kernel's reference, in the same primitives."]
    paste = f"Paste `{stem}_decomp.h` into `{_FORWARD_RULES}`"
    return [entry, f"{paste}, and list `{stem}` in `GENERATE_IMPL_DECOMP` in `{_FORWARD_LIST}`."]
