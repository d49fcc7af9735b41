"""The layout file, for `Layout.save` and the disk cache. docs/formats.md describes it."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from scipy import sparse

from layoutc import spec
from layoutc.atomic import write_atomically
from layoutc.expression import storage
from layoutc.language.matrices import MatrixData
from layoutc.language.nodes import Data, Pattern
from layoutc.layout.contents import Contents, checksum
from layoutc.layout.validate import validate

FORMAT = "layoutc-layout"
VERSION = 1


def write(path: Path, contents: Contents, *, is_cache_entry: bool = False) -> None:
    """A cache entry leaves the pattern out: whoever looks it up has the pattern, which may hold large matrices."""
    manifest, arrays = contents.flatten()
    if is_cache_entry:
        manifest["pattern_digest"] = contents.request.pattern.digest
    else:
        manifest |= _flatten_pattern(contents.request.pattern, arrays)
    text = json.dumps(manifest)
    metadata = {"format": FORMAT, "version": str(VERSION), "manifest": text, "checksum": checksum(text, arrays)}
    write_atomically(path, safetensors.numpy.save(arrays, metadata), durable=not is_cache_entry)


def read(path: Path, pattern: Pattern | None = None) -> Contents:
    """Raises OSError if the file cannot be opened, and ValueError if it is not a sound layout."""
    with path.open("rb"):  # safetensors reports a missing permission or a folder in its own words.
        pass
    try:
        with safetensors.safe_open(path, framework="np") as stored:
            metadata = stored.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise ValueError("it holds something else")
            if metadata["version"] != str(VERSION):
                raise ValueError(f"its format version is {metadata['version']!r}, and this layoutc reads {VERSION}")
            arrays = {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118 (not a dict)
        if checksum(metadata["manifest"], arrays) != metadata["checksum"]:
            raise ValueError("its checksum does not match, so it is damaged")
        manifest = json.loads(metadata["manifest"])
        if pattern is None:
            pattern = _unflatten_pattern(manifest, arrays)
        elif manifest["pattern_digest"] != pattern.digest:
            raise ValueError("it is for another pattern")
        contents = Contents.unflatten(pattern, manifest, arrays)
        validate(contents)
    except _MALFORMED as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is not a usable layout file: {reason}") from None
    return contents


_MALFORMED = (
    safetensors.SafetensorError,
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    ArithmeticError,
    RecursionError,
)


def _flatten_pattern(pattern: Pattern, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    matrices: dict[str, Any] = {}
    stored: dict[int, str] = {}

    def store(head: sparse.csr_array) -> str:
        name = stored.setdefault(id(head), f"matrix.{len(stored)}")
        arrays[f"{name}.indptr"] = head.indptr.astype(np.int64, copy=False)
        arrays[f"{name}.indices"] = head.indices.astype(np.int32, copy=False)
        return name

    def name_data(data: Data) -> str:
        if isinstance(data, MatrixData):
            matrices[data.digest] = {"shape": list(map(int, data.shape)), "heads": list(map(store, data.heads))}
        else:
            arrays.update({f"function.{data.digest}.{name}": each for name, each in storage.to_arrays(data).items()})
        return data.digest

    return {"pattern": spec.to_plain(pattern, name_data), "matrices": matrices}


def _unflatten_pattern(manifest: dict[str, Any], arrays: dict[str, np.ndarray]) -> Pattern:
    def restore(name: str, shape: list[int]) -> sparse.csr_array:
        indices = arrays[f"{name}.indices"]
        head = sparse.csr_array((np.ones(len(indices), bool), indices, arrays[f"{name}.indptr"]), tuple(shape))
        head.check_format(full_check=True)
        return head

    def find_data(name: str) -> Data:
        prefix = f"function.{name}."
        if of_function := {key.removeprefix(prefix): each for key, each in arrays.items() if key.startswith(prefix)}:
            return storage.from_arrays(of_function)
        matrix = manifest["matrices"][name]
        return MatrixData.from_heads(restore(head, matrix["shape"]) for head in matrix["heads"])

    return spec.from_plain(manifest["pattern"], find_data)
