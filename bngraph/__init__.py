"""Write a layer's forward once; derive, prove, emit, verify and run its backward."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bngraph.errors import ArrayError, BackendError, Error, OptionError, RuleError, ShapeError

if TYPE_CHECKING:
    from bngraph.autodiff import derive
    from bngraph.backends.table import use_backend
    from bngraph.checker import verify
    from bngraph.graph.definition import Rule, rule
    from bngraph.graph.functions import (
        abs,
        acos,
        asin,
        atan,
        atan2,
        ceil,
        clip,
        cos,
        cosh,
        erf,
        exp,
        expm1,
        floor,
        gelu,
        log,
        log1p,
        maximum,
        minimum,
        norm,
        relu,
        require,
        result,
        round,
        rsqrt,
        sigmoid,
        sign,
        silu,
        sin,
        sinh,
        softplus,
        sqrt,
        stack,
        stop_gradient,
        tan,
        tanh,
        trunc,
        where,
    )
    from bngraph.graph.signature import broadcast, label, mask, param, state
    from bngraph.graph.tensor import Tensor
    from bngraph.op import compile
    from bngraph.targets import emit

# Loaded on first use, so that no job pays for the imports of the others. The rest are primitives.
_HOMES = {
    "compile": "op",
    "derive": "autodiff",
    "emit": "targets",
    "use_backend": "backends.table",
    "verify": "checker",
    "Tensor": "graph.tensor",
    **dict.fromkeys(("Rule", "rule"), "graph.definition"),
    **dict.fromkeys(("broadcast", "label", "mask", "param", "state"), "graph.signature"),
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        methods = ("sum", "mean", "max", "min", "prod", "logsumexp", "take", "unbind", "position")
        known = {each: f"bg.{each}" for each in __all__} | {m: f"x.{m}(...)" for m in methods}
        close = import_module("difflib").get_close_matches(name, known, cutoff=0.5)
        hint = f": the nearest names are {', '.join(known[each] for each in close)}" * bool(close)
        raise AttributeError(f"module 'bngraph' has no attribute {name!r}{hint}")
    home = import_module(f"bngraph.{_HOMES.get(name, 'graph.functions')}")
    return globals().setdefault(name, getattr(home, name))


def __dir__() -> list[str]:
    return list(__all__)


__all__ = [
    "ArrayError", "BackendError", "Error", "OptionError", "Rule", "RuleError", "ShapeError",
    "Tensor", "abs", "acos", "asin", "atan", "atan2", "broadcast", "ceil", "clip", "compile", "cos",
    "cosh", "derive", "emit", "erf", "exp", "expm1", "floor", "gelu", "label", "log", "log1p",
    "mask", "maximum", "minimum", "norm", "param", "relu", "require", "result", "round", "rsqrt",
    "rule", "sigmoid", "sign", "silu", "sin", "sinh", "softplus", "sqrt", "stack", "state",
    "stop_gradient", "tan", "tanh", "trunc", "use_backend", "verify", "where",
]  # fmt: skip
