"""How a symbolic array lies in memory: densely, or with strides that may be anything."""

from typing import Any

import sympy

from bngraph.frontends.axes import flat
from bngraph.frontends.kernels.accesses import Region
from bngraph.frontends.kernels.session import active
from bngraph.frontends.tracing.array import Symbolic
from bngraph.frontends.tracing.layout import Stride, axis_strides
from bngraph.frontends.tracing.session import stop


def region_of(name: str, array: Symbolic) -> Region:
    buffer, strides = array.buffer, axis_strides(array)
    if array.key or not set(flat(array.dims)) <= set(buffer.order):
        stop(f"a kernel is given {name}, which is a slice from a loop or is broadcast")
    known: dict[str, Any] = {
        a: sympy.expand(active().with_known_values(s)) for a, s in strides.items()
    }
    layout = tuple((axis, known[axis]) for axis in buffer.order if axis in known)
    is_free = any(each.has(Stride) for each in strides.values())
    kind = str(buffer.dtype) if isinstance(buffer.dtype, str) else "float32"
    return Region(
        name, array, layout, "int64" if kind == "int" else kind, not (is_free and buffer.argument)
    )
