"""Reads a MatrixMarket file with SciPy, once it is known to be one that SciPy reads safely and rightly."""

from __future__ import annotations

import gzip
import io
import re
from pathlib import Path

from layoutc import limits
from layoutc.errors import SpecError
from layoutc.language.matrices import MatrixData, check_sides, check_size, matrix_from_object

_HEADER_BYTES = 1 << 24
_BYTES_PER_ENTRY = 256
_COMMENTS = re.compile(rb"(?:\s*+%.*+)*+")
# SciPy reads a number up to the first character that it does not expect, and so would take 0,5 for 0.
_NOT_IN_INTEGERS = re.compile(rb"[^-+0-9\s]")
_NOT_IN_REALS = re.compile(rb"[^-+0-9\s.A-Za-z]")


def read_matrix_market(path: Path) -> MatrixData:
    from scipy.io import mminfo, mmread

    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as stream:
        text = stream.read(_HEADER_BYTES)
        rows, columns, entries, storage, field, symmetry = mminfo(io.BytesIO(text))
        check_sides((rows, columns))
        if symmetry != "general" and rows != columns:
            raise SpecError(f"a {symmetry} matrix must be square, got {rows} x {columns}")
        # SciPy allocates what the header announces: eight bytes for each value, and eight for its two indices.
        check_size(8 * entries if storage == "array" else 16 * entries * (1 if symmetry == "general" else 2))
        # Without the newline, SciPy crashes the process on a last line that ends in a space.
        text += stream.read(min(_BYTES_PER_ENTRY * entries, limits.max_table_bytes())) + b"\n"
        if stream.read(1):
            raise SpecError(f"there is more text than {entries:,} entries take, or than the table limit allows")
    _check_numbers(text, field)
    return matrix_from_object(mmread(io.BytesIO(text)))


def _check_numbers(text: bytes, field: str) -> None:
    comments = _COMMENTS.match(text)
    assert comments is not None
    if stray := (_NOT_IN_INTEGERS if field.endswith("integer") else _NOT_IN_REALS).search(text, comments.end()):
        line = text.count(b"\n", 0, stray.start()) + 1
        raise SpecError(
            f"line {line} holds {stray[0].decode('latin-1')!a}, which does not belong in a file of the type `{field}`",
            fix="Put spaces between numbers. Fractions take a point, and `real` in the first line.",
        )
