"""`bg.verify`: reads its arguments, and hands them to the front end for that kind of code."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from bngraph.checker.arrays import Handover
from bngraph.checker.front_ends import front_end_for, source_file
from bngraph.checker.report import Report
from bngraph.checker.request import Request, Wiring
from bngraph.errors import OptionError
from bngraph.graph.definition import Rule, as_rule
from bngraph.graph.signature import Declaration
from bngraph.support.dtypes import float_dtype


def verify(
    backward: Any,
    rule: Rule | None = None,
    *,
    forward: Callable[..., Any] | None = None,
    inputs: Mapping[str, str | Declaration] | None = None,
    bind: Mapping[str, str] | None = None,
    returns: str | Sequence[str] | None = None,
    device: Any = None,
    dtype: Any = None,
    shape: Sequence[int] | None = None,
    signature: Path | str | None = None,
    **options: Any,
) -> Report:
    """Proves a backward for all sizes, or refutes it with a counterexample and the reason.

    `backward` is a NumPy, PyTorch or Paddle function, a `torch.autograd.Function`, a `PyLayer`, a
    formula as text, or `"FILE:NAME"` for C or C++. It is checked against `rule`, or else against
    its own `forward`, whose arrays `inputs` describes, as in `{"x": "n d"}`. `options` are
    switches, floats, axis sizes and `layout`. `bind` maps its names to the rule's, and `returns`
    lists its results. Any of `device`, `dtype` and `shape` has it tested as an opaque kernel.
    `signature` is the file with the operator entry of a Paddle rule.
    """
    if rule is not None and inputs:
        raise OptionError("a rule declares its own inputs: give --rule or --input, not both")
    order = returns.replace(",", " ").split() if isinstance(returns, str) else returns
    opaque = any(each is not None for each in (device, dtype, shape))
    request = Request(
        backward=source_file(backward) or backward,
        rule=None if rule is None else as_rule(rule),
        forward=forward,
        inputs=inputs or {},
        wiring=Wiring(dict(bind or {}), order),
        options=options,
        opaque=opaque,
        handover=_handover(device, dtype) if opaque else Handover(),
        shape=shape,
        signature=None if signature is None else Path(signature),
    )
    return front_end_for(request)(request)


def _handover(device: Any, dtype: Any) -> Handover:
    place = str(device or "cpu").lower()
    if not re.fullmatch(r"cpu|cuda(:\d+)?", place):
        raise OptionError(f"the device must be cpu or cuda, not {device!r}")
    return Handover(float_dtype(dtype or "float32"), place)
