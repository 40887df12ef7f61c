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
        clip,
        erf,
        exp,
        log,
        maximum,
        minimum,
        norm,
        relu,
        require,
        rsqrt,
        sigmoid,
        sqrt,
        stop_gradient,
        tanh,
        where,
    )
    from bngraph.graph.signature import mask, param, state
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
    **dict.fromkeys(("mask", "param", "state"), "graph.signature"),
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'bngraph' has no attribute {name!r}")
    home = import_module(f"bngraph.{_HOMES.get(name, 'graph.functions')}")
    return globals().setdefault(name, getattr(home, name))


def __dir__() -> list[str]:
    return list(__all__)


__all__ = [
    "ArrayError", "BackendError", "Error", "OptionError", "Rule", "RuleError", "ShapeError",
    "Tensor", "abs", "clip", "compile", "derive", "emit", "erf", "exp", "log", "mask", "maximum",
    "minimum", "norm", "param", "relu", "require", "rsqrt", "rule", "sigmoid", "sqrt", "state",
    "stop_gradient", "tanh", "use_backend", "verify", "where",
]  # fmt: skip
