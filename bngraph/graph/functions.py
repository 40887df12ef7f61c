"""The primitives that a rule calls as `bg.<name>`."""

from bngraph.errors import RuleError
from bngraph.graph.node import INFINITY, apply, walk
from bngraph.graph.recording import Requirement, current_recording
from bngraph.graph.tensor import Tensor, Value, condition_of, elementwise, node_of


def sqrt(x: Value) -> Tensor:
    return elementwise("sqrt", x)


def rsqrt(x: Value) -> Tensor:
    """1 / sqrt(x)."""
    return elementwise("rsqrt", x)


def exp(x: Value) -> Tensor:
    return elementwise("exp", x)


def log(x: Value) -> Tensor:
    return elementwise("log", x)


def tanh(x: Value) -> Tensor:
    return elementwise("tanh", x)


def erf(x: Value) -> Tensor:
    return elementwise("erf", x)


def sigmoid(x: Value) -> Tensor:
    return elementwise("sigmoid", x)


def abs(x: Value) -> Tensor:
    """The absolute value, with slope 0 at 0."""
    return elementwise("abs", x)


def relu(x: Value) -> Tensor:
    """max(x, 0), with slope 0 at 0."""
    return elementwise("relu", x)


def maximum(x: Value, y: Value) -> Tensor:
    """The larger operand. A tie shares the gradient evenly."""
    return elementwise("maximum", x, y)


def minimum(x: Value, y: Value) -> Tensor:
    """The smaller operand. A tie shares the gradient evenly."""
    return elementwise("minimum", x, y)


def clip(x: Value, low: "Value | None" = None, high: "Value | None" = None) -> Tensor:
    """`x` held within the bounds that are given. On a bound, `x` gets the whole gradient."""
    lower = -INFINITY if low is None else node_of(low)
    upper = INFINITY if high is None else node_of(high)
    return Tensor(apply("clip", node_of(x), lower, upper))


def where(condition: Value, if_true: Value, if_false: Value) -> Tensor:
    """Selects, so a NaN in the operand that is not chosen goes nowhere."""
    test = condition_of(condition, "bg.where")
    return Tensor(apply("where", test, node_of(if_true), node_of(if_false)))


def norm(x: Tensor, axes: str | None = None) -> Tensor:
    """The Euclidean norm over `axes`, with gradient 0 where it is 0."""
    return elementwise("norm_root", (x**2).sum(axes))


def stop_gradient(x: Value) -> Tensor:
    """The same value, treated as a constant by every derivative."""
    return elementwise("stop_gradient", x)


def require(condition: Value, message: str) -> None:
    """Refuses a call, with `message`, unless a condition on sizes holds."""
    test = condition_of(condition, "bg.require")
    if read := [node.attr for node in walk([test]) if node.op == "input"]:
        raise RuleError(
            f"bg.require is checked before anything runs, so it may use sizes but not {read[0]!r}"
        )
    current_recording().requirements.append(Requirement(test, str(message)))
