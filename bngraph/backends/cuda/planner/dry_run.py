"""The plans of a rule's forward and backward for dense inputs of one shape, made with no arrays."""

from collections.abc import Mapping

from bngraph.backends.cuda.planner.device import Device
from bngraph.backends.cuda.planner.plan import Plan, plan_call
from bngraph.graph.binding import Shape, bind
from bngraph.graph.definition import Options
from bngraph.graph.trace import Trace
from bngraph.schedule.arrays import Form, contiguous
from bngraph.schedule.setting import Setting


def input_forms(
    trace: Trace, options: Options, shapes: Mapping[str, Shape], dtype: str
) -> dict[str, Form]:
    """Every input, from the shapes of some. Parameters and state are at least float32."""
    binding = bind(trace, options.layout, shapes, options.sizes)
    small = dtype if dtype == "float64" else "float32"
    dtypes = {"data": dtype, "mask": "bool", "param": small, "state": small}
    return {
        name: contiguous(
            binding.shape(binding.pattern(trace.inputs[name])),
            dtype
            if declared is trace.signature.first and declared.role != "mask"
            else dtypes[declared.role],
        )
        for name, declared in trace.signature.inputs.items()
    }


def plan_passes(
    setting: Setting, device: Device, wrt: tuple[str, ...] | None = None
) -> tuple[Plan, Plan]:
    """The forward and the backward, with each cotangent laid out like its output."""
    passes = setting.passes
    forward = plan_call(setting.forward(setting.forms, {}), device)
    known = {**setting.forms, **forward.call.forms}
    forms = {name: known[name] for name in passes.saved if name in known}
    for output, name in passes.output_names.items():
        forms[setting.trace.cotangents[output].attr] = known[name]
    wanted = tuple(passes.gradient_names) if wrt is None else wrt
    return forward, plan_call(setting.backward(wanted, forms, {}, forward.packed), device)
