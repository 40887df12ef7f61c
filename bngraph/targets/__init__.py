"""Writes a rule and its derived backward as source code for another framework."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

from bngraph.errors import OptionError
from bngraph.graph.definition import Rule, as_rule
from bngraph.targets.jax import emit_jax
from bngraph.targets.layer import Layer
from bngraph.targets.numpy import emit_numpy
from bngraph.targets.paddle_python import emit_paddle_python
from bngraph.targets.torch import emit_torch

__all__ = ["emit"]

_PYTHON_TARGETS = {
    "torch": emit_torch,
    "jax": emit_jax,
    "numpy": emit_numpy,
    "paddle-python": emit_paddle_python,
}


def emit(
    rule: Rule,
    /,
    to: str,
    *,
    signature: str | PathLike[str] | None = None,
    bind: Mapping[str, str] | None = None,
    **options: Any,
) -> dict[str, str]:
    """The files of `rule` for the target `to` (paddle, paddle-python, torch, jax or numpy).

    A switch among the options limits the code to that mode. Floats, axis sizes and `layout` become
    defaults. Paddle also takes `paddle_api="prim"`, and `signature`, which is an operator's entry
    in backward.yaml as text or a path, with `bind` to match its names to the rule's.
    """
    return emit_files(rule, to, options, signature, bind or {})


def emit_files(
    rule: Rule,
    to: str,
    options: Mapping[str, Any],
    signature: str | PathLike[str] | None,
    bind: Mapping[str, str],
) -> dict[str, str]:
    """`emit`, for options that may have any name."""
    target = to.lower().replace("pytorch", "torch") if isinstance(to, str) else None
    if target == "paddle":
        from bngraph.targets.paddle import emit_paddle

        return emit_paddle(as_rule(rule), options, signature, bind)
    if target not in _PYTHON_TARGETS:
        raise OptionError(f"unknown target {to!r}: use paddle, {', '.join(_PYTHON_TARGETS)}")
    if signature is not None or bind or "paddle_api" in options:
        raise OptionError(f"signature, bind and paddle_api are for the target paddle, not {target}")
    return _PYTHON_TARGETS[target](Layer(as_rule(rule), options))
