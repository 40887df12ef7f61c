"""A `jax.custom_vjp` or `custom_jvp`: JAX differentiates it, on real arrays and in a jaxpr."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from bngraph.checker.python_code import verify_python
from bngraph.checker.report import Report
from bngraph.checker.request import Request
from bngraph.checker.subjects import Needs, Subject, is_array, name_of
from bngraph.errors import OptionError
from bngraph.frontends.jaxpr.evaluation import JaxTracer
from bngraph.frontends.tracing.array import Symbolic
from bngraph.frontends.tracing.observables import float_dtype_of
from bngraph.frontends.tracing.session import ACTIVE, stop
from bngraph.prover import Prover

_CUSTOM = (jax.custom_vjp, jax.custom_jvp)
# Each executable runs a few times on tiny arrays.
_QUICK_COMPILE: Any = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
}
_UNFOLLOWED = {"default_backend", "devices", "local_devices", "device", "platform", "perturbed"}
_UNFOLLOWED |= {"SymbolicZero", "config"}
_TELL_DTYPES = ("dtype", "result_type", "finfo", "itemsize", "nbytes", "issubdtype", "can_cast")
_OTHER_RESULT = "under differentiation it gives another result than the function itself"


def _unwrapped(function: Any) -> Any:
    return inspect.unwrap(function, stop=lambda each: isinstance(each, _CUSTOM))


def accepts(request: Request) -> bool:
    return isinstance(_unwrapped(request.backward), _CUSTOM)


def verify_jax(request: Request) -> Report:
    if request.handover.device != "cpu":
        raise OptionError("JAX code is checked on the CPU: leave out --device")
    outer = request.backward
    while not isinstance(outer, _CUSTOM):
        if not type(outer).__module__.startswith("jax"):
            raise OptionError(
                f"{name_of(outer)} has a decorator around its rule, which may change the gradient: "
                "name the custom_vjp or custom_jvp itself"
            )
        outer = outer.__wrapped__
    return verify_python(request, JaxSubject(_unwrapped(request.backward)), libraries=["numpy"])


class JaxSubject(Subject):
    has_forward = True

    def __init__(self, custom: Any) -> None:
        super().__init__(custom.fun)
        rules = [custom.fwd, custom.bwd] if isinstance(custom, jax.custom_vjp) else [custom.jvp]
        if None in rules:
            raise OptionError(f"{name_of(custom)} has no rule yet: call its defvjp or defjvp")
        self.functions += [
            each for each in rules if not str(getattr(each, "__module__", "")).startswith("jax.")
        ]
        self._custom, self._tracer = custom, JaxTracer()
        self._compiled: dict[str, Any] = {}

    def forward(
        self, values: Mapping[str, Any], outputs: int, needs: Needs = bool
    ) -> tuple[list[Any], Any]:
        given = {name: values.get(name, each.default) for name, each in self.parameters.items()}
        results = self._call(lambda **named: self._function(named)(*named.values()), given)
        results = jax.tree.leaves(results)
        return results, (given, results)

    def backward(self, values: Mapping[str, Any], saved: Any, cotangents: Sequence[Any]) -> Any:
        given, results = saved
        upstream = {f"cotangent {number}": each for number, each in enumerate(cotangents)}
        varied = [name for name, value in given.items() if _has_gradient(value)]

        def pull_back(**named: Any) -> Any:
            own = {name: named[name] for name in given}
            function = self._function(own)
            found, pull = jax.vjp(
                lambda some: function(*(own | some).values()), {n: own[n] for n in varied}
            )
            leaves, structure = jax.tree.flatten(found)
            seeds = [jax.numpy.zeros_like(leaf) for leaf in leaves]
            for number, (leaf, name) in enumerate(zip(leaves, upstream, strict=False)):
                seeds[number] = named[name].reshape(leaf.shape).astype(leaf.dtype)
            return leaves, pull(jax.tree.unflatten(structure, seeds))[0]

        again, gradients = self._call(pull_back, given | upstream)
        for first, second in zip(results, again, strict=True):
            self._compare(first, second)
        return [gradients.get(name) for name in self.parameters]

    def result_order(self, inputs: Sequence[str]) -> list[str | None]:
        static = [list(self.parameters)[position] for position in self._custom.nondiff_argnums]
        return [name if name in inputs and name not in static else None for name in self.parameters]

    def _function(self, named: Mapping[str, Any]) -> Callable[..., Any]:
        """Of all arguments in the order of `named`. JAX refuses a tracer as a static argument."""
        custom: Any = self._custom
        names = list(self.parameters)
        static = [names[position] for position in custom.nondiff_argnums]
        others = [name for name in names if name not in static]

        def whole(function: Callable[..., Any], *rest: Any) -> Any:
            merged = {**named, **dict(zip(others, rest, strict=True))}
            return function(*(merged[name] for name in names))

        closed: Any = partial(whole, custom)
        if hasattr(custom, "bwd"):
            closed = jax.custom_vjp(lambda *rest: whole(custom.fun, *rest))
            backward = partial(custom.bwd, *(named[name] for name in static))
            closed.defvjp(partial(whole, custom.fwd), backward, custom.symbolic_zeros)
        return lambda *every: closed(*(dict(zip(named, every, strict=True))[n] for n in others))

    def _call(self, function: Callable[..., Any], values: Mapping[str, Any]) -> Any:
        if any(isinstance(value, Symbolic) for value in values.values()):
            return self._tracer.call(function, values, self._traced_dtype())
        moving = {n: v for n, v in values.items() if is_array(v) or isinstance(v, float)}
        with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
            try:
                lowered = jax.jit(lambda some: function(**{**values, **some})).lower(moving)
            except jax.errors.JAXTypeError:
                # It branches on values, which works only one operation at a time.
                arrays = {n: jax.numpy.asarray(v) for n, v in moving.items() if is_array(v)}
                return function(**{**values, **arrays})
            key = f"{lowered.in_tree} {lowered.out_tree} {lowered.args_info} {lowered.as_text()}"
            if key not in self._compiled:
                self._compiled[key] = lowered.compile(_QUICK_COMPILE)
            return self._compiled[key](moving)

    def _traced_dtype(self) -> str:
        if unfollowed := sorted(self.names_used & _UNFOLLOWED):
            stop(f"it uses `{unfollowed[0]}`, whose answer may differ from call to call")
        if self.names_used.isdisjoint(_TELL_DTYPES):
            return "float64"
        ACTIVE.get().assume("the arrays have one dtype")
        return float_dtype_of("each array", with_bfloat16=True).name

    def _compare(self, plain: Any, differentiated: Any) -> None:
        if isinstance(plain, Symbolic):
            prover = Prover(positive=ACTIVE.get().positive)
            if plain.node is not differentiated.node and not prover.equal(
                plain.node, differentiated.node
            ):
                stop("its result under differentiation does not reduce to the function's own")
            return
        first, second = np.asarray(plain, float), np.asarray(differentiated, float)
        tolerance = 1e-3 if plain.dtype.itemsize > 2 else 0.1
        if first.shape != second.shape or np.abs(first - second).max() > tolerance * (
            1 + np.abs(first).max()
        ):
            self.faults.append(_OTHER_RESULT)


def _has_gradient(value: Any) -> bool:
    if isinstance(value, Symbolic):
        return value.buffer.argument is not None and not value.buffer.integral
    return is_array(value) and value.dtype.kind not in "biu"
