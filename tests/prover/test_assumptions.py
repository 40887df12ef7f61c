from bngraph.graph.node import apply, input_node, size, sum_over
from bngraph.prover import Prover

x, mask = input_node("x", "n"), input_node("mask", "n", boolean=True)


def test_comparisons_that_differ_only_at_a_tie_are_equal_without_ties():
    above, at_least = apply("gt", x, 0), apply("ge", x, 0)
    assert not Prover().equal(above, at_least)
    assert Prover(ties=False).equal(above, at_least)
    assert not Prover(ties=False).equal(above, apply("gt", x, 1))


def test_a_guarded_divisor_cancels_only_if_it_is_positive():
    count = sum_over(mask, "n")
    total = sum_over(apply("where", mask, 1 / count, 0), "n")
    assert not Prover().equal(total, count**0)
    assert Prover(positive=[count]).equal(total, count**0)


def test_a_count_less_one_is_not_negative():
    for less, expected in ((1, True), (2, False)):
        count = size("n") - less
        assert Prover().equal(apply("abs", count), count) is expected


def test_a_given_length_is_a_number_also_inside_sums():
    left, right = sum_over(x + 1, "n"), sum_over(x, "n") + 3
    assert not Prover().equal(left, right)
    assert Prover(lengths={"n": 3}).equal(left, right)
    assert not Prover(lengths={"n": 4}).equal(left, right)


def test_a_guarded_divisor_may_be_opaque():
    divisor = sum_over(x, "n") * sum_over(mask, "n")
    total = sum_over(apply("where", mask, x / divisor, 0), "n")
    assert Prover([divisor]).equal(total + total, 2 * total)
