"""A rule with its options fixed, under a name that operators and compiled graphs can carry."""

import hashlib
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

from bngraph.graph.definition import Rule
from bngraph.graph.node import walk
from bngraph.graph.trace import Trace
from bngraph.schedule.arrays import Form
from bngraph.schedule.setting import Setting
from bngraph.schedule.sharding import spans
from bngraph.schedule.sharding_setting import ShardedSetting
from bngraph.schedule.thrift import Thrift

MODES: dict[str, "Mode"] = {}


class Mode:
    """Its arguments are the rule's inputs and then its floats, in the order of `names`.

    Each call gives the lengths of `open_axis`. A call with a process group shards `batch_axis`.
    """

    def __init__(
        self, rule: Rule, given: Mapping[str, Any], open_axis: str | None, batch_axis: str | None
    ) -> None:
        self.rule, self.given = rule, dict(given)
        self.open_axis, self.batch_axis = open_axis, batch_axis
        self.options = rule.options(given)
        self.trace = trace = rule.trace(given)
        self.names = (*trace.inputs, *trace.floats)
        roles = [each.role for each in trace.signature.inputs.values()]
        self.state_slots = tuple(slot for slot, role in enumerate(roles) if role == "state")
        read = set(walk(trace.outputs.values()))
        self.reads_what_it_updates = any(trace.inputs[name] in read for name in trace.updates)
        roots = [*trace.nodes, *(each.condition for each in trace.requirements)]
        self.needs_other_ranks = any(spans(node, batch_axis or "") for node in walk(roots))
        self.key = f"{rule.name}_{_digest(trace, self.options, open_axis, batch_axis)}"
        self.prepared: dict[Any, Any] = {}
        # By their first tensor's shape, the calls that came more than once.
        self.recent: dict[Any, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return mode_of, (self.rule, self.given, self.open_axis, self.batch_axis)

    def setting(
        self,
        forms: Mapping[str, Form],
        lengths: Sequence[int],
        sharded: bool,
        thrift: Thrift | None = None,
    ) -> Setting:
        """With symbolic shapes, the rule's requirements are left to the call that runs."""
        options = self.options
        if self.open_axis:
            given = map(_as_length, lengths)
            options = replace(options, sizes={**options.sizes, self.open_axis: tuple(given)})
        inputs = {name: form for name, form in forms.items() if name in self.trace.inputs}
        shapes = (*options.sizes.values(), *(form.shape for form in inputs.values()))
        checked = all(isinstance(length, int) for shape in shapes for length in shape)
        if sharded and self.batch_axis:
            return ShardedSetting(self.trace, options, inputs, self.batch_axis, checked=checked)
        return Setting(self.trace, options, inputs, checked=checked, thrift=thrift)


def _as_length(length: Any) -> Any:
    """NumPy's integers become Python's; a symbolic one stays so."""
    return length if isinstance(length, torch.SymInt) else operator.index(length)


def mode_of(
    rule: Rule,
    given: Mapping[str, Any],
    open_axis: str | None = None,
    batch_axis: str | None = None,
) -> Mode:
    mode = Mode(rule, given, open_axis, batch_axis)
    return MODES.setdefault(mode.key, mode)


def _digest(trace: Trace, *options: object) -> str:
    """The same in every process, and new when the rule is edited: compilers cache by it."""
    conditions = [each.condition for each in trace.requirements]
    roots = [*trace.outputs.values(), *trace.updates.values(), *conditions]
    numbers = {node: number for number, node in enumerate(walk(roots))}
    graph = [(repr(node), [numbers[arg] for arg in node.args]) for node in numbers]
    ends = [numbers[root] for root in roots], list(trace.updates), trace.returns_tuple, trace.forms
    text = repr((graph, ends, trace.signature, options, _compiler_digest()))
    return hashlib.sha256(text.encode()).hexdigest()[:12]


@cache
def _compiler_digest() -> str:
    """PyTorch keeps compiled graphs on disk, and another bngraph may save other values in them."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
