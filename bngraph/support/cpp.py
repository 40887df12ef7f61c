"""Builds shared libraries with the host's C++ compiler."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

from bngraph.errors import BackendError


def cpp_compiler(purpose: str) -> list[str]:
    command = shlex.split(os.environ.get("CXX") or "g++")
    if os.name != "posix" or not shutil.which(command[0]):
        raise BackendError(
            f"{purpose} needs Linux and a C++ compiler, and finds no {command[0]}: install g++, "
            "or name a compiler in CXX"
        )
    return command


def build_library(compiler: list[str], text: str, library: Path, *flags: str) -> str | None:
    """Compiles `text` into `library`. Returns the compiler's messages if it fails."""
    common = ("-std=c++17", "-shared", "-fPIC", "-pipe", "-w", "-o", str(library), "-xc++", "-")
    command = [*compiler, *common, *flags]
    result = subprocess.run(command, input=text.encode(), capture_output=True, check=False)
    return result.stderr.decode(errors="replace") if result.returncode else None
