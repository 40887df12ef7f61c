"""What a function does besides giving gradients: what it writes, and what its forward gives."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from bngraph.checker.report import Counterexample
from bngraph.checker.samples import Recipe
from bngraph.checker.shrinking import Failure, smallest, tiny
from bngraph.checker.trials import Tester, Trial
from bngraph.frontends.axes import to_dims


def _writes(name: str, trial: Trial | None) -> bool:
    return trial is not None and name in trial.run.overwritten


def _reported(failure: Failure) -> tuple[list[str], Counterexample]:
    trial = smallest(failure, lambda each: bool(each and each.run.faults))
    example = failure.tester.counterexample(trial, next(iter(trial.expected)))
    return list(dict.fromkeys(trial.run.faults)), example


@dataclass
class Effects:
    """Each argument that was written, with a trial that shows it."""

    state: dict[str, tuple[Tester, Trial]] = field(default_factory=dict)
    inputs: dict[str, None] = field(default_factory=dict)
    # A trial whose run reported faults.
    found: Failure | None = None
    # A trial in which the forward's results are not the rule's.
    forward: tuple[Tester, Trial] | None = None

    @property
    def refute(self) -> bool:
        return bool(self.state or self.found or self.forward)

    def record(self, tester: Tester, recipe: Recipe, trial: Trial) -> None:
        if trial.run.faults and not self.found:
            self.found = Failure(tester, recipe, trial)
        if trial.wrong_outputs and not self.forward:
            self.forward = tester, trial
        candidate = tester.candidate
        state = [source.node for source in candidate.reference.having("state").values()]
        for name in trial.run.overwritten:
            if candidate.takes[name].node not in state:
                self.inputs[name] = None
            else:
                self.state.setdefault(name, (tester, trial))

    def faults(self) -> tuple[list[str], Counterexample | None]:
        sentences = [
            f"the backward writes the state {name}, which only the forward may do: whatever reads "
            "it meanwhile races with this write, and a second backward updates it twice"
            for name in self.state
        ]
        found, example = _reported(self.found) if self.found else ([], None)
        for name, (tester, trial) in self.state.items():
            small = tiny(tester, Recipe(), partial(_writes, name)) or trial
            before, after = small.run.arguments[name], small.run.overwritten[name]
            return [*sentences, *found], tester.example(small, name, before, after)
        if self.forward:
            sentence, example = self._wrong_forward(*self.forward)
            return [sentence, *found], example
        return found, example

    def _wrong_forward(self, tester: Tester, trial: Trial) -> tuple[str, Counterexample]:
        recipe = Recipe(trial.condition)
        small = tiny(tester, recipe, lambda each: bool(each and each.wrong_outputs)) or trial
        name, pair = next(iter(small.wrong_outputs.items()))
        dims, sizes = small.sample.reference.sources[name].dims, small.sample.sizes
        expected, actual = (to_dims(np.array(a, ndmin=len(sizes)), dims, sizes) for a in pair)
        where = f" where {trial.condition}" * bool(trial.condition)
        sentence = f"its forward is not the rule's: {name[1:]} is wrong{where}"
        return sentence, tester.example(small, name[1:], expected, actual)

    def warnings(self) -> Iterator[str]:
        for name in self.inputs:
            yield (
                f"the function overwrites its input {name}, which the caller may still need, as a "
                "residual branch or a second backward does"
            )
