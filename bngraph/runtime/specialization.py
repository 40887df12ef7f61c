"""From the forms of a call's arrays to a pass that is ready to run."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from bngraph.backends.interface import Library, Runner
from bngraph.backends.table import prepare, use_backend
from bngraph.runtime.guard import WriteGuard
from bngraph.schedule.arrays import Call, Form, Storage, contiguous, storage_of
from bngraph.schedule.setting import Setting


class ReadyPass:
    """Takes a call's values and addresses by name, and returns the arrays that it allocated."""

    def __init__(self, runner: Runner, library: Library, guard: WriteGuard) -> None:
        self.runner, self.library, self.guard = runner, library, guard

    def __call__(self, values: Mapping[str, Any], addresses: Mapping[str, int]) -> dict[str, Any]:
        self.guard.check(self.library, values, addresses)
        return self.runner(values, addresses)


class Specialization:
    """One mode at the forms of its inputs, which may be symbolic until a pass is asked for."""

    def __init__(self, setting: Setting) -> None:
        self.setting, self.backend = setting, use_backend.chosen
        # Its binding's own lookup of the backwards that it has prepared.
        self.backwards: dict[Any, ReadyPass] = {}

    def new_state(self, name: str) -> str:
        return f"#new_{name}"

    def forward_call(
        self, forms: Mapping[str, Form], addresses: Mapping[str, int], saving: bool, pure: bool
    ) -> Call:
        """A `pure` call overwrites nothing and packs no mask, so its forms need no plan."""
        call = self.setting.forward(forms, addresses, saving, pack=not pure)
        if not pure:
            return call
        results, storage, allocated = [], dict(call.storage), dict(call.forms)
        for result in call.program.results:
            if result.name in call.program.given:
                old, new = forms[result.name], self.new_state(result.name)
                allocated[new] = contiguous(old.shape, old.dtype)
                pattern = self.setting.patterns[result.name]
                storage[new] = storage_of(allocated[new], pattern, call.lengths)
                result = replace(result, name=new)
            results.append(result)
        program = replace(call.program, results=tuple(results))
        return replace(call, program=program, storage=storage, forms=allocated)

    def forward(
        self,
        library: Library,
        forms: Mapping[str, Form],
        addresses: Mapping[str, int],
        *,
        saving: bool = True,
        pure: bool = False,
    ) -> ReadyPass:
        call = self.forward_call(forms, addresses, saving, pure)
        written = {} if pure else {name: name for name in self.setting.passes.updates}
        runner = self.runner(call, library, backward=False)
        return ReadyPass(runner, library, WriteGuard(written, forms))

    def backward(
        self,
        library: Library,
        wrt: tuple[str, ...],
        forms: Mapping[str, Form],
        addresses: Mapping[str, int],
        packed: Mapping[str, Storage],
    ) -> ReadyPass:
        call = self.setting.backward(wrt, forms, addresses, packed)
        targets = self.setting.passes.gradient_names
        written = {name: f"add_to[{source!r}]" for source, name in targets.items() if name in forms}
        runner = self.runner(call, library, backward=True)
        return ReadyPass(runner, library, WriteGuard(written, forms))

    def runner(self, call: Call, library: Library, *, backward: bool) -> Runner:
        return prepare(call, library, self.backend)
