"""Paddle's elementwise and reduction operators as rules, each with its entry."""

from bngraph.codegen.names import listing
from bngraph.errors import OptionError
from bngraph.graph.definition import Rule
from bngraph.targets.paddle.catalogue import forwards, higher_orders  # noqa: F401
from bngraph.targets.paddle.catalogue.operators import CATALOGUE, Listed, listed_for
from bngraph.targets.paddle.schema.builtin import BUILTIN_RULES

__all__ = ["CATALOGUE", "PADDLES_RULES", "Listed", "coverage", "higher_order", "listed_for"]

# In the three files of `coverage`, as of Paddle 3.3.
PADDLES_RULES = 172


def coverage() -> dict[str, list[str]]:
    """The operators whose rules can be emitted, by the file in which Paddle keeps its own."""
    apis = {name: each.apis for name, each in CATALOGUE.items()}
    apis |= {rule.name: ("pir", "prim") for rule in BUILTIN_RULES}
    first = sorted(name for name in apis if not name.endswith(("_double", "_triple")))
    return {
        "details.h": [name for name in first if "pir" in apis[name]],
        "composite_backward_api.h": [name for name in first if "prim" in apis[name]],
        "composite_double_backward_api.h": sorted(k for k in apis if apis[k] and k not in first),
    }


def higher_order(rule: Rule, order: int) -> Rule:
    """The rule whose backward is an operator's double or triple grad."""
    ending = {2: "_double", 3: "_triple"}[order]
    if not listed_for(rule) or rule.name + ending not in CATALOGUE:
        known = listing(name.removesuffix(ending) for name in CATALOGUE if name.endswith(ending))
        raise OptionError(f"--order {order} is for Paddle's operators {known}; not {rule.name}")
    return CATALOGUE[rule.name + ending].rule
