"""Reads and writes `.npz` archives."""

import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from bngraph.backends.libraries import numpy_dtype
from bngraph.errors import ArrayError
from bngraph.graph.evaluation import Array
from bngraph.support.files import replacing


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
        name: _native(array) for name, array in members.items() if isinstance(array, np.ndarray)
    }


def _native(array: Array) -> Array:
    """`numpy.savez` stores a bfloat16 as two bytes of no type."""
    if array.dtype == np.dtype("V2"):
        return array.view(numpy_dtype("bfloat16"))
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def write_archive(path: Path, arrays: Mapping[str, Array]) -> None:
    """The format has no bfloat16, so such arrays are widened to float32, which loses nothing."""
    # `numpy.savez` would take an array named `file` for its own argument.
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.astype(np.float32) if array.dtype.kind == "V" else array)
