"""The primitives that a rule calls as `bg.<name>`."""

from collections.abc import Sequence

from bngraph.errors import RuleError
from bngraph.graph import compositions
from bngraph.graph.node import INFINITY, apply, walk
from bngraph.graph.recording import Requirement, current_recording
from bngraph.graph.signature import ResultForm
from bngraph.graph.tensor import (
    DeclaredResult,
    Tensor,
    TensorLike,
    condition_of,
    elementwise,
    node_of,
)
from bngraph.support.dtypes import float_dtype


def sqrt(x: TensorLike) -> Tensor:
    return elementwise("sqrt", x)


def rsqrt(x: TensorLike) -> Tensor:
    """1 / sqrt(x)."""
    return elementwise("rsqrt", x)


def exp(x: TensorLike) -> Tensor:
    return elementwise("exp", x)


def log(x: TensorLike) -> Tensor:
    return elementwise("log", x)


def tanh(x: TensorLike) -> Tensor:
    return elementwise("tanh", x)


def sinh(x: TensorLike) -> Tensor:
    return elementwise("sinh", x)


def cosh(x: TensorLike) -> Tensor:
    return elementwise("cosh", x)


def erf(x: TensorLike) -> Tensor:
    return elementwise("erf", x)


def sigmoid(x: TensorLike) -> Tensor:
    return elementwise("sigmoid", x)


def expm1(x: TensorLike) -> Tensor:
    """exp(x) - 1, accurate near 0."""
    return elementwise("expm1", x)


def log1p(x: TensorLike) -> Tensor:
    """log(1 + x), accurate near 0."""
    return elementwise("log1p", x)


def sin(x: TensorLike) -> Tensor:
    return elementwise("sin", x)


def cos(x: TensorLike) -> Tensor:
    return elementwise("cos", x)


def tan(x: TensorLike) -> Tensor:
    return elementwise("tan", x)


def asin(x: TensorLike) -> Tensor:
    return elementwise("asin", x)


def acos(x: TensorLike) -> Tensor:
    return elementwise("acos", x)


def atan(x: TensorLike) -> Tensor:
    return elementwise("atan", x)


def atan2(y: TensorLike, x: TensorLike) -> Tensor:
    """The angle of the point (x, y), with slope 0 at the origin."""
    return elementwise("atan2", y, x)


def floor(x: TensorLike) -> Tensor:
    return elementwise("floor", x)


def ceil(x: TensorLike) -> Tensor:
    return elementwise("ceil", x)


def round(x: TensorLike) -> Tensor:
    """The nearest integer; of two, the even one."""
    return elementwise("round", x)


def trunc(x: TensorLike) -> Tensor:
    return elementwise("trunc", x)


def sign(x: TensorLike) -> Tensor:
    return elementwise("sign", x)


def silu(x: TensorLike) -> Tensor:
    """x * sigmoid(x)."""
    return Tensor(compositions.silu(node_of(x)))


def gelu(x: TensorLike, approximate: str = "none") -> Tensor:
    """x times the normal distribution function, or PyTorch's "tanh" approximation of that."""
    if approximate not in ("none", "tanh"):
        raise RuleError(f'approximate must be "none" or "tanh", not {approximate!r}')
    return Tensor(compositions.gelu(node_of(x), approximate))


def softplus(x: TensorLike, beta: TensorLike = 1, threshold: TensorLike = 20) -> Tensor:
    """log(1 + exp(beta * x)) / beta; and x itself where beta * x exceeds `threshold`."""
    return Tensor(compositions.softplus(node_of(x), node_of(beta), node_of(threshold)))


def abs(x: TensorLike) -> Tensor:
    """The absolute value, with slope 0 at 0."""
    return elementwise("abs", x)


def relu(x: TensorLike) -> Tensor:
    """max(x, 0), with slope 0 at 0."""
    return elementwise("relu", x)


def maximum(x: TensorLike, y: TensorLike) -> Tensor:
    """The larger operand. A tie shares the gradient evenly."""
    return elementwise("maximum", x, y)


def minimum(x: TensorLike, y: TensorLike) -> Tensor:
    """The smaller operand. A tie shares the gradient evenly."""
    return elementwise("minimum", x, y)


def clip(
    x: TensorLike, low: "TensorLike | None" = None, high: "TensorLike | None" = None
) -> Tensor:
    """`x` held within the bounds that are given. On a bound, `x` gets the whole gradient."""
    lower = -INFINITY if low is None else node_of(low)
    upper = INFINITY if high is None else node_of(high)
    return Tensor(apply("clip", node_of(x), lower, upper))


def where(condition: TensorLike, if_true: TensorLike, if_false: TensorLike) -> Tensor:
    """Selects, so a NaN in the operand that is not chosen goes nowhere."""
    test = condition_of(condition, "bg.where")
    return Tensor(apply("where", test, node_of(if_true), node_of(if_false)))


def norm(x: Tensor, axes: str | None = None) -> Tensor:
    """The Euclidean norm over `axes`, with gradient 0 where it is 0."""
    return elementwise("norm_root", (x**2).sum(axes))


def stack(parts: Sequence[TensorLike], axis: str) -> Tensor:
    """Joins values that lack `axis` along it. It undoes `unbind`."""
    nodes = [node_of(part) for part in parts]
    recording = current_recording()
    own = recording.plain_axis(axis)
    if any(own in node.axes for node in nodes):
        raise RuleError(f"bg.stack adds the axis {axis!r}, which a part has already")
    recording.take_apart(own, len(nodes))
    return Tensor(compositions.stack(nodes, own))


def result(value: TensorLike, *, dtype: object = None, keepdims: bool = False) -> Tensor:
    """A value to return, in another form than the usual one.

    `dtype` is a name such as "float32", an input whose dtype it shares, or a tuple of those, which
    promote. With `keepdims`, the first input's dimensions that it lacks stay, with length 1.
    """
    node, signature = node_of(value), current_recording().signature
    if keepdims and not node.axes <= set(signature.first.pattern.axes):
        raise RuleError(f"keepdims is for a result with no axis that {signature.first.name} lacks")
    names, inputs = [], []
    for each in dtype if isinstance(dtype, tuple | list) else [] if dtype is None else [dtype]:
        if not isinstance(each, Tensor):
            names.append(float_dtype(each, "a result's dtype"))
        elif each.node.op == "input" and each.node.attr in signature.inputs:
            inputs.append(each.node.attr)
        elif each.node.op != "const":  # a called rule's parameter that is None
            raise RuleError("a result can take the dtype of an input, but not of a computed value")
    return DeclaredResult(node, ResultForm(tuple(names), tuple(inputs), keepdims))


def stop_gradient(x: TensorLike) -> Tensor:
    """The same value, treated as a constant by every derivative."""
    return elementwise("stop_gradient", x)


def require(condition: TensorLike, message: str) -> None:
    """Refuses a call, with `message`, unless a condition on sizes holds."""
    test = condition_of(condition, "bg.require")
    if read := [node.attr for node in walk([test]) if node.op in ("input", "position")]:
        raise RuleError(
            f"bg.require is checked before anything runs, so it may use sizes but not {read[0]!r}"
        )
    current_recording().requirements.append(Requirement(test, str(message)))
