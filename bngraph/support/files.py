"""Writes a file whole or not at all."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from bngraph.errors import OptionError


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once all of it is written."""
    target = path.resolve()
    draft = target.with_name(f".bngraph-{secrets.token_hex(8)}")
    try:
        if target.exists() and not target.is_file():
            raise OptionError(f"cannot write {path}: it exists, and is not a plain file")
        with draft.open("xb") as file:
            yield file
        draft.replace(target)
    except OSError as error:
        raise OptionError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        if draft.exists():
            draft.unlink()
