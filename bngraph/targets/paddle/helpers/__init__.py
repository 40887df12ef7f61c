"""The header of shape helpers that all emitted rules of one system share."""

import re
from pathlib import Path

from bngraph.targets.layer import MARK

HEADERS = {"pir": "derived_grad_utils.h", "prim": "derived_prim_utils.h"}
_SYSTEMS = {
    "pir": ("primitive", "paddle/fluid/primitive/decomp_utils/decomp_utils.h"),
    "prim": ("prim", "paddle/fluid/prim/api/all.h"),
}


def helper_text(api: str) -> str:
    """Without includes or a namespace."""
    return "\n".join(Path(__file__).with_name(f"{part}.h").read_text() for part in ("common", api))


def helper_names(api: str) -> list[str]:
    return re.findall(r"^(?:class |\w[^(\n]* )(\w+)(?:\(| \{)", helper_text(api), re.MULTILINE)


def header_lines(api: str) -> list[str]:
    namespace, paddles = _SYSTEMS[api]
    return [
        f"// {MARK}. All of its rules share this file.",
        *("#pragma once", ""),
        *(f"#include <{name}>" for name in ("algorithm", "functional", "limits", "vector")),
        *("", f'#include "{paddles}"', ""),
        *("namespace paddle {", f"namespace {namespace} {{", ""),
        *helper_text(api).splitlines(),
        *("", f"}}  // namespace {namespace}", "}  // namespace paddle"),
    ]
