"""Writes a file so that readers see the old contents or the new, and never a part."""

import uuid
from pathlib import Path

TEMPORARY_SUFFIX = ".tmp"


def write_atomically(path: Path, contents: bytes) -> None:
    temporary = path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex}{TEMPORARY_SUFFIX}")
    try:
        temporary.write_bytes(contents)
        temporary.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        if temporary.exists():
            temporary.unlink()
