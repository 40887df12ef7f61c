"""Which axes the sizes of a C function span, going by the names that such code gives them."""

from collections.abc import Sequence

from bngraph.checker import names
from bngraph.checker.reference import Reference
from bngraph.errors import OptionError
from bngraph.frontends.axes import Dim, flat

_BATCH = ("n", "b", "m", "bt", "batch", "batchsize", "num", "rows", "outer", "tokens", "samples")
_FEATURES = (
    "c", "d", "dim", "channels", "filters", "cols", "columns", "features", "hidden", "hiddensize",
    "hiddendim", "dmodel", "embd", "embeddim", "classes", "v", "width",
)  # fmt: skip
_OTHERS = (
    "t", "l", "s", "hw", "seq", "seqlen", "spatial", "spatialdim", "spatialsize", "inner", "area",
    "h", "height", "w",
)  # fmt: skip
_TOTAL = ("count", "size", "numel", "total", "len", "length", "elements")


def _role(name: str, all_names: Sequence[str]) -> tuple[str, ...] | None:
    bare, *others = (each.replace("_", "").lower() for each in (name, *all_names))
    if bare == "n" and "m" in others:
        return _FEATURES
    if bare == "width" and "height" in others:
        return _OTHERS
    spellings = (bare, bare.removeprefix("num"), bare.removeprefix("n"), bare.removesuffix("num"))
    roles = (_BATCH, _FEATURES, _OTHERS, _TOTAL)
    return next((role for each in spellings for role in roles if each in role), None)


def spans_of(integers: Sequence[str], reference: Reference) -> dict[str, Dim]:
    """Those that are sizes. It raises if they do not fit the rank of `reference`."""
    dims, parameters = reference.first.dims, list(reference.having("param").values())
    features = flat(parameters[0].dims) if parameters else ("c",) * (("c",) in dims) or dims[-1]
    rest = [dim for dim in dims if not set(dim) & set(features)]
    own = [name for name in reference.lengths if len(name) > 1]
    roles = {name: _role(name, integers) for name in integers if not names.meaning(name, own, ())}
    leading = [name for role in (_BATCH, _OTHERS) for name in roles if roles[name] is role]
    if len(dims) == 1 and not parameters:
        rest = list(dims) if leading and _FEATURES not in roles.values() else []
    if len(leading) > len(rest):
        raise OptionError(
            f"the sizes {', '.join(leading)} do not fit the rule's axes: say what each spans, as "
            f"in --bind {leading[-1]}=H*W"
        )
    spans = dict(zip(leading, rest, strict=False))
    whole = {_FEATURES: features, _TOTAL: flat(dims)}
    return spans | {name: whole[role] for name, role in roles.items() if role in whole}
