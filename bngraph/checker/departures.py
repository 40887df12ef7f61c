"""Real calls that depart from the usual one, in dtypes, strides, flags or absent arguments."""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import replace

from bngraph.checker.arrays import UNUSUAL_STRIDES, Handover
from bngraph.checker.candidates import Candidate
from bngraph.frontends.traces import Circumstance

_MOST_CALLS = 48


def handovers(
    candidate: Candidate, circumstances: Collection[Circumstance]
) -> Iterator[tuple[Handover, str]]:
    """Calls that may bring these about, each with its description. The likeliest come first."""
    listed = sorted(circumstances)
    base = Handover(
        frozen=frozenset(each.frozen for each in listed if each.frozen),
        absent=frozenset(each.absent for each in listed if each.absent),
    )
    flags = [each.text for each in listed if each.frozen or each.absent]
    arrays = [name for name, value in candidate.takes.items() if value.dims]
    groups = [(arrays, "each array"), *(([name], name) for name in arrays)]
    dtypes = [
        (dict.fromkeys(names, dtype), f"{words} is {dtype}")
        for names, words in groups
        for dtype in dict.fromkeys(each.dtype for each in listed if each.dtype)
    ]
    strides = [
        (dict.fromkeys(names, kind), f"{words} is non-contiguous ({kind} strides)")
        for names, words in groups
        for kind in UNUSUAL_STRIDES
        if any(each.strides for each in listed)
    ]
    pairs = itertools.product(dtypes or [({}, "")], strides or [({}, "")])
    for (own_dtypes, first), (own_strides, second) in itertools.islice(pairs, _MOST_CALLS):
        if text := " and ".join(filter(None, [*flags, first, second])):
            yield replace(base, dtypes=own_dtypes, strides=own_strides), text


# Whatever a trace has asked, it is compared with real calls in these circumstances too.
ALWAYS_TRIED = (
    [Circumstance("", "", dtype="float32")],
    [Circumstance("", "", strides=True)],
)
