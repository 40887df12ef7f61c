"""A module that a user's factory made in place of another, and the way back."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from bngraph.errors import OptionError


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


@dataclass(frozen=True)
class Replacement:
    """`names` says what the new module calls each of the original's tensors."""

    original: nn.Module
    names: Mapping[str, str]

    @staticmethod
    def of(module: nn.Module) -> "Replacement | None":
        return vars(module).get("_bngraph_replacement")

    @staticmethod
    def attach(old: nn.Module, new: nn.Module) -> None:
        """Gives `new` the hooks and the training flag of `old`."""
        held = {tensor: name for name, tensor in _tensors(new).items()}
        names = {name: held.get(tensor, name) for name, tensor in _tensors(old).items()}
        vars(new)["_bngraph_replacement"] = Replacement(old, names)
        kept = set(old.modules())
        for module in new.modules():
            module.training = module.training if module in kept else old.training
        if old in new.modules():
            return
        for name, hooks in vars(old).items():
            if "hook" in name and hooks:
                # The very same dict, so that a hook's handle can still remove it.
                own = vars(new).get(name)
                vars(new)[name] = own | hooks if isinstance(own, dict) and own else hooks

    def undo(self, new: nn.Module) -> nn.Module:
        """The original, with the tensors that `new` has now: moving a module replaces buffers."""
        current = _tensors(new)
        if lost := [name for name, there in self.names.items() if there not in current]:
            raise OptionError(
                f"cannot revert to {type(self.original).__name__}: its replacement has no tensor "
                f"for {', '.join(lost)}. Let the factory keep those tensors, or their names"
            )
        for name, there in self.names.items():
            owner, _, attribute = name.rpartition(".")
            setattr(self.original.get_submodule(owner), attribute, current[there])
        self.original.training = new.training
        return self.original


def swap(model: nn.Module, replacements: Mapping[nn.Module, nn.Module]) -> nn.Module:
    """Everywhere that a module appears, except inside its own replacement."""
    for parent in [*model.modules(), *replacements.values()]:
        for name, child in parent._modules.items():
            new = None if child is None else replacements.get(child)
            if new is not None and parent not in new.modules():
                parent._modules[name] = new
    return replacements.get(model, model)
