"""Compiled code on disk. Whatever goes wrong with it is a miss, never an error."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from bngraph.errors import OptionError
from bngraph.support.files import replacing

_SEAL_BYTES = hashlib.sha256().digest_size


def cache_key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def cache_folder() -> Path | None:
    if chosen := os.environ.get("BNGRAPH_CACHE_DIR"):
        return Path(chosen)
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "bngraph")
    except RuntimeError:  # a user with no home, as in some containers
        return None


class DiskCache:
    """Each entry is sealed by a checksum over its key and content, and appears by a rename."""

    def __init__(self, section: str) -> None:
        folder = cache_folder()
        self.folder = folder / section if folder else None

    def read(self, key: str) -> bytes | None:
        if self.folder is None:
            return None
        try:
            sealed = (self.folder / key).read_bytes()
        except OSError:
            return None
        content = sealed[_SEAL_BYTES:]
        return content if sealed[:_SEAL_BYTES] == _seal(key, content) else None

    def write(self, key: str, content: bytes) -> None:
        if self.folder is None:
            return
        with suppress(OSError, OptionError):
            self.folder.mkdir(parents=True, exist_ok=True)
            with replacing(self.folder / key) as file:
                file.write(_seal(key, content) + content)


def _seal(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()
