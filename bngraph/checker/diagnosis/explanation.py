"""What a report says about each gradient: the mistake, the right formula, the identities used."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

import numpy as np

from bngraph.autodiff.naming import FormulaNamer
from bngraph.checker.diagnosis import lookalikes
from bngraph.checker.diagnosis.basis import TermBasis, TooLargeError
from bngraph.checker.diagnosis.comparison import differences
from bngraph.checker.diagnosis.identities import identities
from bngraph.checker.proof import Proof, conditions_of
from bngraph.checker.samples import Recipe, usual_sizes
from bngraph.checker.ties import without_ties
from bngraph.checker.trials import Tester, Trial
from bngraph.frontends.traces import Traced
from bngraph.graph.formulas import assignments, definition
from bngraph.graph.node import Node, substitute, walk
from bngraph.prover import Prover

_SIDE_BUDGET = 20_000


class Explanation:
    """Works from one more run, at a large eps, where every part of a formula shows."""

    def __init__(self, tester: Tester, proof: Proof, first: Trial) -> None:
        self.reference, self.proof = tester.candidate.reference, proof
        self._prover = Prover(positive=self.reference.positive, budget=_SIDE_BUDGET)
        recipe = Recipe(seed=7, vary_floats=True)
        probes = (tester.attempt(usual_sizes(self.reference, shift), recipe) for shift in (0, 1))
        finite = [p for p in probes if p and all(np.isfinite(e).all() for e in p.expected.values())]
        self.probe = max(finite or [first], key=lambda probe: sum(map(probe.differs, probe.excess)))

    @cached_property
    def _basis(self) -> TermBasis:
        if self.reference.untraced:
            raise TooLargeError
        return TermBasis(self.probe.sample)

    def _gives(self, node: Node, of: str, closeness: float = lookalikes.CLOSE) -> bool:
        value = self.probe.sample.evaluate([node])[0]
        return lookalikes.matches(self.probe.run.gradients[of], value, closeness)

    def mistake(self, of: str, failing: Trial) -> str:
        with suppress(TooLargeError):
            if found := next(filter(None, self._mistakes(of, failing)), None):
                return found
        parts = [symptom(of, failing)]
        if (stop := self.proof.stop) and self.probe.fails(of):
            parts = [str(stop), *parts] if stop.suspect else [*parts, f"tracing stopped: {stop}"]
        written = ", ".join(failing.run.overwritten)
        return "; ".join(parts + [f"it overwrites its input {written}"] * bool(written))

    def _mistakes(self, of: str, failing: Trial) -> Iterator[str]:
        """From the most telling kind of explanation to the least. Empty ones do not apply."""
        probe, traced = self.probe, self.proof.traced
        if of in failing.run.absent:
            where = f" where {failing.condition}" * bool(failing.condition)
            yield f"the gradient is missing: the function returns None for d{of}{where}"
        for branch in self.proof.branches:
            if branch.condition == failing.condition and not probe.fails(of):
                found = self.term_by_term(of, branch.traced)
                yield found and f"where {branch.condition}: {found}"
        # A trace that does not give what the real function gave would explain something else.
        faithful = traced if traced and self._gives(traced.gradients[of], of, 0.05) else None
        if faithful:
            yield self._overwritten(faithful, of)
            yield self._ties(faithful.gradients[of], of)
        if probe.differs(of) and not self.reference.untraced:
            others = lookalikes.other_formulas(probe.sample, of)
            yield next((text for text, node in others if self._gives(node, of)), "")
        yield self.term_by_term(of, faithful)
        if probe.differs(of) and not (self.proof.stop and self.proof.stop.suspect):
            others = lookalikes.other_statistics(self._basis, of)
            yield next((text for text, node in others if self._gives(node, of)), "")
            if (fit := lookalikes.fitted(self._basis, probe.run.gradients[of], of)) is not None:
                yield differences(self._basis, fit, of, {})

    def term_by_term(self, of: str, traced: Traced | None) -> str:
        with suppress(TooLargeError):
            graph = traced.gradients[of] if traced else None
            if traced and graph and not self._basis.coincide(graph, self.reference.gradients[of]):
                found = differences(self._basis, self._basis(graph), of, traced.sites)
                operand = "\n" in found and lookalikes.wrong_operand(self._basis, graph, of)
                return f"{operand}\n{found}" if operand else found
        return ""

    def _overwritten(self, traced: Traced, of: str) -> str:
        """Whether the result would be right, had it read an input from before a write to it."""
        graph, writes = traced.gradients[of], traced.overwrites
        for write in reversed(writes[:20]):
            earliest = next(each for each in writes if each.name == write.name)
            restored = substitute([graph], {write.after: earliest.before})[0]
            if restored is not graph and self._prover.equal(restored, self.reference.gradients[of]):
                return (
                    f"an input is overwritten: {write.name} is changed in place, through an alias "
                    f"or directly, in {earliest.site}, and d{of} reads it afterwards"
                )
        return ""

    def _ties(self, graph: Node, of: str) -> str:
        right = self.reference.gradients[of]
        apart = without_ties(walk([right]), self.reference, {})[1]
        prover = Prover(positive=self.reference.positive, ties=False, budget=_SIDE_BUDGET)
        if not apart or self.probe.fails(of) or not prover.equal(graph, right):
            return ""
        return (
            f"wrong at a tie: it is right only where {' and '.join(dict.fromkeys(apart))}; at the "
            "kink the rule takes PyTorch's derivative, so look for >= in place of >"
        )

    def right_formula(self, of: str) -> str:
        reference = self.reference
        if reference.untraced:
            return ""
        with suppress(TooLargeError):
            short = self._basis.factored(self._basis(reference.gradients[of]))
            # The basis rests on a sample, so its formula is shown only once it is proved.
            if (conditions := conditions_of(short, of, reference)) is not None:
                provided = f"  # provided that {' and '.join(conditions)}" * bool(conditions)
                return f"d{of} = {reference.show(short)}{provided}"
        results = {f"d{of}": reference.gradients[of]}
        labels = FormulaNamer(reference.labels, reference.values).name_shared((), results)
        return "\n".join(
            f"{name} = {definition(node, labels, reference.axes)}"
            for name, node in assignments(results, labels, reference.labels)
        )

    def identities(self, of: str) -> list[str]:
        with suppress(TooLargeError):
            if traced := self.proof.traced:
                return list(dict.fromkeys(identities(self.probe.sample, traced, of, self._prover)))
        return []


def symptom(of: str, failing: Trial) -> str:
    where = f" where {failing.condition}" if failing.condition else ""
    if not failing.differs(of):
        return f"it is NaN or infinite{where}, at shape {failing.sample.shape}"
    error = np.nanmax(np.abs(failing.run.gradients[of] - failing.expected[of]))
    return f"it is off by as much as {error:.3g}{where}, at shape {failing.sample.shape}"
