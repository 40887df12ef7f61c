"""Writes emitted files without harming anyone else's."""

import os
from collections.abc import Mapping
from pathlib import Path

from bngraph.errors import OptionError
from bngraph.targets.layer import MARK


def write_files(files: Mapping[str, str], folder: Path) -> list[Path]:
    """Writes all of them, or none if one would replace a file that bngraph did not write."""
    paths = {folder / name: text for name, text in files.items()}
    drafts = {path: path.with_name(f".{path.name}.{os.getpid()}.draft") for path in paths}
    try:
        for path in paths:
            if os.path.lexists(path) and not _is_ours(path):
                raise OptionError(
                    f"{path} exists and bngraph did not write it: move it, or choose another folder"
                )
        folder.mkdir(parents=True, exist_ok=True)
        try:
            for path, text in paths.items():
                drafts[path].write_bytes(text.encode())
            for path, draft in drafts.items():
                draft.replace(path)
        finally:
            for draft in drafts.values():
                draft.unlink(missing_ok=True)
    except OSError as error:
        raise OptionError(f"cannot write to {folder}: {error.strerror}") from None
    return list(paths)


def _is_ours(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return MARK.encode() in file.readline(200)
