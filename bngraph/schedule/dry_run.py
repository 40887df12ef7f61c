"""The plans of a rule's forward and backward for dense inputs of one shape, made with no arrays."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from bngraph.graph.binding import Shape, bind
from bngraph.graph.definition import Options
from bngraph.graph.trace import Trace
from bngraph.schedule.arrays import Call, Form, contiguous
from bngraph.schedule.setting import Setting
from bngraph.schedule.unrolling import unrolled

_Plan = TypeVar("_Plan")


def input_forms(
    trace: Trace, options: Options, shapes: Mapping[str, Shape], dtype: str
) -> dict[str, Form]:
    """Every input, from the shapes of some. Parameters and state are at least float32."""
    binding = bind(trace, options.layout, shapes, options.sizes)
    small = dtype if dtype == "float64" else "float32"
    dtypes = {"data": dtype, "mask": "bool", "label": "int64", "param": small, "state": small}
    return {
        name: contiguous(
            shapes[name] if name in shapes else binding.shape(binding.pattern(trace.inputs[name])),
            dtype
            if declared is trace.signature.first and declared.role not in ("mask", "label")
            else dtypes[declared.role],
        )
        for name, declared in trace.signature.inputs.items()
    }


def model_forms(
    trace: Trace, options: Options, shapes: Mapping[str, Shape], dtype: str
) -> dict[str, Form]:
    """As in a model: only layers with state keep float32 parameters beside 16-bit data."""
    forms, declared = input_forms(trace, options, shapes, dtype), trace.signature.inputs
    if any(each.role == "state" for each in declared.values()):
        return forms
    return {
        name: form._replace(dtype=dtype) if declared[name].role == "param" else form
        for name, form in forms.items()
    }


def plan_passes(
    setting: Setting, planner: Callable[[Call], _Plan], wrt: tuple[str, ...] | None = None
) -> tuple[_Plan, _Plan]:
    """The forward and the backward, with each cotangent laid out like its output."""
    passes, call = setting.passes, setting.forward(setting.forms, {})
    forward, known = planner(unrolled(call)[0]), {**setting.forms, **call.forms}
    forms = {name: known[name] for name in passes.saved if name in known}
    for output, name in passes.output_names.items():
        forms[setting.trace.cotangents[output].attr] = known[name]
    wanted = tuple(passes.gradient_names) if wrt is None else wrt
    backward = setting.backward(wanted, forms, {}, getattr(forward, "packed", {}))
    return forward, planner(unrolled(backward)[0])
