"""Draws a plan's graph as SVG, with one frame for each fused group."""

import math
from collections.abc import Hashable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import networkx as nx

from bngraph.backends.cpu.plan import CpuPlan
from bngraph.backends.cuda.planner.plan import Plan
from bngraph.graph.node import Node, walk
from bngraph.graph.patterns import is_run
from bngraph.schedule.groups import Group

_MARGIN, _TITLE, _ROW, _BOX, _GAP, _CHARACTER = 20, 34, 46, 24, 14, 7.3
_SWEEPS = 5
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


def draw(title: str, plans: Sequence[Plan | CpuPlan]) -> bytes:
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
            if isinstance(plan, Plan):
                kinds = ", ".join(each.kind for each in plan.launches if each.group is group)
            else:
                kinds = plan.kernels[number - 1].kind
            caption = f"{plan.call.program.name}, group {number}: {kinds or 'no work'}"
            frame = _add(svg, "g", transform=f"translate({left:g} {top:g})")
            width, height = _draw_group(frame, caption, group)
            top, widest = top + height + _MARGIN, max(widest, width)
        left, bottom = left + widest + _MARGIN, max(bottom, top)
    right = max(left, legend, len(title) * _CHARACTER + 2 * _MARGIN)
    svg.attrib |= {"width": f"{right:.0f}", "height": f"{max(bottom, 4 * _MARGIN):.0f}"}
    document: bytes = ElementTree.tostring(svg, "utf-8", xml_declaration=True)
    return document


def _graph(group: Group) -> "nx.DiGraph[Hashable]":
    """Operations are keyed by their node, and the arrays that are written by their name."""
    outline = group.outline
    graph: nx.DiGraph[Hashable] = nx.DiGraph()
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
        return f"{node.op} over {' '.join(sorted(sorted(node.attr), key=is_run))}"
    operands = [
        "" if arg.args or arg.op == "input" else group.outline.labels.get(arg) or _leaf(arg)
        for arg in node.args
    ]
    if node.op in _SIGNS:
        return f" {_SIGNS[node.op]} ".join(operands).strip()
    return " ".join(filter(None, [node.op, *operands]))


def _leaf(node: Node) -> str:
    return "size" if node.op == "size" else str(node.attr)


def _layers(graph: "nx.DiGraph[Hashable]") -> list[list[Hashable]]:
    """From the results upwards, which puts each input just above its first use.

    An edge that skips layers is led through a waypoint in each, so that it crosses no box.
    """
    layers = [list(layer) for layer in nx.topological_generations(graph.reverse())]
    depths = {key: depth for depth, layer in enumerate(layers) for key in layer}
    for source, user in list(graph.edges):
        waypoints = [(source, depth) for depth in range(depths[source] - 1, depths[user], -1)]
        for waypoint in waypoints:
            if waypoint not in graph:
                layers[waypoint[1]].append(waypoint)
        graph.remove_edge(source, user)
        nx.add_path(graph, [source, *waypoints, user])
    return layers


def _columns(
    graph: "nx.DiGraph[Hashable]", layers: list[list[Hashable]], widths: Mapping[Hashable, float]
) -> dict[Hashable, float]:
    """Moves each box towards its neighbours, in sweeps up and down, and keeps it off the next."""
    centres: dict[Hashable, float] = {}
    for sweep in range(_SWEEPS):
        neighbours = graph.pred if sweep % 2 else graph.succ
        for layer in layers[:: -1 if sweep % 2 else 1]:
            wanted = {
                key: fmean([centres[other] for other in neighbours[key]] or [centres.get(key, 0)])
                for key in layer
            }
            layer.sort(key=wanted.__getitem__)
            edge = -math.inf
            for key in layer:
                centres[key] = max(wanted[key], edge + widths[key] / 2)
                edge = centres[key] + widths[key] / 2
            drift = fmean(centres[key] - wanted[key] for key in layer)
            centres |= {key: centres[key] - drift for key in layer}
    left = min(centre - widths[key] / 2 for key, centre in centres.items())
    return {key: centre - left + _MARGIN for key, centre in centres.items()}


def _draw_group(frame: Element, caption: str, group: Group) -> tuple[float, float]:
    graph = _graph(group)
    boxes: dict[Hashable, _Box] = nx.get_node_attributes(graph, "box")
    layers = _layers(graph)
    widths = {key: boxes[key].width + _GAP if key in boxes else _GAP for key in graph}
    xs = _columns(graph, layers, widths)
    right = max(xs[key] + widths[key] / 2 for key in graph)
    width = max(right, len(caption) * _CHARACTER + _MARGIN) + _MARGIN
    height = _TITLE + len(layers) * _ROW
    ys = {key: height - (at + 0.5) * _ROW for at, layer in enumerate(layers) for key in layer}

    _add(frame, "rect", width=width, height=height, rx=10, fill="#f9fafb", stroke="#374151")
    _text(frame, _GAP, _MARGIN, caption, bold=True)
    for source, user in graph.edges:
        x0, y0, x1, y1 = xs[source], ys[source], xs[user], ys[user]
        bend = f"C{x0:g} {y0 + _ROW / 2:g} {x1:g} {y1 - _ROW / 2:g} {x1:g} {y1 - _BOX / 2:g}"
        path = f"M{x0:g} {y0:g} V{y0 + _BOX / 2:g} {bend} V{y1:g}"
        _add(frame, "path", d=path, fill="none", stroke="#6b7280")
    for key, box in boxes.items():
        _draw_box(frame, box, xs[key], ys[key])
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
