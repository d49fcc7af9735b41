"""Reads and writes the files that hold a matrix or a mask function, each with its own library."""

from __future__ import annotations

import os
import reprlib
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from tokenize import TokenError
from typing import BinaryIO

import numpy as np
from numpy.lib.format import open_memmap
from scipy import sparse

from layoutc.errors import SpecError
from layoutc.expression import storage
from layoutc.expression.program import Program
from layoutc.language.matrices import MatrixData, check_size, matrix_from_coordinates, matrix_from_object
from layoutc.language.matrix_market import read_matrix_market

_HOW_TO_SAVE = (
    "Write it with numpy.save (.npy), numpy.savez or scipy.sparse.save_npz (.npz), or scipy.io.mmwrite (.mtx)."
)
_UNREADABLE = (
    OSError,
    EOFError,
    ValueError,
    LookupError,
    TypeError,
    ArithmeticError,
    AttributeError,
    MemoryError,
    SyntaxError,
    RuntimeError,
    TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def is_matrix_file(path: Path) -> bool:
    return _reader_of(path) is not None


def matrix_from_file(path: Path) -> MatrixData:
    read, shown = _reader_of(path), repr(str(path)[:500])
    if read is None:
        raise SpecError(f"{shown} ends in none of {', '.join(_READERS)}", field="file", fix=_HOW_TO_SAVE)
    _existing(path)
    try:
        return read(path)
    except SpecError as error:
        raise SpecError(f"in {shown}, {error.problem}", field="file", fix=error.fix) from None
    except _UNREADABLE as error:
        raise SpecError(f"cannot read {shown} ({error})", field="file", fix=_HOW_TO_SAVE) from None


def array_from_npy(path: Path) -> np.ndarray:
    """Read-only, and never unpickled."""
    shown = repr(str(path)[:500])
    if not os.path.isfile(path):  # noqa: PTH113
        raise ValueError(f"there is no file {shown}")
    try:
        return open_memmap(path, mode="r")
    except _UNREADABLE as error:
        reason = " ".join(str(error).split())[:200]
        raise ValueError(f"cannot read {shown} ({reason}). Write one array with numpy.save.") from None


def program_from_file(path: Path) -> Program:
    shown = _existing(path)
    try:
        _check_unpacked_size(path)
        with np.load(path, allow_pickle=False) as arrays:
            return storage.from_arrays(arrays)
    except _UNREADABLE as error:
        reason = " ".join(str(error).split())[:200]
        raise SpecError(
            f"cannot read {shown} ({reason})", field="file", fix="Only lc.save writes such a file."
        ) from None


def _existing(path: Path) -> str:
    """As a message shows it."""
    shown = repr(str(path)[:500])
    # Unlike Path.is_file, this also answers for names that no file can have.
    if not os.path.isfile(path):  # noqa: PTH113
        raise SpecError(f"there is no file {shown}", field="file", fix="In a spec, paths start from the spec's folder.")
    return shown


def write_npz(data: MatrixData | Program, stream: BinaryIO) -> None:
    """A matrix is in SciPy's format: CSR for one head, 3-D COO for several."""
    if isinstance(data, Program):
        np.savez_compressed(stream, **storage.to_arrays(data))  # type: ignore[arg-type]
        return
    if len(data.heads) == 1:
        sparse.save_npz(stream, data.heads[0])
        return
    coords = np.concatenate(
        [np.stack([np.full(head.nnz, index, np.int32), *head.tocoo().coords]) for index, head in enumerate(data.heads)],
        axis=1,
    )
    shape = (len(data.heads), *data.shape)
    values = np.ones(coords.shape[1], bool)
    np.savez_compressed(stream, format=b"coo", shape=shape, coords=coords, data=values, _is_array=True)


def _read_npy(path: Path) -> MatrixData:
    # Mapping the file checks its size against its header before anything is allocated.
    return matrix_from_object(open_memmap(path, mode="r"))


def _check_unpacked_size(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        check_size(sum(member.file_size for member in archive.infolist()))


def _read_npz(path: Path) -> MatrixData:
    _check_unpacked_size(path)
    with np.load(path, allow_pickle=False) as arrays:
        if len(arrays) == 1:
            return matrix_from_object(arrays[arrays.files[0]])
        if "format" not in arrays:
            raise SpecError(
                f"expected one array, got {len(arrays)}: {reprlib.repr(arrays.files)}",
                fix="Save the mask alone, or pass one of the arrays to lc.matrix.",
            )
        # Only recent releases of SciPy read their format for more than two axes themselves.
        if "coords" in arrays and len(arrays["shape"]) > 2:
            return matrix_from_coordinates(arrays["coords"], arrays["data"], arrays["shape"].tolist())
    source = sparse.load_npz(path)
    if hasattr(source, "check_format"):
        source.check_format(full_check=True)
    return matrix_from_object(source)


_READERS = {".npy": _read_npy, ".npz": _read_npz, ".mtx": read_matrix_market, ".mtx.gz": read_matrix_market}


def _reader_of(path: Path) -> Callable[[Path], MatrixData] | None:
    return next((read for suffix, read in _READERS.items() if path.name.lower().endswith(suffix)), None)
