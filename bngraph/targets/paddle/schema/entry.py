"""An operator's entry in Paddle's backward.yaml."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import yaml

from bngraph.codegen.names import listing
from bngraph.errors import OptionError

_FIELDS = ("backward_op", "op", "forward", "args", "output", "optional", "no_need_buffer")
_KEY = re.compile(r"(?P<indent>\s*(?P<dash>-\s+)?)(?P<key>\w+)\s*:(?P<value>.*)")
# Up to a comma that is not within quotes or brackets.
_ITEM = re.compile(r"""(?:"[^"]*"|\{[^}]*\}|\([^)]*\)|[^,])+""")
_PARAMETER = re.compile(
    r"(?P<type>\w+(?:\(\w+\))?(?:\s*\[\])?)\s+(?P<name>\w+)\s*(?:=\s*(?P<default>.*))?", re.ASCII
)
_RESULT = re.compile(
    r"Tensor(?P<list>\[\])?\s*(?:\(\s*(?P<name>\w+)\s*\))?\s*(?:\{.*\})?", re.ASCII
)

# One field's key, and its lines with comments and indentation as YAML wants them.
Field = tuple[str, list[str]]


@dataclass(frozen=True)
class Parameter:
    type: str
    name: str
    default: str | None = None

    @property
    def is_tensor(self) -> bool:
        return self.type.startswith("Tensor")

    def __str__(self) -> str:
        return f"{self.type} {self.name}" + (f" = {self.default}" if self.default else "")


@dataclass(frozen=True)
class ForwardEntry:
    name: str
    parameters: tuple[Parameter, ...]
    results: tuple[str, ...]

    @property
    def tensors(self) -> list[str]:
        return [each.name for each in self.parameters if each.is_tensor]


@dataclass(frozen=True)
class Entry:
    """A fragment may lack `forward`. `other_lines` has the fields that bngraph only passes on."""

    name: str
    forward: ForwardEntry | None
    arguments: tuple[Parameter, ...]
    outputs: tuple[str, ...]
    optional: tuple[str, ...] = ()
    no_need_buffer: tuple[str, ...] = ()
    other_lines: tuple[str, ...] = field(default=(), compare=False)

    @property
    def tensors(self) -> list[str]:
        return [each.name for each in self.arguments if each.is_tensor]

    @property
    def attributes(self) -> list[Parameter]:
        return [each for each in self.arguments if not each.is_tensor]

    def lines(self) -> list[str]:
        """The entry with its `composite` line."""
        lines = [f"- backward_op : {self.name}"]
        if forward := self.forward:
            call = f"{forward.name} {parameter_list(forward.parameters)}"
            lines += field_lines(forward=f"{call} -> {result_list(forward.results)}")
        lines += field_lines(args=parameter_list(self.arguments), output=result_list(self.outputs))
        passed = ", ".join([*(each.name for each in self.arguments), *self.outputs])
        return [
            *lines,
            *(f"  {line}" for line in self.other_lines),
            *field_lines(
                optional=", ".join(self.optional),
                no_need_buffer=", ".join(self.no_need_buffer),
                composite=f"{self.name}({passed})",
            ),
        ]


def parameter_list(parameters: Iterable[Parameter]) -> str:
    return f"({', '.join(map(str, parameters))})"


def result_list(names: Iterable[str]) -> str:
    return ", ".join(f"Tensor({name})" for name in names)


def field_lines(**fields: str) -> list[str]:
    return [f"  {key} : {value}" for key, value in fields.items() if value]


def parse_entry(text: str, default_name: str) -> Entry:
    """Reads an entry as people paste it. Among several, it takes the one named `default_name`."""
    entries = [each for each in _split_entries(text) if "op" not in dict(each)]
    names = [_scalar(dict(each).get("backward_op", [])) or default_name for each in entries]
    if not entries:
        raise OptionError(
            "the signature has no backward entry: paste the operator's entry from backward.yaml, "
            "with its `args` and `output` lines"
        )
    if len(entries) > 1 and default_name not in names:
        shown = listing([*names[:5], *["more"] * (len(names) > 5)])
        raise OptionError(
            f"the signature has entries for {shown}, and none for {default_name}: keep only one"
        )
    position = names.index(default_name) if len(entries) > 1 else 0
    return _read_entry(names[position], entries[position])


def _split_entries(text: str) -> Iterator[list[Field]]:
    """A paste often loses some indentation, so the known keys decide what is a field."""
    fields: list[Field] = []
    depth = None
    for line in _pasted_lines(text):
        found = _KEY.fullmatch(line)
        if not found or not (found["key"] in _FIELDS or len(found["indent"]) == depth):
            if fields:
                is_nested = found and fields[-1][1][0].endswith(":")
                fields[-1][1].append(f"  {_spaced(found) if found and is_nested else line.strip()}")
            continue
        if fields and (found["dash"] or found["key"] in dict(fields)):
            yield fields
            fields = []
        depth = len(found["indent"])
        fields.append((found["key"], [_spaced(found)]))
    if fields:
        yield fields


def _spaced(found: re.Match[str]) -> str:
    return f"{found['key']} : {found['value'].strip()}".strip()


def _pasted_lines(text: str) -> list[str]:
    """Without comments, code fences, or the marks of a diff or a quotation."""
    lines = [
        line.expandtabs(2).replace("\xa0", " ").rstrip()
        for line in text.lstrip("\ufeff").splitlines()
    ]
    lines = [line for line in lines if not line.lstrip().startswith(("```", "---", "..."))]
    if all(line[:1] in ("+", ">", "") for line in lines):
        lines = [line[1:] for line in lines]
    return [line for line in lines if line.strip() and not line.lstrip().startswith("#")]


def _scalar(lines: Sequence[str]) -> str:
    uncommented = [re.sub(r'\s+#(?=(?:[^"]*"[^"]*")*[^"]*$).*', "", line) for line in lines]
    try:
        (value,) = (yaml.load("\n".join(uncommented), yaml.BaseLoader) or {"": ""}).values()
    except yaml.YAMLError as error:
        problem = getattr(error, "problem", error)
        raise OptionError(f"cannot read the signature at {lines[0]!r}: {problem}") from None
    return " ".join((", ".join(map(str, value)) if isinstance(value, list) else str(value)).split())


def _read_entry(name: str, fields: list[Field]) -> Entry:
    values = {key: _scalar(lines) for key, lines in fields if key in _FIELDS}
    for key in ("args", "output"):
        if not values.get(key):
            raise OptionError(f"the entry {name} has no `{key}` line: paste all of it")
    if not (name.isascii() and name.isidentifier()):
        raise OptionError(f"backward_op must be an operator's name, not {name!r}")
    others = [line for key, lines in fields if key not in (*_FIELDS, "composite") for line in lines]
    entry = Entry(
        name,
        _read_forward(values["forward"]) if values.get("forward") else None,
        _read_parameters(values["args"]),
        _read_results(values["output"]),
        tuple(re.findall(r"\w+", values.get("optional", ""))),
        tuple(re.findall(r"\w+", values.get("no_need_buffer", ""))),
        tuple(line.encode("ascii", "backslashreplace").decode() for line in others),
    )
    names = [*(each.name for each in entry.arguments), *entry.outputs]
    if twice := [each for each in names if names.count(each) > 1]:
        raise OptionError(f"the entry {name} lists {twice[0]} twice")
    return entry


def _read_forward(text: str) -> ForwardEntry:
    found = re.fullmatch(r"(\w+)\s*(\(.*\))\s*->\s*(.*)", text)
    if not found:
        raise OptionError(
            f"cannot read `forward : {text}`: it should be NAME (ARGS) -> Tensor(out)"
        )
    return ForwardEntry(found[1], _read_parameters(found[2]), _read_results(found[3]))


def _read_parameters(text: str) -> tuple[Parameter, ...]:
    if not (text.startswith("(") and text.endswith(")")):
        raise OptionError(f"cannot read the arguments {text!r}: they should be in round brackets")
    parameters = []
    for item in filter(None, map(str.strip, _ITEM.findall(text[1:-1]))):
        if not (found := _PARAMETER.fullmatch(item)):
            raise OptionError(
                f"cannot read the argument {item!r}: it should be TYPE NAME, as in `Tensor x`"
            )
        parameters.append(
            Parameter(found["type"].replace(" ", ""), found["name"], found["default"])
        )
    return tuple(parameters)


def _read_results(text: str) -> tuple[str, ...]:
    names = []
    for item in filter(None, map(str.strip, _ITEM.findall(text))):
        if not (found := _RESULT.fullmatch(item)):
            raise OptionError(f"cannot read the output {item!r}: it should be Tensor(NAME)")
        if found["list"]:
            raise OptionError(f"the output {item} is a list of tensors, which a rule cannot give")
        names.append(found["name"] or "out")
    return tuple(names)
