"""Any rule as a differentiable function of tensors."""

from collections.abc import Mapping
from typing import Any

from bngraph.errors import OptionError
from bngraph.graph.definition import Rule, as_rule, unknown_option
from bngraph.torch.dispatch import run
from bngraph.torch.modes import mode_of


class RuleFunction:
    """Takes the rule's inputs by position or by name, and its floats by name."""

    def __init__(self, rule: Rule, options: Mapping[str, Any]) -> None:
        floats = as_rule(rule).signature.floats
        self._defaults = {**floats, **rule.options(options).floats}
        self._mode = mode_of(rule, {n: value for n, value in options.items() if n not in floats})
        self._inputs, self._names = tuple(rule.signature.inputs), self._mode.names
        self.__name__, self._several = rule.name, self._mode.trace.returns_tuple

    def __call__(self, /, *positional: Any, **keywords: Any) -> Any:
        if len(positional) > len(self._inputs):
            raise OptionError(
                f"{self.__name__} takes {', '.join(self._inputs)}, and floats by name"
            )
        given = dict(zip(self._inputs, positional, strict=False))
        for name in keywords:
            if name in given:
                raise OptionError(f"{name} is given twice, by position and by name")
            if name not in self._names:
                raise unknown_option(self.__name__, name, self._names)
        given = {**self._defaults, **given, **keywords}
        outputs = run(self._mode, [given.get(name) for name in self._names])
        return tuple(outputs) if self._several else outputs[0]

    def __repr__(self) -> str:
        return f"<function of the rule {self.__name__}>"


def function(rule: Rule, /, **options: Any) -> RuleFunction:
    """A function that runs `rule` under autograd, as for a layer that has no parameters.

    The options are those of `bg.compile`. State is updated in place.
    """
    return RuleFunction(rule, options)
