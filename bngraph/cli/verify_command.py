"""`bngraph verify`."""

import ast
import contextlib
import inspect
import re
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

import typer

from bngraph.cli.arguments import (
    JsonOption,
    LayoutOption,
    ModeFlag,
    ModeOption,
    SetOption,
    print_json,
    read_options,
    read_shape,
    split_assignments,
)
from bngraph.cli.loading import load_file, load_rule, split_target
from bngraph.errors import OptionError

_IMPORTS_TRITON = re.compile(rb"\b(import|from) +triton\b")


def _text(flag: str, metavar: str, help: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=help)


def verify(
    target: Annotated[
        str | None,
        typer.Argument(metavar="FILE[:NAME]", help="The backward; NAME defaults to `backward`."),
    ] = None,
    rule: Annotated[str | None, _text("--rule", "RULE", "A shipped rule, or FILE.py:NAME.")] = None,
    formula: Annotated[
        list[str] | None, _text("--formula", "TEXT", "A gradient, as in 'dbias = sum(dy)'.")
    ] = None,
    forward: Annotated[str | None, _text("--forward", "FILE:NAME", "Your own forward.")] = None,
    inputs: Annotated[
        list[str] | None, _text("--input", "NAME=AXES", "An array of the forward, as in 'x=n d'.")
    ] = None,
    bind: Annotated[
        list[str] | None, _text("--bind", "THEIRS=OURS", "What a parameter's name means.")
    ] = None,
    returns: Annotated[
        list[str] | None, _text("--returns", "NAMES", "The results in order, as in dscale,dx.")
    ] = None,
    mode: ModeOption = None,
    assignments: SetOption = None,
    layout: LayoutOption = None,
    device: Annotated[str | None, _text("--device", "cpu|cuda", "Test an opaque kernel.")] = None,
    dtype: Annotated[
        str | None, _text("--dtype", "DTYPE", "The kernel's; float32 if not given.")
    ] = None,
    shape: Annotated[str | None, _text("--shape", "N,C,...", "A shape the kernel takes.")] = None,
    signature: Annotated[
        Path | None, _text("--signature", "FILE.yaml", "The operator entry of a C++ rule.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Prove a hand-written backward, or refute it and name the wrong term.

    Exits with 0 if it is proved, 1 if refuted, 3 if only tested, and 2 if it could not be run.
    """
    from bngraph import checker
    from bngraph.checker.front_ends import source_file

    if (target is None) == (not formula):
        raise OptionError("give either FILE[:NAME] or --formula")
    # What the user's file prints must not get into the JSON.
    with contextlib.redirect_stdout(sys.stderr):
        loaded = load_rule(rule) if rule else None
        options = (
            read_options(loaded, mode, assignments, layout)
            if loaded
            else _forward_options(mode, assignments, layout)
        )
        if target is None or source_file(target):
            code: dict[str, Any] = {"backward": target or "\n".join(formula or ())}
        else:
            path, name = split_target(target)
            with _card_for(path, device):
                code = _functions(path, name, forward, loaded is None)
        report = checker.verify(
            code["backward"],
            loaded,
            forward=code.get("forward"),
            inputs=split_assignments("--input", inputs),
            bind=split_assignments("--bind", _separately(bind)),
            returns=",".join(returns) if returns else None,
            device=device,
            dtype=dtype,
            shape=read_shape(shape) if shape else None,
            signature=signature,
            **_without_flags(options),
        )
    if as_json:
        print_json(report.to_json())
    else:
        print(report)
    raise typer.Exit(report.exit_code)


def _separately(bindings: list[str] | None) -> list[str]:
    """`--bind a=b,c=d` is two bindings."""
    return [
        part
        for binding in bindings or ()
        for part in (binding.split(",") if "(" not in binding else [binding])
    ]


def _without_flags(options: dict[str, Any]) -> dict[str, Any]:
    from bngraph import checker

    for name in options.keys() & inspect.signature(checker.verify).parameters.keys():
        raise OptionError(f"--set cannot give {name!r}, which is a name of verify's own")
    return options


def _forward_options(
    mode: ModeFlag | None, assignments: list[str] | None, layout: str | None
) -> dict[str, Any]:
    if layout is not None:
        raise OptionError("--layout goes with --rule; without one, --input gives the axes' order")
    options = {
        name: _literal(text) for name, text in split_assignments("--set", assignments).items()
    }
    return options if mode is None else {"training": mode is ModeFlag.train, **options}


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text.title() if text in ("true", "false", "none") else text)
    except (ValueError, SyntaxError):
        return text


@contextlib.contextmanager
def _card_for(path: Path, device: str | None) -> Iterator[None]:
    """A file with Triton kernels often asks about the card as soon as it is imported."""
    from bngraph.checker.front_ends import missing_extra

    has_kernels = path.is_file() and _IMPORTS_TRITON.search(path.read_bytes())
    with contextlib.ExitStack() as stack:
        if has_kernels and device in (None, "cpu") and all(map(find_spec, ("torch", "triton"))):
            from bngraph.frontends.triton.card import importing

            stack.enter_context(importing(str(path.resolve())))
        try:
            yield
        except OptionError as error:
            raise (has_kernels and missing_extra(error.__cause__)) or error from None


def _functions(path: Path, name: str | None, forward: str | None, own: bool) -> dict[str, Any]:
    """Without a rule, the forward defaults to the backward's namesake in the same file."""
    module = load_file(path)
    found = {"backward": _find(module, path, name or _default_name(module))}
    namesake = (name or "backward").replace("backward", "forward").replace("bwd", "fwd")
    if forward is not None:
        home, wanted = (path, forward) if forward.isidentifier() else split_target(forward)
        same = home.resolve() == path.resolve()
        found["forward"] = _find(module if same else load_file(home), home, wanted or "forward")
    elif own and namesake != name and hasattr(module, namesake):
        found["forward"] = getattr(module, namesake)
    return found


def _defined_in(module: ModuleType) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(module).items()
        if callable(value) and getattr(value, "__module__", None) == module.__name__
    }


def _default_name(module: ModuleType) -> str:
    layers = [name for name, value in _defined_in(module).items() if hasattr(value, "backward")]
    return layers[0] if len(layers) == 1 and not hasattr(module, "backward") else "backward"


def _find(module: ModuleType, path: Path, name: str) -> Any:
    if not hasattr(module, name):
        known = ", ".join(_defined_in(module)) or "none"
        raise OptionError(
            f"{path} has no function named {name!r}: name one as {path}:NAME (it defines {known})"
        )
    if isinstance(getattr(module, name), str):
        raise OptionError(f"{name} in {path} is a string, not a function")
    return getattr(module, name)
