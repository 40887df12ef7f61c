"""Finds the rule or function that a command-line argument names."""

import difflib
import importlib.machinery
import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType

from bngraph.errors import Error, OptionError
from bngraph.graph.definition import Rule


def shipped_rules() -> dict[str, Rule]:
    import bngraph.rules

    return {name: getattr(bngraph.rules, name) for name in bngraph.rules.__all__}


def split_target(target: str) -> tuple[Path, str | None]:
    """`FILE[:NAME]`; a Windows drive's colon is part of the file."""
    file, colon, name = target.rpartition(":")
    return (Path(file), name) if colon and name.isidentifier() else (Path(target), None)


def load_file(path: Path) -> ModuleType:
    """Imports a user's file, which may import its neighbours as a script would."""
    if not path.is_file():
        raise OptionError(f"no such file: {path}")
    resolved = path.resolve()
    name = f"bngraph_user_{len(sys.modules)}_{resolved.stem.replace('.', '_')}"
    loader = importlib.machinery.SourceFileLoader(name, str(resolved))
    spec = importlib.machinery.ModuleSpec(name, loader, origin=str(resolved))
    spec.has_location = True
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if str(resolved.parent) not in sys.path:
        sys.path.append(str(resolved.parent))
    try:
        # Compiled from the source, so that no bytecode is left in the user's folder.
        exec(loader.source_to_code(resolved.read_bytes(), str(resolved)), vars(module))
    except Error:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f":{frame.lineno}" for frame in frames if frame.filename == str(resolved)]
        raise OptionError(
            f"{path}{lines[-1] if lines else ''} does not import: {type(error).__name__}: {error}"
        ) from error
    return module


def load_rule(target: str) -> Rule:
    path, name = split_target(target)
    if name is None and path.suffix.lower() != ".py":
        shipped = shipped_rules()
        if target in shipped:
            return shipped[target]
        from bngraph.targets.paddle.catalogue import CATALOGUE

        if listed := CATALOGUE.get(target.removeprefix("paddle.")):
            return listed.rule
        close = difflib.get_close_matches(target, [*shipped, *CATALOGUE], n=1)
        hint = f" (did you mean {close[0]}?)" if close else ""
        raise OptionError(
            f"no rule is named {target!r}{hint}: `bngraph rules` lists the shipped ones, and "
            "FILE.py:NAME names your own"
        )
    found = {key: value for key, value in vars(load_file(path)).items() if isinstance(value, Rule)}
    if name in found:
        return found[name]
    if name is None and len(found) == 1:
        return next(iter(found.values()))
    wanted = f"has no rule named {name!r}" if name else f"needs a name, as in {path}:NAME"
    raise OptionError(f"{path} {wanted}; its functions with @bg.rule: {', '.join(found) or 'none'}")
