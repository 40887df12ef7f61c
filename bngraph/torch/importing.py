"""`to_rule`: a module's own forward, read as a rule."""

import linecache
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from bngraph.codegen.rule_source import RuleBody, rule_source
from bngraph.errors import OptionError, RuleError
from bngraph.frontends.aten import layout
from bngraph.frontends.aten.capture import Captured, capture
from bngraph.frontends.aten.extents import OpenAxis, Spans, atoms, new_spans
from bngraph.frontends.aten.translation import Deferred, Spanned, Translated, node_of, translate
from bngraph.frontends.traces import Untraceable
from bngraph.graph.definition import Rule
from bngraph.graph.node import Node, apply, input_node, size, walk
from bngraph.graph.signature import Input, ResultForm
from bngraph.torch.example import Example
from bngraph.torch.import_checks import Checks, DimensionGroups
from bngraph.torch.recognition import names_in_forward, outside_settings
from bngraph.torch.twins import apart

NAME = "imported_norm"
_UNSEEN = {"is_grad_enabled", "is_inference_mode_enabled", "print"}
_SCALES = re.compile("weight|scale|gamma|gain|var|std")


class ImportedRule(Rule):
    """It prints as its source, and is stored as that too."""

    source: str

    def __str__(self) -> str:
        return self.source

    def __reduce__(self) -> Any:
        return rule_from_source, (self.source,)


@cache
def rule_from_source(source: str) -> ImportedRule:
    """Equal modules give equal source, and so share one rule with all that is compiled for it."""
    file, scope = f"<{NAME} {hash(source):x}>", dict[str, Any](__name__=NAME)
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(compile(source, file, "exec"), scope)
    rule: ImportedRule = scope[NAME]
    rule.__class__, rule.source = ImportedRule, source
    return rule


@dataclass(frozen=True)
class Imported:
    rule: ImportedRule
    # An integer buffer that each call adds 1 to, which a rule cannot hold.
    counter: str | None
    checks: Checks


def to_rule(module: nn.Module, /, *example: Any, **keywords: Any) -> Rule:
    """The rule that computes what `module(*example)` does, at any size and in both modes.

    It has the module's own names for parameters, buffers and floats; the first tensor is `x`.
    `print(rule)` gives its source. A module that is no such rule raises `bg.RuleError`.
    """
    if not isinstance(module, nn.Module):
        raise OptionError(f"expected a torch.nn.Module, not a {type(module).__name__}")
    try:
        return apart(lambda: import_call(Example(module, example, keywords), (True, False))).rule
    except Untraceable as stop:
        raise RuleError(f"{type(module).__name__} cannot be imported: {stop}") from None


def import_call(example: Example, modes: Sequence[bool | None]) -> Imported:
    """The most general rule that passes the checks: floats stay symbols, and 1s become axes."""
    _refuse_unseen_calls(example.module)
    attempts = [
        (shapes, floats)
        for shapes in _shapes_to_try(example)
        for floats in dict.fromkeys([tuple(example.floats), ()])
    ]
    for shapes, floats in attempts[:-1]:
        with suppress(Untraceable):
            return _Importer(example, shapes, floats, modes).imported()
    return _Importer(example, *attempts[-1], modes).imported()


def _refuse_unseen_calls(module: nn.Module) -> None:
    """A trace has no mark of these, and must not leave its stand-ins in a user's list."""
    names = names_in_forward(module)
    shares_a_list = any(isinstance(each, list) for each in outside_settings(type(module)))
    if called := names & (_UNSEEN | {"append", "extend"} if shares_a_list else _UNSEEN):
        raise Untraceable(f"it calls `{min(called)}`, which a rule would not do again")


def _shapes_to_try(example: Example) -> Iterator[dict[str, list[int]]]:
    own = {name: list(slot.value.shape) for name, slot in example.tensors.items()}
    first = own["x"]
    wider = {
        name: [
            2 if (n, first[at : at + 1]) in ((0, [0]), (1, [1])) else n
            for at, n in enumerate(shape)
        ]
        for name, shape in own.items()
        if example.tensors[name].is_argument
    }
    yield own | wider
    if own | wider != own and 0 not in first:
        yield own


class _Importer:
    def __init__(
        self, example: Example, shapes: Mapping[str, list[int]], floats: Sequence[str],
        modes: Sequence[bool | None],
    ) -> None:  # fmt: skip
        self.example, self.floats, self.modes = example, floats, modes
        slots = example.tensors
        self.spans: dict[str, Spans] = {
            name: new_spans(shape, is_fixed=not slots[name].is_argument)
            for name, shape in shapes.items()
        }
        tensors = {name: torch.empty(shapes[name], dtype=slots[name].value.dtype) for name in slots}
        tensors |= {name: torch.empty((), dtype=torch.float64) for name in floats}
        self.order = list(tensors)
        self.captured = [
            capture(partial(self._call, mode), list(tensors.values())) for mode in modes
        ]
        given = [self._input(name) for name in self.order]
        self.translated = [translate(each.graph, given) for each in self.captured]
        self.counter: str | None = None

    def _call(self, mode: bool | None, *tensors: Tensor) -> list[Tensor]:
        return self.example.call(dict(zip(self.order, tensors, strict=True)), mode)

    def _input(self, name: str) -> Spanned:
        spans, slot = self.spans.get(name, []), self.example.tensors.get(name)
        make = partial(input_node, name, boolean=bool(slot and slot.role == "mask"))
        return Spanned(Deferred(make, (), atoms(*spans)), spans)

    def imported(self) -> Imported:
        every = list(self.spans.values())
        names = layout.named_axes(every, (), self.order)
        roots = [root for body in self._bodies(names) for root in body.roots]
        read = {node.attr for node in walk(roots) if node.op == "input"}
        read.update(name for body in self._bodies(names) for name, _ in body.updates)
        used = {
            n: s for n, s in self.spans.items() if n in read or self.example.tensors[n].is_argument
        }
        run = layout.longest_run(list(used.values()), roots, names)
        # `mean(2)` at rank 3 gives the same graph as `mean(-1)`, so other ranks are tried.
        if run and not self._regrouping():
            with suppress(Untraceable):
                return self._checked(used, read, run)
        return self._checked(used, read, ())

    def _regrouping(self) -> DimensionGroups:
        """A rule's result is shaped like `x`, but a converted layer can move or merge its axes."""
        own, (output, *others) = list(map(atoms, self.spans["x"])), self.translated[0].outputs
        spans = list(map(atoms, output.spans))
        groups = [[own.index(d) for a in span for d in own if d[:1] == [a]] for span in spans]
        is_whole = spans == [atoms(*(own[at] for at in group)) for group in groups]
        has_all = len(atoms(*spans)) == len(atoms(*own))
        is_needed = self.modes[0] is None and spans != own and not others
        return groups if is_needed and is_whole and has_all else ()

    def _checked(self, used: dict[str, Spans], read: set[str], run: Sequence[OpenAxis]) -> Imported:
        names = layout.named_axes([*used.values(), *self.spans.values()], run, self.order)
        checks, bodies = (
            Checks(self.example, self.spans, run, self._regrouping()),
            self._bodies(names),
        )
        dtypes = checks.result_dtypes(self.modes[0], list(used), bodies[0].requirements, names)
        for at, body in enumerate(bodies):
            pairs = zip(dtypes, body.forms, strict=False)
            forms = tuple(ResultForm(*own, form.keepdims) for own, form in pairs)
            bodies[at] = body._replace(forms=forms)
        options = {name: self.example.floats[name].value for name in self.floats if name in read}
        options |= {names[axis]: axis.length for axis in layout.given_sizes(list(used.values()))}
        inputs = [self._declared(name, spans, names) for name, spans in used.items()]
        rule = rule_from_source(rule_source(NAME, inputs, options, list(dict.fromkeys(bodies))))
        for at, (mode, body) in enumerate(zip(self.modes, bodies, strict=True)):
            checks.compare(rule, mode, self.counter, body.requirements, names)
            # A converted layer, which has no mode, is imported anew for a length of 1.
            lone = (
                [] if mode is None else checks.unlike_at_one(rule, mode, body.requirements, names)
            )
            if not set(lone).isdisjoint(run):
                raise Untraceable("it branches on a length of 1")
            longer = (apply("gt", size([names[axis]]), 1) for axis in lone)
            bodies[at] = body._replace(requirements=(*body.requirements, *longer))
        rule = rule_from_source(rule_source(NAME, inputs, options, list(dict.fromkeys(bodies))))
        return Imported(rule, self.counter, checks)

    def _declared(self, name: str, spans: Spans, names: Mapping[OpenAxis, str]) -> Input:
        slot, start = self.example.tensors[name], None
        if slot.role in ("param", "state"):
            if not slot.value.is_floating_point():
                raise Untraceable(f"it computes with {slot.place}, which holds integers")
            is_zero = not slot.value.is_meta and not slot.value.any()
            start = float(bool(_SCALES.search(name)) and not is_zero)
        return Input(name, slot.role, layout.pattern_for(spans, names), start)

    def _bodies(self, names: Mapping[OpenAxis, str]) -> list[RuleBody]:
        try:
            return [
                self._body(*pair, names)
                for pair in zip(self.captured, self.translated, strict=True)
            ]
        except KeyError:
            raise Untraceable("it makes an axis that none of its inputs has") from None

    def _body(
        self, captured: Captured, found: Translated, names: Mapping[OpenAxis, str]
    ) -> RuleBody:
        made: dict[Deferred, Node] = {}
        outputs = tuple(node_of(each.term, names, made) for each in found.outputs)
        updates = {self.order[at]: node_of(term, names, made) for at, term in found.updates.items()}
        for name in list(updates):
            slot = self.example.tensors.get(name)
            if slot is None or slot.role != "state":
                raise Untraceable(f"it overwrites {name}")
            if updates[name] is node_of(self._input(name).term, names, made):
                del updates[name]
            elif not slot.value.is_floating_point() and updates[name] is input_node(name) + 1:
                self.counter = name
                del updates[name]
        first = self.spans["x"]
        forms = tuple(
            ResultForm(
                keepdims=len(each.spans) == len(first)
                and set(atoms(*each.spans)) < set(atoms(*first))
            )
            for each in found.outputs
        )
        symbols = {
            length.node._expr: span
            for name, node in zip(
                self.spans, captured.graph.find_nodes(op="placeholder"), strict=False
            )
            for length, span in zip(node.meta["val"].shape, self.spans[name], strict=True)
            if isinstance(length, torch.SymInt)
        }
        required = layout.requirements(captured.guards, symbols, names)
        return RuleBody(outputs, forms, tuple(updates.items()), tuple(required))
