"""Random graphs that the prover calls equal must agree wherever both are defined."""

import random
from collections import defaultdict

import numpy as np
import pytest

from bngraph.graph.evaluation import apply_numpy, leaf_value, reduce_numpy
from bngraph.graph.node import apply, const, input_node, max_over, size, sum_over, walk
from bngraph.graph.primitives import PRIMITIVES
from bngraph.prover import Prover

INPUTS = [input_node("a", "nc"), input_node("b", "c"), input_node("m", "n", boolean=True)]
LEAVES = [*INPUTS, *INPUTS, const(0), const(1), const(2), const(-1), size("n")]
OPERATIONS = [*PRIMITIVES, "sum", "sum", "max", "mul", "mul", "div", "sub", "where", "sqrt"]


def random_graphs(rng, count):
    pool = list(LEAVES)
    while len(pool) < count:
        op = rng.choice(OPERATIONS)
        args = [rng.choice(pool[: rng.choice([len(LEAVES), 60, count])]) for _ in range(3)]
        if op in ("sum", "max"):
            node = (sum_over if op == "sum" else max_over)(args[0], rng.choice(["n", "c", "nc"]))
        else:
            if op == "pow":
                args[1] = const(rng.choice([2, 3, -1, -2, 0.5, -0.5, 1.5]))
            for position in range({"where": 1, "not": 1, "and": 2, "or": 2}.get(op, 0)):
                if not args[position].boolean:
                    args[position] = apply(rng.choice(["gt", "ne"]), args[position], 0)
            node = apply(op, *args[: PRIMITIVES[op].arity])
        if node not in pool and len(walk([node])) < 14:
            pool.append(node)
    return pool


def values_of(nodes, seed):
    """Each node at many points: NaN where it is undefined or rounding may have chosen a branch."""
    rng, sizes, points = np.random.default_rng(seed), {"n": 2, "c": 3}, 150
    known = {}
    with np.errstate(all="ignore"):
        for node in walk(nodes):
            args = [known[arg] for arg in node.args]
            if node.op == "input":
                shape = [points] + [sizes[axis] if axis in node.axes else 1 for axis in sizes]
                value = (
                    rng.integers(0, 2, shape) if node.boolean else rng.integers(-4, 5, shape) / 2
                )
            elif node.is_reduction:
                value = reduce_numpy(node.op, args[0], tuple(1 + "nc".index(a) for a in node.attr))
            elif args:
                value = apply_numpy(node.op, args)
                for arg in args[:1] if node.op == "where" else args:
                    value = np.where(np.isnan(arg), np.nan, value)
                if node.boolean and len(args) == 2:
                    gap = abs(args[0] - args[1])
                    value = np.where((gap > 0) & (gap < 1e-9), np.nan, value)
            else:
                value = np.full((1, 1, 1), leaf_value(node, sizes))
            value = np.asarray(value, float)
            usable = (value == 0) | ((abs(value) > 1e-6) & (abs(value) < 1e6))
            if node.op in ("tanh", "erf", "sigmoid", "exp"):
                usable &= abs(args[0]) < 3
            known[node] = np.where(usable, value, np.nan)
    return known


def check_pool(seed):
    pool = random_graphs(random.Random(seed), 500)
    values, prover = values_of(pool, seed), Prover(budget=3000)
    # Graphs that agree at one point are the likeliest to be mistaken for each other.
    groups = defaultdict(list)
    for node in pool:
        for point in (0, -1):
            groups[point, f"{values[node][point, 0, 0]:.5f}"].append(node)
    proved = 0
    for group in groups.values():
        for position, left in enumerate(group):
            for right in group[max(position - 12, 0) : position]:
                if prover.equal(left, right):
                    proved += 1
                    gap = abs(values[left] - values[right]) / (1 + abs(values[left]))
                    assert not (gap > 1e-6).any(), (walk([left]), walk([right]))
    return proved


@pytest.mark.sample(4)
@pytest.mark.parametrize("seed", range(30))
def test_proved_pairs_agree(seed):
    assert check_pool(seed) > 50
