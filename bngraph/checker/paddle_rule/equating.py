"""Proves one recorded result equal to the derived gradient, where the call's path is taken."""

from collections.abc import Sequence
from dataclasses import replace

from bngraph.checker.hazards import hazards
from bngraph.checker.paddle_rule.cases import PaddleCase
from bngraph.checker.paddle_rule.scalars import CallPath
from bngraph.checker.paddle_rule.settings import UNSET, CallSetting
from bngraph.checker.proof import OPEN, Proof, prove_path
from bngraph.frontends.axes import Dims, Value, split_axes
from bngraph.frontends.traces import Traced
from bngraph.graph.node import Node, apply, const, input_node, substitute, walk
from bngraph.graph.selection import conjunction


def tests_passed(case: PaddleCase, path: CallPath) -> list[Node]:
    """What is known of the floats on this path. Other calls cover where it does not hold."""
    tests = []
    for theirs, node in case.setting.floats.items():
        value, bounds = case.number(theirs), path.bounds.get(node.attr, ())
        for bound in (each for name, each in path.floats if name == node.attr):
            sides = (node, const(bound))[:: -1 if bound in bounds and value < bound else 1]
            tests.append(apply("gt" if bound in bounds else "ne", *sides))
    return tests


def prove_recorded(
    setting: CallSetting, name: str, got: Value, dims: Dims, is_lost: bool, taken: Sequence[Node]
) -> Proof:
    if got.dims != dims:
        return Proof(obstacles={name: "the result has other axes than the input"})
    if input_node(UNSET) in walk([got.node]):
        return Proof(obstacles={name: "it reads a tensor whose data Paddle does not keep"})
    reference, traced = setting.reference, Traced({name: got.node}, pinned=setting.pinned)
    if is_lost:
        return Proof(traced, obstacles={name: OPEN})

    def attempt(node: Node) -> Proof:
        return replace(
            prove_path(reference, replace(traced, gradients={name: node})), traced=traced
        )

    ones = {axis: () for axis, length in setting.pinned.items() if length == 1}
    want = split_axes([reference.gradients[name]], ones)[reference.gradients[name]]
    proof = attempt(got.node)
    if taken and (proof.obstacles or proof.conditions[name]):
        narrower = attempt(apply("where", conjunction(taken), got.node, want))
        proof = proof if narrower.obstacles else narrower
    if zeros := _unguarded_zeros(got.node, want):
        if proof.obstacles:
            proof = attempt(got.node + (want - substitute([want], zeros)[0]))
        inputs = [e.args[0] for e in zeros if apply("ne", *e.args) not in taken]
        free = (each for each in inputs if each.attr not in reference.fixed_floats)
        proof.require(name, (f"{each.attr} != 0" for each in free))
    return proof


def _unguarded_zeros(got: Node, want: Node) -> dict[Node, Node]:
    """The tests that keep a power's slopes defined at 0, if `got` does without such tests."""
    nodes = walk([got])
    bases = {e.args[0] for e in nodes if e.op == "pow" and e.args[1].op != "const"}
    if not bases or all(e.gates for e in hazards([got], all_paths=True) if e.value in bases):
        return {}
    return {
        node: const(node.op == "ne")
        for node in walk([want])
        if node.op in ("eq", "ne") and node.args[0].op == "input" and node.args[1].is_const(0)
    }
