"""A backward in C: which of its pointers are results, what its sizes span, and how it is called."""

import inspect
import re
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from pycparser import c_ast

from bngraph.checker import names
from bngraph.checker.arrays import Handover
from bngraph.checker.candidates import Candidate, Probe
from bngraph.checker.formula import Reader
from bngraph.checker.function import PythonFunction
from bngraph.checker.matching import match_function, natural_dims
from bngraph.checker.python_code import references_by_rank
from bngraph.checker.ranks import judge
from bngraph.checker.reference import Reference, Sample
from bngraph.checker.report import Report
from bngraph.checker.request import Request, Wiring
from bngraph.checker.size_names import spans_of
from bngraph.checker.size_probes import size_probes
from bngraph.checker.subjects import Subject
from bngraph.errors import OptionError
from bngraph.frontends.axes import Dim, Dims, flat, shape_of
from bngraph.frontends.c.lifting import CLifting
from bngraph.frontends.c.parsing import CSource, parse
from bngraph.frontends.c.running import Executable
from bngraph.frontends.kernels.partial_sums import completed
from bngraph.frontends.kernels.session import KernelSession
from bngraph.frontends.traces import Circumstance, Traced
from bngraph.frontends.tracing.array import Symbolic
from bngraph.frontends.tracing.numpy_functions import NumpyArray
from bngraph.frontends.tracing.session import Session
from bngraph.frontends.tracing.watching import unwatched
from bngraph.graph.node import ZERO
from bngraph.support.cpp import cpp_compiler

_SCRATCH = re.compile(r"scratch\((.*)\)")


def verify_c(request: Request) -> Report:
    if (
        request.rule is None
        or request.forward
        or request.wiring.returns
        or request.handover != Handover()
    ):
        raise OptionError(
            "a C function takes --rule RULE, and no forward, results, device or dtype"
        )
    compiler = cpp_compiler("checking C code")
    program = parse(request.backward.path, compiler)
    name = _chosen(program, request.backward.name)
    for parameter, type in program.parameters(name).items():
        if not type.kind or type.pointers > 1:
            raise OptionError(
                f"`{parameter}` of {name} is no number and no flat array of numbers: wrap {name} "
                "in a function that takes only those"
            )
    with tempfile.TemporaryDirectory() as folder:
        executable = Executable(program, name, compiler, Path(folder))
        references, constants = references_by_rank(request, request.rule, program.parameters(name))
        wiring, errors = replace(request.wiring, constants=constants), []
        for reference in references:
            try:
                function = _matched(CSubject(program, name, executable), reference, wiring)
            except OptionError as error:
                errors.append(error)
            else:
                return judge(request, name, [[partial(_as_it_is, function)]])
    raise errors[0]


def _as_it_is(function: Candidate, library: str) -> Candidate:
    return function


def _chosen(program: CSource, name: str | None) -> str:
    defined = [each for each, node in program.functions.items() if isinstance(node, c_ast.FuncDef)]
    likely = [
        each for each in defined if re.search("backward|bwd|grad", each, re.IGNORECASE)
    ] or defined
    if name in program.functions or (name is None and len(likely) == 1):
        return name or likely[0]
    problem = f"has no function named {name!r}" if name else "has no single backward"
    raise OptionError(
        f"{program.path} {problem}: name one as {program.path}:NAME (it defines "
        f"{', '.join(defined) or 'none'})"
    )


class CSubject(Subject):
    """`parameters` are only those that are matched as a Python function's would be."""

    def __init__(self, program: CSource, name: str, executable: Executable) -> None:
        self.name, self.functions, self.parameters = name, [], {}
        self.program, self.types, self._executable = program, program.parameters(name), executable
        # For each gradient, the parameter that holds it after the call.
        self.results: dict[str, str] = {}
        self.optional: list[str] = []

    def backward(self, values: Mapping[str, Any], saved: Any, cotangents: Sequence[Any]) -> Any:
        given = {name: values[name] for name in self.types}
        if arrays := [each for each in given.values() if isinstance(each, Symbolic)]:
            for array in arrays:
                array.buffer.is_order_certain = True
            with unwatched():
                CLifting(self.program, self.optional).lift(self.name, list(given.values()))
            return [given[name] for name in self.results.values()]
        arguments, fault = self._executable.call(list(given.values()))
        after = dict(zip(given, arguments, strict=True))
        self.faults.extend([fault] * bool(fault))
        for name, array in given.items():
            is_input = isinstance(array, np.ndarray) and name not in self.results.values()
            if is_input and not np.array_equal(
                after[name], array.astype(after[name].dtype), equal_nan=True
            ):
                array[...] = after[name]
        return [after[name] for name in self.results.values()]


@dataclass(frozen=True)
class CFunction(PythonFunction):
    session_type = KernelSession

    # The arrays that start at zero: results, and room to work in.
    zeroed: Mapping[str, Dims] = field(default_factory=dict)

    @property
    def omitting(self) -> dict[str, Circumstance]:
        return {}

    def real_arguments(self, sample: Sample, handover: Handover) -> tuple[dict[str, Any], ...]:
        plain, given = super().real_arguments(sample, Handover())
        zeros = {name: np.zeros(shape_of(dims, sample.sizes)) for name, dims in self.zeroed.items()}
        return plain, given | zeros

    def symbolic_arguments(self, ones: Mapping[str, Dim]) -> dict[str, Any]:
        return super().symbolic_arguments(ones) | {
            name: NumpyArray.holding(
                ZERO, tuple(tuple(a for a in dim if a not in ones) for dim in dims)
            )
            for name, dims in self.zeroed.items()
        }

    def _follow(self, session: Session) -> Traced:
        return completed(super()._follow(session))

    def probes(self, *, few: bool) -> Iterable[Probe]:
        assert isinstance(self.subject, CSubject)
        return (
            () if few else size_probes(self.reference, (), self.subject.program.integers, few=False)
        )


def _matched(subject: CSubject, reference: Reference, wiring: Wiring) -> Candidate:
    inputs, bind = reference.having("data", "param"), dict(wiring.bind)
    upstream, zeroed = reference.having("cotangent"), {}
    for name in (each for each, type in subject.types.items() if type.pointers):
        meant = bind.get(name, name)
        if scratch := _SCRATCH.fullmatch(meant):
            zeroed[name] = natural_dims(Reader(reference, {}).expression(scratch[1]), reference)
        elif (of := names.gradient_of(meant, inputs)) and not names.meaning(
            meant, reference.values, upstream
        ):
            if of in subject.results:
                raise OptionError(
                    f"both `{subject.results[of]}` and `{name}` would be d{of}: say what they are "
                    "with --bind"
                )
            zeroed[name], subject.results[of] = inputs[of].dims, name
    integers = [n for n, type in subject.types.items() if not type.pointers and "int" in type.kind]
    sizes = spans_of([n for n in integers if n not in (*bind, *wiring.constants)], reference)
    subject.parameters = {
        name: _Parameter(name) for name in subject.types if name not in (*zeroed, *sizes)
    }
    first = next(iter(inputs))
    in_place = first not in subject.results and _in_place(subject, reference, bind)
    subject.results = {first: in_place} | subject.results if in_place else subject.results
    if not subject.results:
        choices = " or ".join(f"--bind NAME=d{name}" for name in inputs)
        raise OptionError(f"no pointer of {subject.name} is known to be a result: say {choices}")
    own = Wiring(
        {n: v for n, v in bind.items() if n not in zeroed},
        [f"d{n}" for n in subject.results],
        wiring.constants,
    )
    function: Any = match_function(subject, reference, own, CFunction)
    parameters = [each.node for each in reference.having("param").values()]
    subject.optional = [name for name, value in function.takes.items() if value.node in parameters]
    subject.optional += [name for of, name in subject.results.items() if of != first]
    lengths = {**function.lengths, **sizes}
    untold = set(reference.axes) - {*flat(tuple(lengths.values())), *reference.fixed_sizes}
    if untold:
        raise OptionError(
            f"no parameter of {subject.name} gives the length of the axis {min(untold)}: say which "
            f"does with --bind NAME={min(untold).upper()}"
        )
    return replace(function, lengths=lengths, zeroed=zeroed)  # type: ignore[no-any-return]


def _in_place(subject: CSubject, reference: Reference, bind: Mapping[str, str]) -> str | None:
    """The upstream gradient, if the function stores into it, as Darknet's do."""
    upstream = reference.having("cotangent")
    for name in subject.parameters:
        is_upstream = names.meaning(bind.get(name, name), upstream, upstream)
        if is_upstream and subject.program.may_store(subject.name, name):
            return name
    return None


class _Parameter(inspect.Parameter):
    """C allows names that Python does not."""

    def __init__(self, name: str) -> None:
        super().__init__(f"_{name}".replace("$", "_"), inspect.Parameter.POSITIONAL_OR_KEYWORD)
