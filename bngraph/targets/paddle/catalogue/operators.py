"""What the catalogue knows of an operator.

The entries are interface declarations from PaddlePaddle/Paddle (Apache License 2.0).
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from bngraph.graph.definition import Rule
from bngraph.targets.paddle.schema.entry import Entry, parse_entry


@dataclass(frozen=True, eq=False)
class Listed:
    """In `args`, a name without a type is a tensor, and `?` marks an optional one."""

    name: str
    make_rule: Callable[[], Rule]
    args: str
    outputs: str
    # The systems in which Paddle has a composite rule for it. The first is the default.
    apis: tuple[str, ...]
    # The arguments of `paddle._C_ops.<name>`, if they are not the inputs and then the attributes.
    # Empty if there is no such function, or if its gradients depend on more than its arguments.
    call: str | None = None
    no_need_buffer: str = ""

    @cached_property
    def rule(self) -> Rule:
        rule = self.make_rule()
        _BY_RULE[rule] = self
        return rule

    @cached_property
    def entry(self) -> Entry:
        args = self.args.split(", ")
        typed = [each if " " in each else f"Tensor {each.rstrip('?')}" for each in args]
        fields = {
            "args": f"({', '.join(typed)})",
            "output": ", ".join(f"Tensor({name})" for name in self.outputs.split(", ")),
            "optional": ", ".join(each[:-1] for each in args if each.endswith("?")),
            "no_need_buffer": self.no_need_buffer,
        }
        text = "\n".join(f"{key} : {value}" for key, value in fields.items() if value)
        return parse_entry(text, f"{self.name}_grad")


CATALOGUE: dict[str, Listed] = {}
_BY_RULE: dict[Rule, Listed] = {}


def listed_for(rule: Rule) -> Listed | None:
    return _BY_RULE.get(rule)
