"""Writes emitted files without harming anyone else's."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from bngraph.errors import OptionError
from bngraph.support.files import replacing
from bngraph.targets.layer import MARK


def write_files(files: Mapping[str, str], folder: Path) -> list[Path]:
    """Writes all of them, or none if one would replace a file that bngraph did not write."""
    paths = {folder / name: text for name, text in files.items()}
    try:
        for path in paths:
            if os.path.lexists(path) and not _is_ours(path):
                raise OptionError(
                    f"{path} exists and bngraph did not write it: move it, or choose another folder"
                )
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as drafts:
            for path, text in paths.items():
                file = drafts.enter_context(replacing(path))
                file.write(text.encode())
                file.flush()
    except OSError as error:
        raise OptionError(f"cannot write to {folder}: {error.strerror}") from None
    return list(paths)


def _is_ours(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return MARK.encode() in file.readline(200)
