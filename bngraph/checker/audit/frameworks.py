"""What there is to try in each framework: its engines, its flags, and the rule that they mean."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from bngraph.checker.audit import probes
from bngraph.errors import BackendError, OptionError
from bngraph.graph.definition import Rule

AuditProbe: TypeAlias = Callable[..., dict[str, Any]]
Flags: TypeAlias = Mapping[str, bool]


@dataclass(frozen=True)
class Engine:
    """One implementation. `methods` are the ways in which it takes a second derivative."""

    name: str
    gradients: AuditProbe
    second_derivative: AuditProbe | None = None
    methods: Sequence[str] = ()
    # cuDNN keeps the unbiased variance, whatever the framework does elsewhere.
    own_running_var: bool = False


@dataclass(frozen=True)
class Framework:
    name: str
    version: str
    rule: Rule
    flags: Sequence[str]
    # The rule's options for a setting of the flags.
    options: Callable[[Flags], dict[str, Any]]
    engines: Sequence[Engine]


def _installed(module: str, package: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise BackendError(f"cannot audit {module}: {error}; install {package}") from error


def _torch() -> Framework:
    from bngraph.rules import batch_norm

    torch = _installed("torch", "torch")
    ways = ("forward", "reverse")
    methods = [f"{outer} over {inner}" for outer in ways for inner in ways]
    names = ["cpu"]
    if torch.cuda.is_available():
        names += ["cuda", *["cudnn"] * torch.backends.cudnn.is_available()]
    return Framework(
        "torch",
        str(torch.__version__),
        batch_norm,
        ("training", "track_running_stats", "affine"),
        lambda flags: {
            "training": flags["training"] or not flags["track_running_stats"],
            "momentum": 0.25,
        },
        [Engine(n, probes.torch_gradients, probes.torch_second_derivative, methods) for n in names],
    )


def _paddle() -> Framework:
    from bngraph.rules import paddle_batch_norm

    paddle = _installed("paddle", "paddlepaddle")
    eager, static = probes.paddle_gradients, probes.paddle_static_gradients
    second = probes.paddle_second_derivative, ["reverse over reverse"]
    engines = [
        Engine("eager kernel", eager, *second),
        Engine("eager composite rule", eager),
        Engine("static kernel", static),
        Engine("static (PIR) composite rule", static),
    ]
    if paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count():
        engines.append(Engine("gpu kernel", eager, *second, own_running_var=True))
    return Framework(
        "paddle",
        paddle.__version__,
        paddle_batch_norm,
        ("is_test", "use_global_stats", "trainable_statistics"),
        lambda flags: {**flags, "momentum": 0.75},
        engines,
    )


def framework_named(name: str) -> Framework:
    known = {"torch": _torch, "paddle": _paddle}
    if name not in known:
        raise OptionError(f"cannot audit {name!r}: choose {' or '.join(known)}")
    return known[name]()
