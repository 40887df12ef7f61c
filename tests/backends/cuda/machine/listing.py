"""A cubin as a list of instructions, read from NVIDIA's disassembler."""

import importlib.util
import re
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

_STATEMENT = re.compile(
    r"^(?P<label>[.$\w]+):$|/\*[0-9a-f]{4,}\*/ +(?:@(?P<guard>\S+) )?(?P<text>[^;]+);", re.MULTILINE
)


class Instruction(NamedTuple):
    guard: str
    name: str
    modifiers: tuple
    # A branch's last operand is the index of its target.
    operands: tuple


@cache
def disassembler():
    """Triton's wheel, which the tests need anyway, has one."""
    triton = importlib.util.find_spec("triton")
    bundled = triton and Path(triton.origin).parent / "backends/nvidia/bin/nvdisasm"
    return bundled if bundled and bundled.exists() else shutil.which("nvdisasm")


@cache
def instructions(image):
    with tempfile.TemporaryDirectory() as folder:
        (cubin := Path(folder, "kernel.cubin")).write_bytes(image)
        listing = subprocess.check_output([disassembler(), "--print-code", cubin], text=True)
    targets, statements = {}, []
    for match in _STATEMENT.finditer(listing):
        if match["label"]:
            targets[f"`({match['label']})"] = len(statements)
        else:
            statements.append((match["guard"], *re.split("[, ]+", match["text"].strip())))
    return [
        Instruction(
            guard,
            opcode.partition(".")[0],
            tuple(opcode.split(".")[1:]),
            tuple(targets.get(each, each.replace(".reuse", "")) for each in operands),
        )
        for guard, opcode, *operands in statements
    ]
