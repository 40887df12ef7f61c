"""The target for Paddle's Python interface: a `PyLayer`."""

from typing import ClassVar

from bngraph.codegen.names import camel_case
from bngraph.codegen.wrapping import indented
from bngraph.graph.node import Axes, Node
from bngraph.support.code import Code, call
from bngraph.targets.layer import Layer
from bngraph.targets.python.backward import Backward
from bngraph.targets.python.body import Saving, tuple_or_one
from bngraph.targets.python.forward import Forward
from bngraph.targets.python.module import Module
from bngraph.targets.python.printer import ArrayPrinter, array_functions, functions
from bngraph.targets.python.syntax import function, sections, tuple_text

# `to_static` rewrites this code, and its `zip` takes no `strict`.
# Each helper precedes those it calls.
_HELPERS = '''
def _wanted(inputs, differentiable):
    """For each tensor, its place if it needs a gradient."""
    wanted = []
    for place, each in enumerate(inputs):
        if each is not None:
            wanted.append(place if place in differentiable and not each.stop_gradient else None)
    return wanted

def _save(ctx, saved):
    """A PyLayer takes its tensors apart from other values."""
    ctx.names = [name for name, each in saved.items() if paddle.is_tensor(each)]
    ctx.others = {name: each for name, each in saved.items() if name not in ctx.names}
    ctx.save_for_backward(*[saved[name] for name in ctx.names])

def _saved(ctx):
    tensors = ctx.saved_tensor()
    tensors = tensors if isinstance(tensors, (list, tuple)) else [tensors]
    return dict(zip(ctx.names, tensors), **ctx.others)

def _working_dtype(tensor):
    if not paddle.is_floating_point(tensor):
        raise TypeError(f"expected a floating-point tensor, not {tensor.dtype}")
    return "float64" if tensor.dtype == paddle.float64 else "float32"

def _spread(tensor, shape, dtype, absent):
    """An optional tensor in a shape that broadcasts. None stands for a constant."""
    if tensor is None:
        return paddle.full(shape, absent, dtype)
    return tensor.reshape(shape).astype(dtype)

def _like_inputs(grads, inputs):
    return tuple(
        None if like is None else grad.reshape(_shape(like)).astype(like.dtype)
        for grad, like in zip(grads, inputs)
    )

def _broadcast(*tensors):
    dtype = _promoted(None, *[each for each in tensors if each.dtype != paddle.bool])
    tensors = [each if each.dtype == paddle.bool else each.astype(dtype) for each in tensors]
    frame = paddle.zeros([], "bool")
    for each in tensors:
        frame = frame | paddle.zeros_like(each, "bool")
    return [each.expand(_shape(frame)) for each in tensors]

def _promoted(usual, /, *wanted):
    """The dtype that holds all of `wanted`, which are tensors, names of dtypes or None."""
    present = [each for each in wanted if each is not None]
    dtypes = {getattr(paddle, each) if isinstance(each, str) else each.dtype for each in present}
    if len(dtypes) < 2:
        return dtypes.pop() if dtypes else usual
    return paddle.float64 if paddle.float64 in dtypes else paddle.float32

def _clip(tensor, low, high):
    raised = paddle.where(tensor < low, low, tensor)
    return paddle.where(raised > high, high, raised)

def _reduce(reduction, tensor, axes):
    """Paddle would take an empty list of axes for all of them."""
    return reduction(tensor, list(axes), keepdim=True) if axes else tensor

def _check_shape(name, tensor, shape):
    if tensor is not None:
        found = tuple(_shape(tensor))
        if len(found) != len(shape) or any([_fails(a != b) for a, b in zip(found, shape)]):
            raise ValueError(f"{name} must have shape {shape}, not {found}")

def _split(length, /, **parts):
    """The sizes of a dimension's parts. One of them may be left to follow from the rest."""
    missing = [name for name, size in parts.items() if size is None]
    if len(missing) > (length is not None):
        raise ValueError(f"give the size of {' or '.join(missing)}")
    known = math.prod([size for size in parts.values() if size is not None])
    length = known if length is None else length
    if _fails(known < 1) or _fails(length % known != 0 if missing else length != known):
        raise ValueError(f"a dimension of length {length} does not split into {parts}")
    return [length // known if size is None else size for size in parts.values()]

def _is_empty(tensor):
    return 0 in [length for length in tensor.shape if isinstance(length, int)]

def _unless_empty(grad, cotangent):
    """Zeros, if a dynamic length turns out to be 0."""
    count = math.prod(_shape(cotangent))
    if not paddle.is_tensor(count):
        return grad
    return paddle.where(count > 0, grad, paddle.zeros_like(grad))

def _shape(tensor):
    """Under to_static, a dynamic length is a tensor."""
    return [
        paddle.shape(tensor)[at] if isinstance(length, int) and length < 0 else length
        for at, length in enumerate(tensor.shape)
    ]

def _fails(test):
    """A test of dynamic lengths is left to the program, which stops if it holds."""
    if paddle.is_tensor(test):
        paddle.static.nn.control_flow.Assert(paddle.logical_not(test))
    return not paddle.is_tensor(test) and test

def _check_state(name, state):
    if not paddle.is_floating_point(state):
        raise TypeError(f"{name} must be a floating-point tensor, not {state.dtype}")

def _copy(state):
    return None if state is None else state.clone().detach()

def _update(state, value):
    paddle.assign(value.detach().astype(state.dtype), state)
'''


class PaddlePrinter(ArrayPrinter):
    language, module = "Paddle", "paddle"
    spellings: ClassVar = {
        **array_functions("paddle"),
        **functions("paddle", "rsqrt", "erf", "abs", "maximum", "minimum"),
        **functions("paddle.nn.functional", "relu", "sigmoid"),
        **{"gt": "paddle.greater_than", "norm_root": "paddle.sqrt"},
    }

    def lift(self, code: Code) -> Code:
        return call("paddle.full", "[]", code, self.dtype)

    def is_plain_number(self, node: Node) -> bool:
        return node.op != "size" and super().is_plain_number(node)

    def _print_size(self, node: Node) -> Code:
        """A dynamic count is a tensor of integers, which Python's numbers would make float32."""
        return self.lift(super()._print_size(node))

    def operands(self, node: Node) -> list[Code]:
        """A static graph rounds a Python number beside a tensor to float32."""
        return list(map(self.number if self.is_plain_number(node) else self.array, node.args))

    def reduce(self, kind: str, operand: Code, axes: Axes) -> Code:
        return call("_reduce", f"paddle.{kind}", operand, self.axes.dimensions(axes))

    def load_optional(self, array: str, shape: str, absent: str, is_state: bool) -> Code:
        return call("_spread", f"_copy({array})" if is_state else array, shape, self.dtype, absent)

    def fill(self, value: Node, node: Node) -> Code:
        return self.method(self.array(value), "expand", self.axes.broadcast_shape(node.axes))

    def _print_where(self, node: Node) -> Code:
        return call("paddle.where", self.code(node.args[0]), *map(self.array, node.args[1:]))

    def _print_clip(self, node: Node) -> Code:
        return call("_clip", *self.operands(node))

    def _print_stop_gradient(self, node: Node) -> Code:
        operand = self.number(node.args[0])
        return operand if self.is_plain_number(node) else self.method(operand, "detach")


class PaddleModule(Module):
    framework, printer_type = "Paddle", PaddlePrinter
    imports: ClassVar = {"import paddle": "paddle"}
    helpers = _HELPERS
    reserved: ClassVar = ("paddle", "list", "zip", "any", "enumerate")

    def shape_of(self, array: str) -> str:
        return f"_shape({array})"

    def is_empty(self, array: str) -> str:
        return f"_is_empty({array})"

    def unless_empty(self, gradient: str, cotangent: str) -> str:
        return f"_unless_empty({gradient}, {cotangent})"

    def failing(self, test: str) -> str:
        return f"_fails({test})"

    def summed_to(self, gradient: str, like: str) -> str:
        return f"paddle.reduce_as({gradient}, {like}.astype({self.own('dtype')}))"


def emit_paddle_python(layer: Layer) -> dict[str, str]:
    module = PaddleModule(layer)
    methods, name = _methods(module), f"_{camel_case(module.name)}Layer"
    gradients = [derivative.results for derivative in layer.backwards]
    saving = Saving(module, [list(each.values()) for each in gradients])
    description, forward = Forward(module, saving).write_in_place("_update({}, {})".format)
    body = [f"return {name}.apply({', '.join([*module.inputs, *module.defaults])})"]
    return module.file(
        function(module.name, module.parameters(), description, body),
        forward,
        Backward(module, saving, gradients).write(),
        [f"class {name}(paddle.autograd.PyLayer):", *indented(methods)],
    )


def _methods(module: Module) -> list[str]:
    """`to_static` matches a PyLayer's arguments by name, so none of them is starred."""
    layer = module.layer
    ctx, inputs, result, saved, grads = map(
        module.own, ("ctx", "tensors", "result", "kept", "grads")
    )
    cotangents = [module.namer[name] for name in layer.cotangents]
    places = [str(list(layer.signature.inputs).index(name)) for name in layer.differentiable]
    results = [
        f"{result}[{at}]" if layer.returns_tuple else result for at in range(len(cotangents))
    ]
    # A PyLayer that returns one of its inputs is taken to work in place.
    for at, output in enumerate(layer.outputs):
        results[at] += ".clone()" * any(t.outputs[output].op == "input" for t in layer.traces)
    forward = [
        f"{inputs} = {tuple_text(module.inputs)}",
        f"{ctx}.wanted = _wanted({inputs}, {tuple_text(places)})",
        f"{result}, {saved} = {module.forward_name}(*{inputs}, {', '.join(module.passed())})",
        f"_save({ctx}, {saved})",
        f"return {tuple_or_one(results, layer.returns_tuple)}",
    ]
    parameters = [each for each in module.parameters() if each != "*"]
    # Only keywords may lack a default after one that has it.
    required = max(at for at, each in enumerate(parameters) if "=" not in each)
    parameters[:required] = [each.partition("=")[0] for each in parameters[:required]]
    backward = [
        f"{grads} = {module.backward_name}({', '.join(cotangents)}, **_saved({ctx}))",
        f"{grads} = dict(zip({tuple_text(places)}, {grads}))",
        f"return tuple([{grads}.get(place) for place in {ctx}.wanted])",
    ]
    return sections(
        ["@staticmethod", *function("forward", [ctx, *parameters], forward)],
        ["@staticmethod", *function("backward", [ctx, *cotangents], backward)],
    )
