"""The arrays that `bngraph run` runs on: those of a file, or seeded random ones."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from bngraph.backends.libraries import numpy_dtype
from bngraph.errors import ArrayError, OptionError
from bngraph.graph.binding import Shape
from bngraph.graph.evaluation import Array
from bngraph.graph.samples import random_values
from bngraph.graph.slicing import counted_axis
from bngraph.op import Op
from bngraph.schedule.arrays import FLOATS, Form, contiguous
from bngraph.schedule.dry_run import input_forms
from bngraph.schedule.setting import Setting


@dataclass
class Inputs:
    setting: Setting
    arrays: dict[str, Array]
    floats: dict[str, float]
    # By the name of each cotangent, such as `dy`.
    cotangents: dict[str, Array]
    notes: list[str] = field(default_factory=list)


def random_inputs(op: Op, shape: Shape, dtype: str, seed: int) -> Inputs:
    signature, rng = op.trace.signature, np.random.default_rng(seed)
    forms = input_forms(op.trace, op.options, {signature.first.name: shape}, dtype)
    setting = Setting(op.trace, op.options, forms)
    arrays: dict[str, Array] = {}
    for name, form in forms.items():
        declared = signature.inputs[name]
        axis = counted_axis(op.trace.inputs[name], op.trace.nodes)
        classes = setting.binding.sizes.get(axis or "", 4) or 1
        # Near where it starts, which keeps a variance positive.
        span = None if declared.init is None else (declared.init + 0.1, declared.init + 0.6)
        values = random_values(declared.role, form.shape, rng, span=span, classes=classes)
        arrays[name] = values.astype(numpy_dtype(form.dtype))
    cotangents = {name: _normal(form, rng) for name, form in _cotangent_forms(setting).items()}
    return Inputs(setting, arrays, _floats(op, {}, ""), cotangents)


def stored_inputs(
    op: Op, stored: Mapping[str, Array], file: str, dtype: str | None, seed: int
) -> Inputs:
    """Parameters and state that the file lacks take their initial values, and `dy` is drawn."""
    declared, notes = op.trace.signature.inputs, []
    for name, each in declared.items():
        if name not in stored and (each.required or each is op.trace.signature.first):
            raise ArrayError(
                f"{file} has no array {name!r}, which {op.rule.name} needs (it has: "
                f"{', '.join(stored) or 'nothing'}): save it with numpy.savez(file, {name}=...)"
            )
    first = op.trace.signature.first.name
    shapes = {name: stored[name].shape for name in declared if name in stored}
    wanted = input_forms(op.trace, op.options, shapes, dtype or stored[first].dtype.name)
    arrays = {}
    for name, form in wanted.items():
        if name in stored:
            arrays[name] = _converted(name, stored[name], form.dtype if dtype else None)
        else:
            arrays[name] = np.full(form.shape, declared[name].init or 0, numpy_dtype(form.dtype))
            notes.append(f"{file} has no {name}: it is {declared[name].init or 0:g} throughout.")
    forms = {name: contiguous(array.shape, array.dtype.name) for name, array in arrays.items()}
    setting = Setting(op.trace, op.options, forms)

    cotangents, rng = {}, np.random.default_rng(seed)
    for name, form in _cotangent_forms(setting).items():
        if name in stored:
            cotangents[name] = _converted(name, stored[name], dtype)
        else:
            cotangents[name] = _normal(form, rng)
            notes.append(f"{file} has no {name}: it is random, from seed {seed}.")
    floats = _floats(op, stored, file)
    if unused := [name for name in stored if name not in {*arrays, *cotangents, *floats}]:
        notes.append(f"Not used, as {op.rule.name} has no such input: {', '.join(unused)}.")
    return Inputs(setting, arrays, floats, cotangents, notes)


def _normal(form: Form, rng: np.random.Generator) -> Array:
    return random_values("data", form.shape, rng).astype(numpy_dtype(form.dtype))


def _converted(name: str, array: Array, dtype: str | None) -> Array:
    is_number = array.dtype.kind in "iuf" or array.dtype.name in FLOATS
    if dtype is None or not is_number or dtype not in FLOATS:
        return array
    with np.errstate(over="ignore"):
        converted = array.astype(numpy_dtype(dtype))
    if np.any(np.isinf(converted) & np.isfinite(array)):
        raise ArrayError(f"{name} has values too large for {dtype}: choose a wider --dtype")
    return converted


def _cotangent_forms(setting: Setting) -> dict[str, Form]:
    binding = setting.binding
    return {
        node.attr: contiguous(
            binding.shape(binding.output_pattern(output)), setting.output_dtypes[output]
        )
        for output, node in setting.trace.cotangents.items()
    }


def _floats(op: Op, stored: Mapping[str, Array], file: str) -> dict[str, float]:
    """`--set` wins over the file, and the file over the rule's default."""
    floats = {}
    for name, value in op.trace.signature.floats.items():
        if name in stored:
            if stored[name].size != 1 or stored[name].dtype.kind not in "iuf":
                raise ArrayError(f"{name} in {file} must be one number")
            value = float(stored[name].item())
        value = op.options.floats.get(name, value)
        if value is None:
            raise OptionError(f"{name} has no default: give it with --set {name}=VALUE")
        floats[name] = value
    return floats
