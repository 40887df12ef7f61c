"""The user's code in its three shapes: a backward, a pair of functions, a Function or PyLayer."""

import copy
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property
from types import MethodType
from typing import Any, NoReturn

from bngraph.checker import names
from bngraph.checker.arrays import names_used
from bngraph.errors import OptionError
from bngraph.frontends.tracing.array import Symbolic, is_paddle_tensor
from bngraph.frontends.tracing.session import ACTIVE, stop
from bngraph.frontends.tracing.sizes import Size
from bngraph.frontends.tracing.surroundings import reached

Parameters = Mapping[str, inspect.Parameter]
# Whether the argument of that name needs a gradient.
Needs = Callable[[str], bool]
_STARRED = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def name_of(function: Any) -> str:
    return str(getattr(function, "__name__", None) or type(function).__name__)


def _signature(function: Any) -> Parameters:
    if not callable(function):
        raise OptionError(f"expected a function, not {type(function).__name__} {function!r:.60}")
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):
        raise OptionError(
            f"{name_of(function)} does not tell the names of its parameters: wrap it in a Python "
            "function that has them"
        ) from None


def _named(parameters: Parameters) -> dict[str, inspect.Parameter]:
    return {name: each for name, each in parameters.items() if each.kind not in _STARRED}


def _call(function: Any, parameters: Parameters, values: Mapping[str, Any], *first: Any) -> Any:
    """By position as far as possible, since a decorator's wrapper may take no keywords."""
    positional, keywords = list(first), {}
    for name, each in _named(parameters).items():
        if each.kind is not each.KEYWORD_ONLY:
            positional.append(values.get(name, each.default))
        elif name in values:
            keywords[name] = values[name]
    return function(*positional, **keywords)


def is_array(value: object) -> bool:
    return hasattr(value, "shape") and hasattr(value, "ndim")


class Subject:
    """A function that takes all that it needs by name."""

    has_forward = False
    # The array libraries that it can be given, where its kind settles that.
    libraries: Sequence[str] = ()

    def __init__(self, backward: Any) -> None:
        self.name, self.functions = name_of(backward), [backward]
        self.parameters: Parameters = _named(_signature(backward))

    @cached_property
    def reached(self) -> list[Any]:
        return reached(self.functions)

    @cached_property
    def names_used(self) -> set[str]:
        return {
            name for each in self.reached if inspect.isfunction(each) for name in names_used(each)
        }

    @cached_property
    def faults(self) -> list[str]:
        """What the present real call has met that refutes the code, whatever it returns."""
        return []

    def forward(
        self, values: Mapping[str, Any], outputs: int, needs: Needs = bool
    ) -> tuple[list[Any], Any]:
        """The outputs, and what the backward is to be given."""
        return [], None

    def takes_absent_cotangents(self, saved: Any) -> bool:
        return not self.has_forward

    def backward(self, values: Mapping[str, Any], saved: Any, cotangents: Sequence[Any]) -> Any:
        return _call(self.functions[0], self.parameters, values)

    def result_order(self, inputs: Sequence[str]) -> list[str | None]:
        """Which parameter each result is the gradient of, given those that have one."""
        return list(inputs)


class Pair(Subject):
    """`out, cache = forward(...)` and `backward(dout, cache)`, or variations on that."""

    has_forward = True

    def __init__(self, forward: Any, backward: Any) -> None:
        self.name, self.functions = name_of(backward), [forward, backward]
        self.parameters = _named(_signature(forward))
        self._wanted = _signature(backward)

    def forward(
        self, values: Mapping[str, Any], outputs: int, needs: Needs = bool
    ) -> tuple[list[Any], Any]:
        given = {name: values.get(name, each.default) for name, each in self.parameters.items()}
        # A forward may keep its running statistics in a dictionary that it is given.
        given |= {name: copy.deepcopy(v) for name, v in given.items() if isinstance(v, dict)}
        returned = _call(self.functions[0], self.parameters, given)
        items = list(returned) if isinstance(returned, tuple | list) else [returned]
        if items and isinstance(items[0], tuple | list):
            results, extras = list(items[0]), items[1:]
        else:
            count = max(outputs, 1)
            results, extras = items[:count], items[count:]
        return results, (given, results, extras)

    def backward(self, values: Mapping[str, Any], saved: Any, cotangents: Sequence[Any]) -> Any:
        given, results, extras = saved
        wanted = _named(self._wanted)
        others = [name for name in wanted if not names.is_cache(name)]
        upstream = [name for name in others if names.is_cotangent(name) and name not in given]
        upstream = upstream or others[:1]
        if len(upstream) < len(cotangents) <= len(others):
            upstream = others[: len(cotangents)]
        several = len(cotangents) > len(upstream)
        bound = dict(zip(upstream, [tuple(cotangents)] if several else cotangents, strict=False))
        rest = [name for name in wanted if name not in bound]
        if len(extras) == 1 and isinstance(extras[0], tuple) and len(extras[0]) == len(rest) > 1:
            bound |= dict(zip(rest, extras[0], strict=True))
        else:
            bound |= self._by_name(rest, {"y": results[0], **given}, extras)
        return _call(self.functions[1], wanted, bound)

    def _by_name(
        self, wanted: list[str], known: dict[str, Any], extras: list[Any]
    ) -> dict[str, Any]:
        """The forward's own arguments by name, and what it returned in order."""
        found = {name: names.meaning(name, known, ()) for name in wanted}
        bound = {name: known[ours] for name, ours in found.items() if ours}
        unknown = [name for name in wanted if name not in bound]
        if len(extras) == 1 and isinstance(extras[0], tuple) and len(unknown) == len(extras[0]) > 1:
            extras = list(extras[0])
        for name in unknown[len(extras) :]:
            if self._wanted[name].default is inspect.Parameter.empty:
                raise OptionError(
                    f"{self.name} takes `{name}`, which {name_of(self.functions[0])} neither "
                    "takes nor returns: a forward returns `out, cache`"
                )
        return bound | dict(zip(unknown, extras, strict=False))


class LayerObject(Pair):
    """Each call goes to a copy, which has had one other batch, so that stale values show."""

    def __init__(self, forward: Any, backward: Any) -> None:
        super().__init__(forward, backward)
        self.layer = forward.__self__

    def forward(
        self, values: Mapping[str, Any], outputs: int, needs: Needs = bool
    ) -> tuple[list[Any], Any]:
        layer = copy.deepcopy(self.layer)
        pair = Pair(*(MethodType(method.__func__, layer) for method in self.functions))
        first = next(name for name in self.parameters if is_array(values.get(name)))
        others = {n: copy.deepcopy(v) if is_array(v) else v for n, v in values.items()}
        pair.forward({**others, first: values[first] * 0 + 1}, outputs)
        kept = {n: v for n, v in vars(layer).items() if isinstance(v, Size | Symbolic)}
        results, saved = pair.forward(values, outputs)
        if any(vars(layer).get(name) is value for name, value in kept.items()):
            ACTIVE.get().assume("each call has the shape of the first")
        return results, (pair, saved)

    def backward(self, values: Mapping[str, Any], saved: Any, cotangents: Sequence[Any]) -> Any:
        return saved[0].backward(values, saved[1], cotangents)


class _Context:
    """What PyTorch would hand to a Function as `ctx`."""

    def __init__(self, needs: Callable[[], tuple[bool, ...]]) -> None:
        self._needs, self.materializes = needs, True
        self.saved_tensors: tuple[Any, ...] = ()
        self.without_gradient: list[Any] = []

    @property
    def needs_input_grad(self) -> tuple[bool, ...]:
        return self._needs()

    def set_materialize_grads(self, value: bool) -> None:
        self.materializes = value

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = self.saved_variables = tensors

    def mark_non_differentiable(self, *tensors: Any) -> None:
        self.without_gradient += tensors

    def _ignore(self, *_: Any) -> None:
        pass

    mark_dirty = save_for_forward = _ignore


class FunctionSubject(Subject):
    has_forward = True

    def __init__(self, function: Any) -> None:
        self.name, self.functions = name_of(function), [function.forward, function.backward]
        own = any("setup_context" in vars(each) and _is_users(each) for each in function.__mro__)
        own &= not self.libraries
        self._setup = function.setup_context if own else None
        self.parameters = dict(list(_named(_signature(function.forward)).items())[not own :])

    def takes_absent_cotangents(self, saved: Any) -> bool:
        return not saved[0].materializes

    def forward(
        self, values: Mapping[str, Any], outputs: int, needs: Needs = bool
    ) -> tuple[list[Any], Any]:
        inputs = tuple(values.get(name, each.default) for name, each in self.parameters.items())
        context = _Context(lambda: tuple(map(needs, self.parameters)))
        first = () if self._setup else (context,)
        with _without_autograd():
            returned = _call(self.functions[0], self.parameters, values, *first)
            if self._setup:
                self._setup(context, inputs, returned)
        items = list(returned) if isinstance(returned, tuple | list) else [returned]
        skipped = set(map(id, context.without_gradient))
        live = [i for i, item in enumerate(items) if is_array(item) and id(item) not in skipped]
        live = live[: outputs or None]
        return [items[position] for position in live], (context, items, live)

    def backward(self, values: Mapping[str, Any], saved: Any, cotangents: Sequence[Any]) -> Any:
        context, items, live = saved
        given = dict(zip(live, cotangents, strict=True))
        zeros = [0 * item if is_array(item) and context.materializes else None for item in items]
        grads = [given.get(position, zero) for position, zero in enumerate(zeros)]
        with _without_autograd():
            return self.functions[1](context, *grads)

    def result_order(self, inputs: Sequence[str]) -> list[str | None]:
        return [name if name in inputs else None for name in self.parameters]


class _PaddleContext:
    """What Paddle would hand to a PyLayer as `ctx`, with its names."""

    def __init__(self) -> None:
        self.container: tuple[Any, ...] | None = None
        self.non_differentiable: tuple[Any, ...] = ()
        self.materialize_grads = True

    def save_for_backward(self, *tensors: Any) -> None:
        self.container = tensors

    def saved_tensor(self) -> tuple[Any, ...] | None:
        return self.container

    def mark_non_differentiable(self, *tensors: Any) -> None:
        self.non_differentiable = tensors

    def set_materialize_grads(self, value: bool) -> None:
        self.materialize_grads = value

    def _ignore(self, *_: Any) -> None:
        pass

    mark_not_inplace = set_grad_in_dtype_consistent = _ignore


class PyLayerSubject(FunctionSubject):
    """Its backward takes a gradient for each tensor result, and gives one for each tensor input."""

    libraries = ("paddle",)

    def takes_absent_cotangents(self, saved: Any) -> bool:
        return not saved[0].materialize_grads

    def forward(
        self, values: Mapping[str, Any], outputs: int, needs: Needs = bool
    ) -> tuple[list[Any], Any]:
        context = _PaddleContext()
        with sys.modules["paddle"].no_grad():
            returned = _call(self.functions[0], self.parameters, values, context)
        items = list(returned) if isinstance(returned, tuple | list) else [returned]
        items = list(filter(_is_tensor, items))
        skipped = set(map(id, context.non_differentiable))
        live = [at for at, item in enumerate(items) if id(item) not in skipped][: outputs or None]
        return [items[position] for position in live], (context, items, live, needs)

    def backward(self, values: Mapping[str, Any], saved: Any, cotangents: Sequence[Any]) -> Any:
        context, items, live, needs = saved
        given = dict(zip(live, cotangents, strict=True))
        grads = [
            given[at] if at in given else 0 * item if context.materialize_grads else None
            for at, item in enumerate(items)
        ]
        with sys.modules["paddle"].no_grad():
            returned = self.functions[1](context, *grads)
        results = returned if isinstance(returned, tuple) else (returned,)
        inputs = [name for name in self.parameters if _is_tensor(values.get(name))]
        if len(results) > len(inputs):
            _refuse(
                f"the backward returns {len(results)} results, and Paddle takes one for each "
                f"tensor that the forward was given: {', '.join(inputs)}"
            )
        found = dict(zip(inputs, results, strict=False))
        for name, result in found.items():
            if result is not None and not _is_tensor(result):
                _refuse(f"the gradient of {name} must be a tensor or None; several go in a tuple")
            if result is not None and not needs(name):
                _refuse(f"{name} needs no gradient, so Paddle takes only None for it")
        return [found.get(name) for name in self.parameters]


def _is_tensor(value: object) -> bool:
    return is_paddle_tensor(value) or isinstance(value, sys.modules["paddle"].Tensor)


def _refuse(reason: str) -> NoReturn:
    """As Paddle's engine does."""
    if ACTIVE.get(None):
        stop(reason, refused=True)
    raise ValueError(reason)


def _is_users(kind: type) -> bool:
    return not kind.__module__.startswith("torch.autograd")


def _without_autograd() -> Any:
    torch = sys.modules.get("torch")
    return torch.no_grad() if torch else nullcontext()


def _derives_from(value: object, module: str, name: str) -> bool:
    return isinstance(value, type) and issubclass(value, getattr(sys.modules.get(module), name, ()))


def is_autograd_function(value: object) -> bool:
    return _derives_from(value, "torch.autograd", "Function")


def subject_of(backward: Any, forward: Callable[..., Any] | None) -> Subject:
    if is_autograd_function(backward):
        return FunctionSubject(backward)
    if _derives_from(backward, "paddle.autograd", "PyLayer"):
        return PyLayerSubject(backward)
    if forward is not None:
        return _pair(forward, backward)
    if hasattr(backward, "forward") and hasattr(backward, "backward"):
        return _pair_of_methods(backward)
    return Subject(backward)


def _pair_of_methods(layer: Any) -> Pair:
    if inspect.isfunction(layer.forward) and "self" in _signature(layer.forward):
        try:
            layer = layer()
        except TypeError as error:
            raise OptionError(
                f"cannot make a {name_of(layer)}: {error}; name an instance"
            ) from None
    return _pair(layer.forward, layer.backward)


def _pair(forward: Any, backward: Any) -> Pair:
    methods = inspect.ismethod(forward) and inspect.ismethod(backward)
    shared = methods and forward.__self__ is backward.__self__
    return (LayerObject if shared else Pair)(forward, backward)
