"""Joins a norm to the activation, or the addition and activation, that follows it in a forward."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import wraps
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor, nn

from bngraph.torch.activations import activation_of
from bngraph.torch.dispatch import is_plainly_eager
from bngraph.torch.guards import Guard, look_up
from bngraph.torch.matching import Matcher, is_fusable, name_of, norm_then
from bngraph.torch.pairing import paired
from bngraph.torch.recording import ForwardRecording
from bngraph.torch.steps import Unrecordable, as_function
from bngraph.torch.subclassing import ORIGINALS, Converted, blend, class_of, set_class


class FusedForward(NamedTuple):
    arity: int
    guards: tuple[Guard, ...]
    function: Callable[..., Any]
    signature: inspect.Signature

    def required(self, /, *args: Any, **kwargs: Any) -> list[Any] | None:
        """The arguments that were recorded, if all the others have their defaults."""
        try:
            _, *given = self.signature.bind(*args, **kwargs).arguments.items()
        except TypeError:
            return None
        defaults = {name: each.default for name, each in self.signature.parameters.items()}
        changed = [(name, value) for name, value in given if value is not defaults[name]]
        return [value for _, value in changed] if len(changed) == self.arity else None

    def holds(self, module: nn.Module) -> bool:
        return all(test(look_up(module, path), expected) for path, test, expected in self.guards)


class _Forwards:
    """Generated functions cannot be pickled, so a copy is empty, and its module traces again."""

    def __init__(self) -> None:
        self.recorded: list[FusedForward] = []
        # By name, methods whose source has pairs.
        self.rewritten: dict[str, Callable[..., Any]] = {}
        # The path of each norm that is fused, and what with.
        self.fused: dict[tuple[str, ...], str] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Forwards, ()


class Fused(Converted):
    """Runs a fused forward whose guards hold, and otherwise the forward that was written."""

    _fused_forwards = _Forwards()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "_blended" in vars(cls):
            _intercept(cls, "forward")

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        with suppress(Unrecordable):
            fuse(self)


def _intercept(kind: type[Fused], name: str) -> None:
    written = getattr(kind, name)

    # Trainers and exporters read a forward's signature.
    @wraps(written)
    def method(self: Fused, *args: Any, **kwargs: Any) -> Any:
        if not is_plainly_eager():
            return written(self, *args, **kwargs)
        forwards = self._fused_forwards
        for fused in forwards.recorded if name == "forward" else ():
            is_bare = not kwargs and len(args) == fused.arity
            given = args if is_bare else fused.required(self, *args, **kwargs)
            if given is not None and all(type(a) is Tensor for a in given) and fused.holds(self):
                return fused.function(self, *given)
        return forwards.rewritten.get(name, written)(self, *args, **kwargs)

    setattr(kind, name, method)


def fuse(module: nn.Module) -> None:
    """Fuses what the module's own methods call, or raises `Unrecordable` and changes nothing."""
    if "forward" in vars(module):
        raise Unrecordable("the instance has a forward of its own")
    if type(module).__new__ is not object.__new__:
        raise Unrecordable("it makes its own class, as a torch.fx.GraphModule does")
    forwards, kind = _Forwards(), ORIGINALS.get(class_of(module), class_of(module))
    _rewrite(module, kind, forwards)
    try:
        _record(module, kind.forward, forwards)
    except Unrecordable:
        if not forwards.fused:
            raise
    if forwards.fused:
        if not isinstance(module, Fused):
            set_class(module, blend(Fused, class_of(module)))
        for name in forwards.rewritten.keys() - vars(class_of(module)).keys():
            _intercept(class_of(module), name)  # type: ignore[arg-type]
        vars(module)["_fused_forwards"] = forwards


def _methods_called(kind: type) -> Iterator[tuple[str, Any]]:
    """The forward, and the methods that it names."""
    forward = inspect.getattr_static(kind, "forward")
    called = getattr(getattr(inspect.unwrap(forward), "__code__", None), "co_names", ())
    for name in ("forward", *called):
        if inspect.isfunction(method := inspect.getattr_static(kind, name, None)):
            yield name, method


def _rewrite(module: nn.Module, kind: type, forwards: _Forwards) -> None:
    norms = frozenset(name for name, child in module._modules.items() if is_fusable(child))
    for name, method in _methods_called(kind) if norms else ():
        found = paired(method, norms, norm_then)
        for norm, source in found.pairs if found else ():
            root, _, path = source.partition(".")
            with suppress(AttributeError, KeyError):
                owner = module if root == "self" else inspect.unwrap(method).__globals__[root]
                callee = attrgetter(path)(owner) if path else owner
                if found and type(callee) is not nn.Identity and activation_of(callee):
                    forwards.rewritten[name] = found.function
                    forwards.fused[norm,] = name_of(callee)


def _record(module: nn.Module, forward: Any, forwards: _Forwards) -> None:
    """Once for training and once for evaluation, if the forward tells them apart."""
    for training in (True, False):
        try:
            recording = ForwardRecording(module, forward, training)
        except Unrecordable:
            raise
        except Exception as error:
            raise Unrecordable(f"it raised {type(error).__name__} on stand-ins") from error
        matcher = Matcher(recording)
        if matcher.fused:
            function = as_function(matcher.steps, recording.returned)
            signature = inspect.signature(forward, follow_wrapped=False)
            forwards.recorded.append(
                FusedForward(recording.arity, recording.guards, function, signature)
            )
            forwards.fused |= matcher.fused
        if not any(guard.path[-1:] == ("training",) for guard in recording.guards):
            break
