"""Which cases and peers a run takes, where the user has not said."""

from collections.abc import Mapping, Sequence
from typing import Any

from bngraph.bench.cases import SUITES, Case, default_shape, suite_cases
from bngraph.bench.records import PEERS
from bngraph.errors import OptionError
from bngraph.graph.definition import Rule
from bngraph.schedule.arrays import FLOATS

_CARD_DTYPES = ("float16", "bfloat16", "float32")


class CaseSelection:
    def __init__(self, on_card: bool, quick: bool, dtypes: Sequence[str]) -> None:
        self.on_card, self.quick = on_card, quick
        self.given_dtypes = _chosen("--dtype", dtypes, FLOATS)

    def dtypes(self, several: bool) -> tuple[str, ...]:
        usual = _CARD_DTYPES if self.on_card else ("float32",)
        return self.given_dtypes or (usual if several and not self.quick else usual[:1])

    def rule_cases(
        self, rule: Rule, shapes: Sequence[tuple[int, ...]], options: Mapping[str, Any]
    ) -> list[Case]:
        shapes = shapes or [default_shape(rule, options, self.on_card)]
        dtypes = self.dtypes(several=False)
        return [Case(rule, shape, dtype, options) for dtype in dtypes for shape in shapes]

    def suite_cases(self, suites: Sequence[str], layout: str | None) -> list[Case]:
        usual = ("resnet50", "shapes") if self.on_card else ("cpu",)
        dtypes = self.dtypes(several=True)
        cases = [
            case
            for suite in _chosen("--suite", suites, SUITES)
            or (("resnet50",) if self.quick else usual)
            for case in suite_cases(
                suite, self.given_dtypes if suite == "cpu" else dtypes, self.on_card
            )
        ]
        kept = [case for case in cases if layout is None or case.layout == layout.upper()]
        if not kept:
            layouts = ", ".join(dict.fromkeys(case.layout for case in cases if case.layout))
            raise OptionError(f"no case of these suites has layout {layout}: choose from {layouts}")
        return kept

    def peers(self, asked: Sequence[str], of_one_rule: bool) -> tuple[str, ...]:
        if asked:
            return _chosen("--peer", asked, PEERS)
        if self.quick:
            return ("cudnn", "aten", "eager") if of_one_rule else ("cudnn", "aten")
        # On a CPU's suites, `eager` would take most of the run to come last.
        return tuple(peer for peer in PEERS if peer != "eager" or of_one_rule or self.on_card)


def _chosen(flag: str, given: Sequence[str], known: Sequence[str]) -> tuple[str, ...]:
    names = [name.strip().lower() for each in given for name in each.split(",")]
    for name in names:
        if name not in (*known, "all"):
            raise OptionError(f"{flag} takes {', '.join(known)} or all, not {name!r}")
    return tuple(known) if "all" in names else tuple(dict.fromkeys(names))
