"""The one table of who takes which kind of code. A module is imported only if it is asked."""

import os
import pkgutil
import re
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from bngraph.checker.report import Report
from bngraph.checker.request import Request, SourceFile
from bngraph.checker.subjects import subject_of
from bngraph.errors import BackendError, OptionError
from bngraph.frontends.tracing.surroundings import is_kernel, reached


class FrontEnd(NamedTuple):
    """`verify` and `accepts` name functions of a `Request`, under `bngraph.checker`."""

    verify: str
    # The endings of the files that it reads.
    suffixes: tuple[str, ...] = ()
    # It takes a Python object only if the user's code has imported this, and `accepts` says so.
    library: str = ""
    accepts: str = ""


_EXTRAS = {"torch": "proofs,torch", **dict.fromkeys(("z3", "pycparser", "triton"), "proofs")}
FRONT_ENDS = (
    FrontEnd("front_ends:_verify_paddle", (".h", ".hpp", ".cc", ".cpp", ".cxx")),
    FrontEnd("c_code:verify_c", (".c",)),
    FrontEnd("triton_code:verify_triton", library="triton", accepts="front_ends:_launches_kernels"),
    FrontEnd("jax_code:verify_jax", library="jax", accepts="jax_code:accepts"),
)


def source_file(target: object) -> SourceFile | None:
    """What `FILE[:NAME]` names, if a front end reads such files."""
    if isinstance(target, str | os.PathLike) and (
        found := re.fullmatch(r"(.+?)(?::([\w:]+))?", os.fspath(target))
    ):
        file = SourceFile(Path(found[1]), found[2])
        if any(_reads(each, file) for each in FRONT_ENDS):
            return file
    return None


def front_end_for(request: Request) -> Callable[[Request], Report]:
    if isinstance(request.backward, SourceFile):
        return _function(next(each for each in FRONT_ENDS if _reads(each, request.backward)).verify)
    if isinstance(request.backward, str):
        return _function("python_code:verify_formula")
    for each in FRONT_ENDS:
        if each.library in sys.modules and _function(each.accepts)(request):
            return _function(each.verify)
    return _function("python_code:verify_python")


def _reads(front_end: FrontEnd, file: SourceFile) -> bool:
    return file.path.suffix.lower() in front_end.suffixes


def _function(name: str) -> Callable[[Request], Report]:
    try:
        function: Callable[[Request], Report] = pkgutil.resolve_name(f"bngraph.checker.{name}")
    except ModuleNotFoundError as error:
        raise missing_extra(error) or error from None
    return function


def missing_extra(error: BaseException | None) -> BackendError | None:
    if not isinstance(error, ModuleNotFoundError) or error.name not in _EXTRAS:
        return None
    extra = _EXTRAS[error.name]
    return BackendError(f"checking this code needs {error.name}: pip install 'bngraph[{extra}]'")


def _launches_kernels(request: Request) -> bool:
    """With `--device cuda` they run on the card, and Triton's interpreter needs no extra."""
    if os.environ.get("TRITON_INTERPRET") == "1" and not find_spec("z3"):
        return False
    functions = subject_of(request.backward, request.forward).functions
    return request.handover.device == "cpu" and any(map(is_kernel, reached(functions)))


def _verify_paddle(request: Request) -> Report:
    from bngraph.checker.paddle_rule import verify_paddle_rule

    if request.rule is None:
        raise OptionError("a C++ rule is checked against a rule: give --rule RULE")
    if request.shape is not None or request.handover.device != "cpu":
        raise OptionError("--shape and --device do not apply to a C++ rule, which runs no kernel")
    path, name = request.backward
    return verify_paddle_rule(
        path, name, request.rule, request.options, signature=request.signature,
        bind=request.wiring.bind, dtype=request.handover.dtype if request.opaque else None,
    )  # fmt: skip
