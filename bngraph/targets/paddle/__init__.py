"""The Paddle target: a composite grad rule in C++, with its entry in backward.yaml."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from bngraph.codegen.names import ascii_identifier, camel_case, identifiers_in
from bngraph.errors import OptionError
from bngraph.graph.definition import Rule
from bngraph.targets.layer import MARK
from bngraph.targets.paddle.body import PRINTERS
from bngraph.targets.paddle.catalogue import listed_for
from bngraph.targets.paddle.decomposition import Decomposition
from bngraph.targets.paddle.grad import GradRule
from bngraph.targets.paddle.helpers import HEADERS, header_lines, helper_names
from bngraph.targets.paddle.note import note_lines
from bngraph.targets.paddle.schema.builtin import builtin_entry, rule_for
from bngraph.targets.paddle.schema.entry import (
    Entry,
    ForwardEntry,
    field_lines,
    parameter_list,
    parse_entry,
    result_list,
)
from bngraph.targets.paddle.schema.generated import generated_operator
from bngraph.targets.paddle.schema.operator import Operator
from bngraph.targets.paddle.syntax import cpp_identifier


def emit_paddle(
    rule: Rule,
    options: Mapping[str, Any],
    signature: str | PathLike[str] | None,
    bind: Mapping[str, str],
) -> dict[str, str]:
    api, options = split_api(options)
    listed = listed_for(rule)
    if signature is not None:
        entry: Entry | None = read_signature(signature, rule)
    else:
        entry = listed.entry if listed else builtin_entry(rule)
    api = api or (listed.apis[0] if listed and listed.apis else "pir")
    operator = operator_for(rule, options, entry, bind)
    name, forward = operator.entry.name, operator.entry.forward
    stem, grad = name.removesuffix("_grad"), GradRule(operator, api)
    rule_name = ascii_identifier(operator.layer.rule.name)
    origin = f"{MARK} from the rule {rule_name}{', for paddle::prim' * (api == 'prim')}."
    include = f'#include "{HEADERS[api]}"'

    def source(lines: list[str]) -> list[str]:
        has_helpers = identifiers_in("\n".join(lines)).intersection(helper_names(api))
        return [f"// {origin}", *[include, ""] * bool(has_helpers), *lines]

    files = {
        f"{name}.h": source(grad.lines()),
        f"{stem}_backward.yaml": [f"# {origin}", *operator.entry.lines()],
    }
    if entry is None and forward:
        files[f"{stem}_decomp.h"] = source(Decomposition(operator, forward, api).lines())
        files[f"{stem}_ops.yaml"] = [f"# {origin}", *_forward_entry(operator, forward)]
    if has_header := any(include in lines for lines in files.values()):
        files[HEADERS[api]] = header_lines(api)
    note = note_lines(operator, api, entry is None, has_header, grad.caveats())
    files[f"{stem}_paddle.md"] = note
    return {file: "\n".join(lines) + "\n" for file, lines in files.items()}


def known_entry(rule: Rule) -> Entry | None:
    """The entry that a rule is checked by."""
    return listed.entry if (listed := listed_for(rule)) else builtin_entry(rule)


def split_api(options: Mapping[str, Any]) -> tuple[str | None, dict[str, Any]]:
    """The option `paddle_api`, and the rule's own."""
    own = dict(options)
    api = own.pop("paddle_api", None)
    if api not in (None, *PRINTERS):
        raise OptionError(f"paddle_api must be {' or '.join(PRINTERS)}, not {api!r}")
    return api, own


def operator_for(
    rule: Rule, options: Mapping[str, Any], entry: Entry | None, bind: Mapping[str, str]
) -> Operator:
    """With no entry, the operator gets a signature of its own."""
    if not isinstance(bind, Mapping) or not all(isinstance(each, str) for each in bind.values()):
        raise OptionError(f"bind must be a dict from the entry's names to the rule's, not {bind!r}")
    if entry is not None:
        return Operator(rule_for(rule, entry, options, bind), options, entry, bind)
    if bind:
        raise OptionError("--bind matches the names of an entry: give one with --signature")
    return generated_operator(rule, options)


def read_signature(signature: str | PathLike[str], rule: Rule) -> Entry:
    """A string of several lines is the entry itself; anything else names its file."""
    if not isinstance(signature, str | PathLike):
        raise OptionError(f"signature must be an entry's text or a path, not {signature!r}")
    if isinstance(signature, str) and len(signature.splitlines()) > 1:
        text = signature
    else:
        text = read_text(Path(signature))
    return parse_entry(text, f"{cpp_identifier(rule.name)}_grad")


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise OptionError(f"cannot read {path}: {error.strerror}") from None
    # Windows PowerShell redirects output as UTF-16. Other encodings differ only in comments.
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    return data.decode(encoding, errors="replace")


def _forward_entry(operator: Operator, forward: ForwardEntry) -> list[str]:
    meanings = {name: operator.meaning(name) for name in forward.results}
    saved = [
        name
        for name, each in meanings.items()
        if each and each.kind == "value" and each.name not in operator.layer.outputs
    ]
    return [
        f"- op : {forward.name}",
        *field_lines(args=parameter_list(forward.parameters), output=result_list(forward.results)),
        *("  infer_meta :", f"    func : {camel_case(forward.name)}InferMeta"),
        *("  kernel :", f"    func : {forward.name}"),
        *field_lines(
            optional=", ".join(operator.entry.optional),
            intermediate=", ".join(saved),
            backward=operator.entry.name,
        ),
    ]
