"""Writes the lines that read the sizes of a rule's axes from its arrays and options."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import sympy

from bngraph.codegen.conditions import Conditions
from bngraph.codegen.names import Namer, axis_word, identifiers_in
from bngraph.graph.patterns import Item, is_run, is_run_item
from bngraph.targets.frame import Frame, Index, Shaped, index_text, solve_widths, width_of
from bngraph.targets.layer import Layer
from bngraph.targets.python.syntax import conditional, refusal, tuple_text


@dataclass(frozen=True)
class Definition:
    """`targets = text`; a starred target takes a run. `check` follows it."""

    targets: tuple[str, ...]
    text: str
    check: tuple[str, ...] = ()


def size_options(layer: Layer) -> list[str]:
    """The axes whose size a caller can give: the rule's own keywords, and what no array settles."""
    signature = layer.signature
    required = [e.pattern for name, e in signature.inputs.items() if not layer.is_optional(name)]
    declared = [signature.axis_named(name) or name for name in signature.size_keywords]
    certain = {item[0] for pattern in required for item in pattern.items if len(item) == 1}
    runs = [set(filter(is_run, pattern.axes)) for pattern in required]
    alone = {run for own in runs if len(own) == 1 for run in own}
    certain -= {run for own in runs if len(own - alone) > 1 for run in own - alone}
    certain |= {"...", *declared}
    for item in (item for pattern in required for item in pattern.items):
        if len(set(item) - certain) == 1 and len(item) > 1:
            certain |= set(item)
    others = [axis for axis in signature.axes if axis not in certain or axis in layer.options.sizes]
    return list(dict.fromkeys([*declared, *others]))


class SizeReader:
    """`definitions` give each axis a variable: a number, or a sequence of them for a run."""

    def __init__(
        self,
        layer: Layer,
        frame: Frame,
        namer: Namer,
        local: dict[str, str],
        conditions: Conditions,
        shape_of: Callable[[str], str],
    ) -> None:
        self._shape_of = shape_of
        self._layer, self._namer, self._local, self._conditions = layer, namer, local, conditions
        inputs = layer.signature.inputs
        names = sorted(inputs, key=layer.is_optional)
        self._items = {name: frame.arrange(inputs[name].pattern).items for name in names}
        self._options = size_options(layer)
        self.definitions = [
            Definition((run,), f"({run},) if isinstance({run}, int) else {run}")
            for run in (local[axis] for axis in self._options if is_run(axis))
        ]
        self._known: set[Item] = set()
        arrays = {n: Shaped(self._items[n], self._rank(n), layer.is_optional(n)) for n in names}
        self.widths = solve_widths(arrays, {}, self._uncertain_width)
        self._unpack(layer.signature.first.name)
        self.is_unpacked = bool(self._known)
        items = dict.fromkeys(item for own in self._items.values() for item in own if item)
        for item in items:
            if len(item) == 1 and item not in self._known:
                self._read_axis(item[0], any(item[0] in other for other in items if other != item))
        splits = [item for item in items if len(item) > 1]
        while splits:
            splits.sort(key=lambda item: sum((axis,) not in self._known for axis in item))
            self._read_split(splits.pop(0))

    def _rank(self, name: str) -> Index:
        return sympy.Symbol(f"{self._namer[name]}.ndim")

    def _uncertain_width(self, run: str, implied: dict[str, Index]) -> Index:
        sources = [(self._namer[name], index_text(width)) for name, width in implied.items()]
        if run in self._options:
            sources.insert(0, (self._local[run], f"len({self._local[run]})"))
        rank = self._namer[f"{axis_word(run)} rank"]
        self.definitions.append(Definition((rank,), _first_given(sources, "1")))
        return sympy.Symbol(rank)

    def _unpack(self, name: str) -> None:
        items = self._items[name]
        has_options = any(item[0] in self._options for item in items if len(item) == 1)
        if len(items) > 1 and sum(map(is_run_item, items)) <= 1 and not has_options:
            targets = ("*" * is_run_item(item) + self._item_name(item) for item in items)
            self.definitions.append(Definition(tuple(targets), self._shape_of(self._namer[name])))
            self._known.update(items)

    def _item_name(self, item: Item) -> str:
        if len(item) == 1:
            return self._local[item[0]]
        return self._namer[" ".join(map(axis_word, item))] if item else "_"

    def _extent(self, item: Item, option: str | None, otherwise: str) -> str:
        """From an option if it is given, else from the first array that is."""
        sources = [(option, option)] if option else []
        for name in (name for name, items in self._items.items() if item in items):
            before = self._items[name][: self._items[name].index(item)]
            start, end = (width_of(items, self.widths) for items in (before, (*before, item)))
            is_last = item == self._items[name][-1]
            if not is_run_item(item):
                where = "-1" if is_last else index_text(start)
            else:
                ends = [index_text(start) if start else "", "" if is_last else index_text(end)]
                where = (" : " if " " in "".join(ends) else ":").join(ends).strip()
            text = self._shape_of(self._namer[name]) + f"[{where}]" * (where != ":")
            if not self._layer.is_optional(name):
                return _first_given(sources, text)
            sources.append((self._namer[name], text))
        return _first_given(sources, otherwise)

    def _read_axis(self, axis: str, is_part: bool) -> None:
        name = self._local[axis]
        text = self._extent((axis,), name if axis in self._options else None, "None")
        holders = [holder for holder, items in self._items.items() if (axis,) in items]
        check = refusal(f"{name} is None", f"no array gives the size of {name}: pass {name}=...")
        may_be_unknown = not is_part and all(map(self._layer.is_optional, holders))
        self.definitions.append(Definition((name,), text, tuple(check) if may_be_unknown else ()))
        self._known.add((axis,))

    def _read_split(self, item: Item) -> None:
        length = self._item_name(item)
        if item not in self._known:
            self.definitions.append(Definition((length,), self._extent(item, None, "None")))
        names = [self._local[axis] for axis in item]
        given = [
            f"{name}={name if (axis,) in self._known or axis in self._options else None}"
            for axis, name in zip(item, names, strict=True)
        ]
        text = f"_split({length}, {', '.join(given)})"
        whole = tuple_text([*["1"] * (len(item) - 1), length])
        if not (modes := self._layer.modes_splitting(item)):
            text = whole
        elif test := self._conditions.test(modes):
            text = conditional(test, text, whole)
        self.definitions.append(Definition(tuple(names), text))
        self._known.update((axis,) for axis in item)


def _first_given(sources: Sequence[tuple[str, str]], otherwise: str) -> str:
    text = otherwise
    for name, value in reversed(sources):
        if (value, text) == (name, "None"):
            text = name
        else:
            text = conditional(f"{name} is not None", value, text)
    return text


def live_lines(definitions: Sequence[Definition], uses: Sequence[str]) -> list[str]:
    """The definitions that `uses` need, and those that check a split."""
    live = set().union(*map(identifiers_in, uses))
    lines: list[str] = []
    for each in reversed(definitions):
        names = [target.lstrip("*") for target in each.targets]
        if live.isdisjoint(names) and "_split(" not in each.text:
            continue
        kept = [
            target if name in live else target.removesuffix(name) + "_"
            for target, name in zip(each.targets, names, strict=True)
        ]
        assignment = [f"{', '.join(kept)} = {each.text}"] * (kept != [each.text])
        lines[:0] = [*assignment, *each.check]
        live = live - set(names) | identifiers_in(each.text)
    return lines
