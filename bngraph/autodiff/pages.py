"""Lays titled equations out as plain text or as LaTeX."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from bngraph.autodiff.steps import Equation
from bngraph.graph.formulas import LatexPrinter, TextPrinter
from bngraph.graph.node import Node

_SPECIAL = {
    **{sign: f"\\{sign}" for sign in "#$%&_{}"},
    **{"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"},
}
# MathJax reads no commands inside \text, so a notebook gets these signs from math mode.
_SPECIAL_IN_MATH = {
    **{sign: f"\\{sign}" for sign in "#$%&_{}"},
    **{"\\": r"\backslash", "^": r"\wedge", "~": r"\sim", "<": r"\lt", ">": r"\gt"},
}


@dataclass(frozen=True)
class Section:
    title: str
    equations: Sequence[Equation]
    labels: Mapping[Node, str]
    axes: Sequence[str]


@dataclass(frozen=True)
class Page:
    heading: str
    blocks: Sequence[Section]
    notes: Sequence[str]


def text_lines(block: Section) -> list[tuple[str, str]]:
    return _sides(block, TextPrinter(block.labels, block.axes))


def _sides(block: Section, printer: TextPrinter) -> list[tuple[str, str]]:
    sides = []
    for left, right in block.equations:
        defines = block.labels.get(right) == left
        name = printer.name(left) if isinstance(left, str) else printer.define(left)
        sides.append((name, printer.define(right) if defines else printer.show(right)))
    return sides


def as_text(pages: Sequence[Page]) -> str:
    return "\n\n\n".join(map(_text_page, pages))


def _text_page(page: Page) -> str:
    blocks = (
        "\n    ".join([block.title, *(f"{left} = {right}" for left, right in text_lines(block))])
        for block in page.blocks
    )
    return "\n\n".join(
        [f"{page.heading}\n{'=' * len(page.heading)}", *blocks, "\n".join(page.notes)]
    )


def as_latex(pages: Sequence[Page], *, notebook: bool = False) -> str:
    """A notebook takes one display, with the words inside it."""
    if notebook:
        rows = [row for page in pages for row in _notebook_rows(page)]
        return "$$\\begin{aligned}\n" + " \\\\\n".join(rows) + "\n\\end{aligned}$$"
    return "\n\n".join(map(_latex_page, pages))


def _rows(block: Section) -> list[str]:
    sides = _sides(block, LatexPrinter(block.labels, block.axes))
    return [f"{left} &= {right}" for left, right in sides]


def _latex_page(page: Page) -> str:
    escapes = str.maketrans(_SPECIAL)
    parts = [f"\\subsection*{{{page.heading.translate(escapes)}}}"]
    for block in page.blocks:
        parts += [f"{block.title.translate(escapes)}:", "\\begin{align*}"]
        parts += [" \\\\\n".join(_rows(block)), "\\end{align*}"]
    return "\n".join(filter(None, [*parts, *(note.translate(escapes) for note in page.notes)]))


def _notebook_rows(page: Page) -> list[str]:
    rows = [_words(page.heading, "textbf")]
    for block in page.blocks:
        rows += [_words(f"{block.title}:", "textit"), *_rows(block)]
    return rows + [_words(note, "text") for note in page.notes]


def _words(text: str, command: str) -> str:
    opening = f"\\{command}{{"
    escapes = {sign: f"}}{math}{opening}" for sign, math in _SPECIAL_IN_MATH.items()}
    return f"&{opening}{text.translate(str.maketrans(escapes))}}}"
