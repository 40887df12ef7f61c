"""Groups the settings of a rule's switches by the graph that they give."""

from collections.abc import Container, Mapping, Sequence

from bngraph.errors import RuleError
from bngraph.graph.definition import Rule
from bngraph.graph.signature import Switches
from bngraph.graph.trace import Trace
from bngraph.support.clauses import shortest_clauses


def distinct_modes(
    rule: Rule, settings: Sequence[Switches], sizes: Mapping[str, int] | None = None
) -> list[tuple[Trace, tuple[Switches, ...]]]:
    groups: dict[object, list[Trace]] = {}
    for setting in settings:
        try:
            trace = rule.trace({**(sizes or {}), **setting})
        except RuleError as error:
            if len(settings) == 1:
                raise
            raise RuleError(f"{error} (with {_text(setting)})") from error
        graph = (*trace.outputs.values(), frozenset(trace.updates.items()), trace.requirements)
        groups.setdefault(graph, []).append(trace)
    return [(alike[0], tuple(trace.switches for trace in alike)) for alike in groups.values()]


def conditions(
    group: Sequence[Switches], every: Sequence[Switches], kept: Container[str] = ()
) -> list[str]:
    """Alternatives that pick `group` out of `every`, without the switches that do not matter."""
    rivals = [set(setting.items()) for setting in every if setting not in group]
    named = [item for setting in group for item in setting.items() if item[0] in kept]
    cases = [dict(c) for c in shortest_clauses((list(s.items()) for s in group), rivals, named)]
    return [_text(case) if len(cases) == 1 else f"({_text(case)})" for case in cases]


def _text(setting: Switches) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in setting.items())
