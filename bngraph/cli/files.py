"""Reads `.npz` archives, and writes files whole or not at all."""

import os
import secrets
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from bngraph.errors import ArrayError, OptionError
from bngraph.graph.evaluation import Array


def read_archive(path: Path) -> dict[str, Array]:
    """Nothing is unpickled."""
    try:
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise ArrayError(
                    f"{path} is damaged, or is no .npz archive: write it with numpy.savez"
                )
            file.seek(0)
            with np.load(file, allow_pickle=False) as archive:
                members = {name: archive[name] for name in archive.files}
    except ArrayError:
        raise
    except OSError as error:
        raise ArrayError(f"cannot read {path}: {error.strerror or error}") from None
    except Exception as error:  # zipfile, zlib and NumPy's header parser each have their own
        raise ArrayError(
            f"{path} is damaged, or holds something other than arrays of numbers ({error}): "
            "write it again with numpy.savez"
        ) from None
    return {
        name: array.astype(array.dtype.newbyteorder("="), copy=False)
        for name, array in members.items()
        if isinstance(array, np.ndarray)
    }


def write_archive(path: Path, arrays: Mapping[str, Array]) -> None:
    """The format has no bfloat16, so such arrays are widened to float32, which loses nothing."""
    # `numpy.savez` would take an array named `file` for its own argument.
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.astype(np.float32) if array.dtype.kind == "V" else array)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once all of it is written."""
    target = path.resolve()
    draft = target.with_name(f".bngraph-{secrets.token_hex(4)}")
    try:
        if target.exists() and not target.is_file():
            raise OptionError(f"cannot write {path}: it exists, and is not a plain file")
        with draft.open("xb") as file:
            yield file
        os.replace(draft, target)
    except OSError as error:
        raise OptionError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        if draft.exists():
            draft.unlink()
