"""One rank's view of a rule whose axis is sharded: sizes over that axis are global."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import lru_cache

from bngraph.errors import ShapeError
from bngraph.graph.definition import Options
from bngraph.graph.evaluation import evaluate
from bngraph.graph.node import Node, apply, size, walk
from bngraph.graph.patterns import Pattern
from bngraph.graph.recording import Requirement
from bngraph.graph.selection import conjunction
from bngraph.graph.trace import Trace
from bngraph.schedule.arrays import Call, Form
from bngraph.schedule.passes import Passes
from bngraph.schedule.program import Program
from bngraph.schedule.setting import Setting
from bngraph.schedule.sharding import ShardedCall, shard, spans


def _global_requirements(trace: Trace, axis: str) -> list[Requirement]:
    return [
        requirement
        for requirement in trace.requirements
        if any(spans(node, axis) for node in walk([requirement.condition]))
    ]


class _ShardedPasses(Passes):
    """Its programs do not depend on the shard's own length, so all ranks meet in each exchange."""

    def __init__(self, trace: Trace, absent: frozenset[str], axis: str) -> None:
        super().__init__(trace, absent)
        # Only the device knows a global size, so it is the device that holds an update back.
        required = [each.condition for each in _global_requirements(trace, axis)]
        for name, update in self.updates.items():
            counts = dict.fromkeys(size(n.attr) for n in walk([update]) if n.is_reduction)
            allowed = conjunction([*required, *(apply("gt", count, 0) for count in counts)])
            self.updates[name] = apply("where", allowed, update, trace.inputs[name])
        for node in walk(self.gradients.values(), stop=set(self.saved.values())):
            if node.op == "size" and spans(node, axis) and node not in self.saved.values():
                self.saved[self._claim("count")] = node

    def _forward(self, updated: frozenset[str], saving: bool) -> Program:
        return super()._forward(frozenset(self.updates), saving)

    def _backward(
        self, wrt: tuple[str, ...], added: Collection[str], silent: Collection[str]
    ) -> Program:
        return super()._backward(wrt, added, ())


_passes_of = lru_cache(maxsize=256)(_ShardedPasses)


class ShardedSetting(Setting):
    """`forward` and `backward` give calls on the whole batch, for `split` to take apart.

    A backward needs every cotangent, as zeros if need be.
    """

    def __init__(
        self,
        trace: Trace,
        options: Options,
        forms: Mapping[str, Form],
        axis: str,
        checked: bool = True,
    ) -> None:
        super().__init__(trace, options, forms, checked=False)
        self.axis = axis
        self.passes = _passes_of(trace, frozenset(trace.inputs.keys() - forms.keys()), axis)
        self.patterns = dict.fromkeys(self.passes.saved, Pattern(())) | self.patterns
        self.required = _global_requirements(trace, axis)
        if checked:
            local = tuple(each for each in trace.requirements if each not in self.required)
            replace(self.binding, trace=replace(trace, requirements=local)).check_requirements()

    def split(self, call: Call, ranks: int, *, backward: bool) -> ShardedCall:
        if backward:
            return shard(call, self.axis, ranks, cotangents=self.trace.cotangents.values())
        return shard(call, self.axis, ranks, conditions=[each.condition for each in self.required])

    def check_counts(self, counts: Mapping[Node, float]) -> None:
        """The rule's `require`, for a caller that can read the global sizes without waiting."""
        for requirement in self.required:
            if not evaluate([requirement.condition], counts, self.binding.sizes)[0].all():
                raise ShapeError(f"{self.trace.name}: {requirement.message}, over all ranks")
