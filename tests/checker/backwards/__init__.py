"""Model-written backward functions in many styles, each labelled with what verify should say."""

from dataclasses import dataclass, field
from typing import Any

CASES = []


@dataclass
class Case:
    backward: Any
    rule: Any
    verdict: str
    # For each refuted gradient, words that its diagnosis must hold.
    wrong: dict = field(default_factory=dict)
    conditions: tuple = ()
    options: dict = field(default_factory=dict)

    def __str__(self):
        options = (str(value) for value in self.options.values() if isinstance(value, str | bool))
        return "-".join([self.backward.__name__, *options])


def _label(rule, verdict, wrong, conditions, options):
    def register(backward):
        CASES.append(Case(backward, rule, verdict, wrong, tuple(conditions), options))
        return backward

    return register


def right(rule=None, provided=(), **options):
    return _label(rule, "proved", {}, provided, options)


def untraceable(rule=None, **options):
    return _label(rule, "tested", {}, (), options)


def wrong(rule, diagnoses, **options):
    return _label(rule, "refuted", diagnoses, (), options)
