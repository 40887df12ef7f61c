"""What a report says about each gradient: the mistake, the right formula, the identities used."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

import numpy as np

from bngraph.autodiff.formulas import assignments, definition
from bngraph.autodiff.naming import Namer
from bngraph.autodiff.reverse import vjp
from bngraph.checker.axes import signed_terms
from bngraph.checker.diagnosis import lookalikes
from bngraph.checker.diagnosis.basis import Basis, TooLargeError
from bngraph.checker.diagnosis.comparison import differences
from bngraph.checker.proof import Proof, conditions_of, untied
from bngraph.checker.samples import Recipe, usual_sizes
from bngraph.checker.trials import Tester, Trial
from bngraph.graph.evaluation import Array
from bngraph.graph.node import ONE, ZERO, Node, substitute, walk
from bngraph.prover import Prover

_SIDE_BUDGET = 20_000


class Explanation:
    """Works from one more run, at a large eps, where every part of a formula shows."""

    def __init__(self, tester: Tester, proof: Proof, first: Trial) -> None:
        self.reference, self.proof = tester.candidate.reference, proof
        probe = tester.attempt(usual_sizes(self.reference), Recipe(seed=7, vary_floats=True))
        finite = probe and all(np.isfinite(each).all() for each in probe.expected.values())
        self.probe = probe if probe and finite else first
        self._prover = Prover(positive=self.reference.positive, budget=_SIDE_BUDGET)

    @cached_property
    def _basis(self) -> Basis:
        if self.reference.untraced:
            raise TooLargeError
        return Basis(self.probe.sample)

    def _graph(self, of: str) -> Node | None:
        """The function's own graph, if it gives what the real function gave."""
        node = self.proof.traced.gradients[of] if self.proof.traced else None
        return node if node and self._gives(node, of, 0.05) else None

    def _gives(self, node: Node, of: str, closeness: float | None = None) -> bool:
        actual: Array = self.probe.run.gradients[of]
        value = self.probe.sample.evaluate([node])[0]
        return lookalikes.matches(actual, value, *filter(None, [closeness]))

    def mistake(self, of: str, failing: Trial) -> str:
        with suppress(TooLargeError):
            if found := next(filter(None, self._mistakes(of)), None):
                return found
        parts = [symptom(of, failing)]
        if (stop := self.proof.stop) and self.probe.fails(of):
            parts.insert(
                0 if stop.suspect else 1,
                str(stop) if stop.suspect else f"tracing stopped at {stop}",
            )
        written = ", ".join(failing.run.overwritten)
        return "; ".join(parts + [f"it overwrites its input {written}"] * bool(written))

    def _mistakes(self, of: str) -> Iterator[str]:
        probe, graph = self.probe, self._graph(of)
        if of in probe.run.absent:
            yield f"the gradient is missing: the function returns None for d{of}"
        if graph:
            yield self._overwritten(graph, of)
        if not probe.differs(of):
            yield self._ties(graph, of) if graph else ""
            yield self.term_by_term(of)
            return
        if not self.reference.untraced:
            others = lookalikes.other_formulas(probe.sample, of)
            known = next((text for text, node in others if self._gives(node, of)), "")
            yield known
        yield self.term_by_term(of)
        basis = self._basis
        yield next((t for t, n in lookalikes.other_statistics(basis, of) if self._gives(n, of)), "")
        if (fit := lookalikes.fitted(basis, probe.run.gradients[of], of)) is not None:
            yield "\n".join(differences(basis, fit, of, {}))

    def term_by_term(self, of: str) -> str:
        graph, traced = self._graph(of), self.proof.traced
        with suppress(TooLargeError):
            if graph and traced and not self._basis.coincide(graph, self.reference.gradients[of]):
                found = differences(self._basis, self._basis(graph), of, traced.session.sites)
                return "\n".join(found)
        return ""

    def _overwritten(self, graph: Node, of: str) -> str:
        """Whether the result would be right, had it read an input from before a write to it."""
        assert self.proof.traced is not None
        for write in reversed(self.proof.traced.session.overwrites):
            earliest = next(w for w in self.proof.traced.session.overwrites if w.name == write.name)
            restored = substitute([graph], {write.after: earliest.before})[0]
            if restored is not graph and self._prover.equal(restored, self.reference.gradients[of]):
                return (
                    f"an input is overwritten: {write.name} is changed in place, through an alias "
                    f"or directly, in {earliest.site}, and d{of} reads it afterwards"
                )
        return ""

    def _ties(self, graph: Node, of: str) -> str:
        right = self.reference.gradients[of]
        apart = untied(walk([right]), self.reference)
        prover = Prover(positive=self.reference.positive, ties=False, budget=_SIDE_BUDGET)
        if not apart or not prover.equal(graph, right):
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
        namer = Namer(reference.labels, set(reference.values))
        results = {f"d{of}": reference.gradients[of]}
        labels = namer.name_shared((), results)
        return "\n".join(
            f"{name} = {definition(node, labels, reference.axes)}"
            for name, node in assignments(results, labels, reference.labels)
        )

    def identities(self, of: str) -> list[str]:
        """The facts about the forward that let a right formula look unlike the chain rule's."""
        found: list[str] = []
        with suppress(TooLargeError):
            found += self._vanishing_sums(of)
            found += self._zero_terms(of)
        return list(dict.fromkeys(found))

    def _vanishing_sums(self, of: str) -> Iterator[str]:
        reference, basis = self.reference, Basis(self.probe.sample)
        basis.vanishing.clear()
        basis(reference.gradients[of])
        paths = [f"the path from {a} through {b}" for a, b in self._dead_paths()]
        consequence = f": the term for {' and '.join(paths)} is zero, and may be left out"
        for total in basis.vanishing:
            if self._prover.is_zero(total):
                yield f"{reference.show(total)} = 0{consequence * bool(paths)}"

    def _dead_paths(self) -> Iterator[tuple[str, str]]:
        """Pairs of statistics of which the second reads the first, yet has no slope by it."""
        labels = self.reference.labels
        statistics = [
            node
            for node in self.reference.forward
            if node in labels and any(arg.is_reduction for arg in (node, *node.args))
        ]
        for later in statistics:
            for earlier in (node for node in walk(later.args) if node in statistics):
                slope = vjp([(later, ONE)], [earlier])[0]
                if self._basis.coincide(slope, ZERO) and self._prover.is_zero(slope):
                    yield labels[earlier], labels[later]

    def _zero_terms(self, of: str) -> Iterator[str]:
        traced = self.proof.traced
        assert traced is not None
        additions = (node for node in walk([traced.gradients[of]]) if node.op in ("add", "sub"))
        for term in dict.fromkeys(term for node in additions for _, term in signed_terms(node)):
            site = traced.session.sites.get(term)
            if site and self._basis.coincide(term, ZERO) and self._prover.is_zero(term):
                name = traced.session.names.get(term)
                yield f"{f'`{name}`' if name else 'a term'} = 0, in {site}"


def symptom(of: str, failing: Trial) -> str:
    where = f" where {failing.condition}" if failing.condition else ""
    if not failing.differs(of):
        return f"it is NaN or infinite{where}, at shape {failing.sample.shape}"
    error = np.nanmax(np.abs(failing.run.gradients[of] - failing.expected[of]))
    return f"it is off by as much as {error:.3g}{where}, at shape {failing.sample.shape}"
