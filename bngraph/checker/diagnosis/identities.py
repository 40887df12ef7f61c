"""The facts about a forward that let a right formula look unlike the chain rule's."""

from collections.abc import Iterator

from bngraph.autodiff.reverse import vjp
from bngraph.checker.diagnosis.basis import TermBasis
from bngraph.checker.reference import Sample
from bngraph.frontends.axes import signed_terms
from bngraph.frontends.traces import Traced
from bngraph.graph.node import ONE, ZERO, Node, walk
from bngraph.prover import Prover


def identities(probe: Sample, traced: Traced, of: str, prover: Prover) -> Iterator[str]:
    """A sample suggests each of them, and it is given only once it is proved."""
    reference, basis = probe.reference, TermBasis(probe)

    def is_zero(node: Node) -> bool:
        return basis.coincide(node, ZERO) and prover.is_zero(node)

    basis.identities.clear()
    basis(reference.gradients[of])
    dead = [
        f"from {reference.labels[earlier]} through {reference.labels[later]}"
        for later in reference.statistics
        for earlier in walk(later.args)
        if earlier in reference.statistics and is_zero(vjp([(later, ONE)], [earlier])[0])
    ]
    for total, value in basis.identities.items():
        if prover.equal(total, value):
            omitted = (
                f": the term for the path {path} is zero, and may be left out" for path in dead
            )
            consequence = next(omitted, "") if value is ZERO else ""
            yield f"{reference.show(total)} = {reference.show(value)}{consequence}"
    additions = (node for node in walk([traced.gradients[of]]) if node.op in ("add", "sub"))
    for term in dict.fromkeys(term for node in additions for _, term in signed_terms(node)):
        site, name = traced.sites.get(term), traced.names.get(term)
        if site and is_zero(term):
            yield f"{f'`{name}`' if name else 'a term'} = 0, in {site}"
