"""What the catalogue knows of an operator.

The entries are interface declarations from PaddlePaddle/Paddle (Apache License 2.0).
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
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
    # The forward as a Python expression, if it is not `paddle._C_ops.<name>` of the inputs and the
    # attributes. Empty if its gradients depend on more than its arguments.
    call: str | None = None
    no_need_buffer: str = ""
    # The forward's arguments, where their names or defaults say something that `args` does not.
    forward: str = ""
    # The input whose shape the result has, if the rule leaves the sum to that shape implicit.
    shaped_like: str = ""
    # A mask that Paddle holds as uint8.
    byte_mask: str = ""
    # The attributes that the rule does not read, each with the reason.
    idle: Mapping[str, str] = field(default_factory=dict)
    # Whether it is called eagerly, since a static graph lacks it or its composite rule.
    is_eager: bool = False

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
            "forward": self.forward and f"{self.name} ({self.forward}) -> Tensor(out)",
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
