"""Draws a plan's graph as SVG, with one frame for each fused group."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import networkx as nx

from bngraph.graph.node import Node, walk
from bngraph.schedule.groups import Group
from bngraph.schedule.plan import Plan

_MARGIN, _TITLE, _ROW, _BOX, _GAP, _CHARACTER = 20, 34, 46, 24, 14, 7.3
_FILLS = {
    "in memory": "#e5e7eb",
    "every element": "#bfdbfe",
    "reduction": "#fdba74",
    "small work": "#bbf7d0",
}
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**", "gt": ">", "ge": ">="}


class _Box(NamedTuple):
    text: str
    role: str

    @property
    def width(self) -> float:
        return len(self.text) * _CHARACTER + _GAP


def draw(title: str, plans: Sequence[Plan]) -> bytes:
    """Each pass is a column of frames, in the order in which they run."""
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", style="font: 12px monospace")
    _add(svg, "rect", width="100%", height="100%", fill="white")
    _text(svg, _MARGIN, _MARGIN, title, bold=True)
    legend = float(_MARGIN)
    for role in _FILLS:
        box = _Box(role, role)
        _draw_box(svg, box, legend + box.width / 2, 2.2 * _MARGIN)
        legend += box.width + _GAP
    left, bottom = float(_MARGIN), 0.0
    for plan in plans:
        top, widest = 3.5 * _MARGIN, 0.0
        for number, group in enumerate(plan.schedule.groups, 1):
            kinds = ", ".join(each.kind for each in plan.launches if each.group is group)
            caption = f"{plan.call.program.name}, group {number}: {kinds or 'no work'}"
            frame = _add(svg, "g", transform=f"translate({left:g} {top:g})")
            width, height = _draw_group(frame, caption, group)
            top, widest = top + height + _MARGIN, max(widest, width)
        left, bottom = left + widest + _MARGIN, max(bottom, top)
    right = max(left, legend, len(title) * _CHARACTER + 2 * _MARGIN)
    svg.attrib |= {"width": f"{right:.0f}", "height": f"{max(bottom, 4 * _MARGIN):.0f}"}
    document: bytes = ElementTree.tostring(svg, "utf-8", xml_declaration=True)
    return document


def _graph(group: Group) -> "nx.DiGraph[Node | str]":
    """Operations are keyed by their node, and the arrays that are written by their name."""
    outline = group.outline
    graph: nx.DiGraph[Node | str] = nx.DiGraph()
    for node in walk(outline.outputs.values(), stop=outline.inputs):
        if node in outline.inputs:
            graph.add_node(node, box=_Box(outline.inputs[node], "in memory"))
        elif node.args:
            large = "every element" if node.axes == group.domain else "small work"
            name = f"{outline.labels[node]}: " if node in outline.labels else ""
            box = _Box(name + _operation(node, group), "reduction" if node.is_reduction else large)
            graph.add_node(node, box=box)
            graph.add_edges_from((arg, node) for arg in node.args if arg in graph)
    for name, node in outline.outputs.items():
        graph.add_node(name, box=_Box(name, "in memory"))
        graph.add_edges_from([(node, name)] if node in graph else [])
    return graph


def _operation(node: Node, group: Group) -> str:
    """Constants and sizes are written into the operation that uses them."""
    if node.is_reduction:
        return f"{node.op} over {' '.join(sorted(node.attr))}"
    operands = [
        "" if arg.args or arg.op == "input" else group.outline.labels.get(arg) or _leaf(arg)
        for arg in node.args
    ]
    if node.op in _SIGNS:
        return f" {_SIGNS[node.op]} ".join(operands).strip()
    return " ".join(filter(None, [node.op, *operands]))


def _leaf(node: Node) -> str:
    return "size" if node.op == "size" else str(node.attr)


def _draw_group(frame: Element, caption: str, group: Group) -> tuple[float, float]:
    graph = _graph(group)
    boxes: dict[Node | str, _Box] = nx.get_node_attributes(graph, "box")
    # Layered from the results upwards, which puts each input just above its first use.
    layers = [list(layer) for layer in nx.topological_generations(graph.reverse())]
    spans = [sum(boxes[key].width + _GAP for key in layer) for layer in layers]
    width = max(*spans, len(caption) * _CHARACTER) + 2 * _MARGIN
    height = _TITLE + len(layers) * _ROW
    centres: dict[Node | str, tuple[float, float]] = {}
    for depth, (layer, span) in enumerate(zip(layers, spans, strict=True)):
        layer.sort(key=lambda key: fmean([centres[user][0] for user in graph[key]] or [0]))
        left, spare = float(_MARGIN), (width - 2 * _MARGIN - span) / (len(layer) + 1)
        for key in layer:
            room = boxes[key].width + _GAP
            centres[key] = left + spare + room / 2, height - (depth + 0.5) * _ROW
            left += spare + room

    _add(frame, "rect", width=width, height=height, rx=10, fill="#f9fafb", stroke="#374151")
    _text(frame, _GAP, _MARGIN, caption, bold=True)
    for source, user in graph.edges:
        (x0, y0), (x1, y1) = centres[source], centres[user]
        y0, y1 = y0 + _BOX / 2, y1 - _BOX / 2
        # An edge that skips layers bows outwards, to pass beside the boxes between.
        bow = min(y1 - y0 - _ROW + _BOX, 70) * (1 if x0 + x1 > width else -1)
        middle = (y0 + y1) / 2
        curve = f"M{x0:g} {y0:g} C{x0 + bow:g} {middle:g} {x1 + bow:g} {middle:g} {x1:g} {y1:g}"
        _add(frame, "path", d=curve, fill="none", stroke="#6b7280")
    for key, box in boxes.items():
        _draw_box(frame, box, *centres[key])
    return width, height


def _draw_box(parent: Element, box: _Box, x: float, y: float) -> None:
    left, rounding = x - box.width / 2, 0 if box.role == "in memory" else 8
    shape = {"x": left, "y": y - _BOX / 2, "width": box.width, "height": _BOX, "rx": rounding}
    _add(parent, "rect", **shape, fill=_FILLS[box.role], stroke="#4b5563")
    _text(parent, left + _GAP / 2, y + 4, box.text)


def _text(parent: Element, x: float, y: float, text: str, bold: bool = False) -> None:
    element = _add(parent, "text", x=x, y=y, **({"font-weight": "bold"} if bold else {}))
    element.text = "".join(character for character in text if character.isprintable())


def _add(parent: Element, tag: str, **attributes: float | str) -> Element:
    shown = {k: v if isinstance(v, str) else f"{v:g}" for k, v in attributes.items()}
    return SubElement(parent, tag, shown)
