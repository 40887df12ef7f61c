"""A mistake in a rule names the rule's file and line."""

import math
import re
from pathlib import Path
from typing import Literal

import numpy as np
import pytest

import bngraph as bg


def in_a_helper(x, total):
    return x.sum("h")  # here: unknown axis 'h'


def unknown_axis(x, total):
    return x.mean("n h")  # here: unknown axis 'h'


def axis_already_reduced(x, total):
    mean = x.mean("n")
    return mean.sum("n")  # here: no axis 'n'


def python_if(x, total):
    if x.sum() > 0:  # here: bg.where
        return x
    return -x


def python_max(x, total):
    return max(x, 0)  # here: bg.where


def numpy_function(x, total):
    return np.sqrt(x)  # here: NumPy's sqrt


def numpy_reduction(x, total):
    return x - np.mean(x, axis=0)  # here: NumPy


def numpy_argument(x, total):
    return x.mean(0)  # here: string of axis names


def numpy_operand(x, total):
    return x * np.ones(3)  # here: ndarray


def math_function(x, total):
    return x / math.sqrt(x.size("n"))  # here: not a Python number


def indexing(x, total):
    return x[0]  # here: not indexed


def missing_method(x, total):
    return x.var("n")  # here: var


def update_of_data(x, total):
    x.update(x + 1)  # here: bg.state


def second_update(x, total):
    total.update(x.sum("n"))
    total.update(total + 1)  # here: updated twice


def update_with_more_axes(x, total):
    total.update(x)  # here: reduce over them


def update_in_place(x, total):
    total += x.sum("n")  # here: total.update


def requirement_on_values(x, total):
    bg.require(x.sum() > 0, "positive")  # here: may use sizes


def number_as_condition(x, total):
    return bg.where(x, 1, 0)  # here: a mask or a comparison


def marked_line(function):
    lines = Path(__file__).read_text().splitlines()
    for number in range(function.__code__.co_firstlineno, len(lines)):
        if found := re.search("# here: (.*)", lines[number]):
            return number + 1, found[1]
    raise AssertionError(f"{function.__name__} has no marked line")


def failure_of(function):
    with pytest.raises(bg.RuleError) as raised:
        bg.compile(bg.rule(x="n c", total=bg.state("c"))(function))
    return str(raised.value)


@pytest.mark.parametrize(
    "function",
    [
        *(unknown_axis, axis_already_reduced, python_if, python_max, numpy_function),
        *(numpy_reduction, numpy_argument, numpy_operand, math_function, indexing, missing_method),
        *(update_of_data, second_update, update_with_more_axes, update_in_place),
        *(requirement_on_values, number_as_condition),
    ],
)
def test_the_error_has_the_line_and_the_cause(function):
    line, cause = marked_line(function)
    message = failure_of(function)
    assert message.startswith(f"{__file__}:{line}: in rule {function.__name__}")
    assert cause in message


def test_a_mistake_in_a_helper_is_shown_there():
    def caller(x, total):
        return in_a_helper(x, total)

    assert failure_of(caller).startswith(f"{__file__}:{marked_line(in_a_helper)[0]}: ")


def test_a_rule_that_returns_nothing():
    assert "not None" in failure_of(lambda x, total: None)


def with_option(x, *, mode="fast"):
    return x


def with_wrong_default(x, *, mode: Literal["fast", "exact"] = "slow"):
    return x


@pytest.mark.parametrize(
    ("patterns", "function", "cause"),
    [
        ({"x": "n n"}, lambda x: x, "appears twice"),
        ({"x": "n, c"}, lambda x: x, "cannot read 'n,'"),
        ({"x": "n (a b"}, lambda x: x, "cannot read"),
        ({"x": "n"}, lambda x, scale: x, "'scale' has no pattern"),
        ({"x": "n", "scale": "n"}, lambda x: x, "'scale' has a pattern"),
        ({"x": "n"}, lambda x, *, layout=1.0: x, "reserved"),
        ({"x": "n"}, lambda x, **options: x, "names each of its arguments"),
        ({"x": "n *n"}, lambda x: x, "both an axis and a run"),
        ({"x": bg.param("n", init="one")}, lambda x: x, "must be a number"),
        ({"x": "n"}, with_option, "Literal"),
        ({"x": "n"}, with_wrong_default, "'slow', is not among"),
    ],
)
def test_a_bad_declaration_is_refused_where_the_rule_is_defined(patterns, function, cause):
    with pytest.raises(bg.RuleError, match=re.escape(cause)) as raised:
        bg.rule(**patterns)(function)
    assert f"{__file__}:{function.__code__.co_firstlineno}" in str(raised.value)


def test_primitives_do_not_run_on_arrays():
    with pytest.raises(bg.RuleError):
        bg.sqrt(np.ones(3))
