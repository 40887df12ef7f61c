"""Lookups for a hot path."""

import threading
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, TypeVar

_Kept = TypeVar("_Kept")
_MOST_ENTRIES = 512
_lock = threading.Lock()


def remember(memo: dict[Any, _Kept], key: Any, value: _Kept) -> _Kept:
    """Adds an entry, in place of the oldest if the memo is full."""
    with _lock:
        if len(memo) >= _MOST_ENTRIES:
            del memo[next(iter(memo))]
        return memo.setdefault(key, value)


def picker(keys: Sequence[Any]) -> Callable[[Any], tuple[Any, ...]]:
    """`itemgetter`, but one that always gives a tuple."""
    if len(keys) == 1:
        (key,) = keys
        return lambda items: (items[key],)
    return itemgetter(*keys) if keys else lambda _: ()
