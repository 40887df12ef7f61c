"""A double grad is the backward of the first-order rule, taken as a forward; and so on."""

import inspect
import json
from functools import partial
from pathlib import Path

from bngraph.graph.definition import Rule
from bngraph.graph.node import Node, substitute
from bngraph.graph.signature import Declaration
from bngraph.graph.tensor import Tensor
from bngraph.targets.paddle.catalogue.operators import CATALOGUE, Listed
from bngraph.targets.paddle.plan import make_plan
from bngraph.targets.paddle.schema.operator import Operator

# In each, `lower` has the names that the lower order's tensors go by.
_ENTRIES = json.loads(Path(__file__).with_suffix(".json").read_text())


def _backward_as_rule(name: str) -> Rule:
    stem, _, order = name.rpartition("_")
    lower = CATALOGUE[stem if order == "double" else f"{stem}_double"]
    operator = Operator(lower.rule, {}, lower.entry, {})
    plan, signature = make_plan(operator, 0), lower.rule.signature
    names = dict(zip(lower.entry.tensors, _ENTRIES[name]["lower"].split(", "), strict=True))
    # A saved output that gets no gradient of its own stays the function of the inputs that it is.
    outputs = CATALOGUE[name].entry.outputs
    leaves: dict[Node, str] = {
        node: names[tensor]
        for node, tensor in plan.tensors.items()
        if not node.args or f"{names[tensor]}_grad" in outputs
    }

    def forward(*tensors: Tensor, **floats: Tensor) -> tuple[Tensor, ...]:
        given = dict(zip(names.values(), tensors, strict=True))
        inputs = {node: given[each].node for node, each in leaves.items()}
        return tuple(map(Tensor, substitute(plan.gradients.values(), inputs)))

    kind = inspect.Parameter
    parameters = [kind(each, kind.POSITIONAL_OR_KEYWORD) for each in names.values()]
    parameters += [kind(k, kind.KEYWORD_ONLY, default=v) for k, v in signature.floats.items()]
    forward.__name__ = name
    vars(forward)["__signature__"] = inspect.Signature(parameters)
    declarations = dict.fromkeys(names.values(), Declaration("data", "..."))
    for each, declared in signature.inputs.items():
        if each in declarations:
            declarations[each] = Declaration(declared.role, "...", broadcasts=declared.broadcasts)
    # These stand for the gradients of inputs that broadcast, and are zero if they are absent.
    for each in operator.cotangents if signature.broadcasting else ():
        if each in lower.entry.optional:
            declarations[names[each]] = Declaration("param", "...", 0, broadcasts=True)
    return Rule(forward, declarations)


for _name, _entry in _ENTRIES.items():
    # Paddle has a kernel for the double grad of abs, and no composite rule.
    _apis = () if _name == "abs_double" else ("prim",)
    _rule = partial(_backward_as_rule, _name)
    _attributes = [each.split()[1] for each in _entry["args"].split(", ") if " " in each]
    _passed = ", ".join([_entry["lower"], *_attributes])
    CATALOGUE[_name] = Listed(
        _name,
        _rule,
        _entry["args"],
        _entry["outputs"],
        _apis,
        call=_entry.get("call", f"paddle._C_ops.{_name.removesuffix('_double')}_grad({_passed})"),
        no_need_buffer=_entry.get("no_need_buffer", ""),
        is_eager=True,
    )
