"""Layouts by request: a bounded cache in memory, in front of a bounded one on disk.

The disk cache takes no locks. Entries are renamed into place whole, and any that cannot be used is rebuilt.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import stat
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from layoutc import limits
from layoutc.atomic import TEMPORARY_SUFFIX, write_atomically
from layoutc.language.unused import warn_of_unused_heads
from layoutc.layout import file
from layoutc.layout.contents import Contents
from layoutc.layout.layout import Layout
from layoutc.layout.request import Request
from layoutc.lru import LruCache

_ENTRY_SUFFIX = ".layout"
_SOURCE_SUFFIX = ".py"
_VERDICTS_SUFFIX = ".json"
_SUFFIX_OF_FOLDER = {"layouts": _ENTRY_SUFFIX, "sources": _SOURCE_SUFFIX, "verdicts": _VERDICTS_SUFFIX}
_ABANDONED_AFTER_SECONDS = 3600

_memory = LruCache(limits.MAX_LAYOUTS_IN_MEMORY, limits.MAX_LAYOUT_BYTES_IN_MEMORY)
_troubled_folders: set[Path] = set()


@dataclass(frozen=True)
class CacheFile:
    """`kind` is "layout", "source", "verdict", or "abandoned" for what a killed writer left."""

    path: Path
    kind: str
    size: int
    last_used_ns: int


def cached_layout(request: Request, build: Callable[[Request], Contents]) -> Layout:
    shared = request.without_layer()
    layout = _memory.get(shared, lambda: Layout(_through_disk(shared, build)))
    return layout if request.layer is None else layout.labelled(request)


def clear_memory() -> None:
    _memory.clear()


def cache_folder() -> Path:
    if chosen := os.environ.get("LAYOUTC_CACHE_DIR"):
        return Path(chosen).expanduser()
    # Unlike Path.home, this does not raise for a user without a home, as in some containers.
    home = Path(os.path.expanduser("~"))  # noqa: PTH111
    if sys.platform == "win32":
        return Path(os.environ.get("LOCALAPPDATA") or home / "AppData" / "Local") / "layoutc"
    if sys.platform == "darwin":
        return home / "Library" / "Caches" / "layoutc"
    return Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache") / "layoutc"


def store_source(source: str) -> Path:
    """Keeps generated source where people and profilers can read it. It is never run from there."""
    path = cache_folder() / "sources" / (hashlib.sha256(source.encode()).hexdigest() + _SOURCE_SUFFIX)
    with contextlib.suppress(OSError):
        if path.read_bytes() == source.encode():
            return path
    _store(path, len(source), lambda: write_atomically(path, source.encode(), durable=False))
    return path


def verdicts_path(name: str) -> Path:
    return cache_folder() / "verdicts" / (name + _VERDICTS_SUFFIX)


def store_verdicts(name: str, text: str) -> None:
    path = verdicts_path(name)
    _store(path, len(text), lambda: write_atomically(path, text.encode(), durable=False))


def entry_path(request: Request) -> Path:
    return cache_folder() / "layouts" / (_entry_name(request.without_layer()) + _ENTRY_SUFFIX)


def own_files(folder: Path) -> list[CacheFile]:
    """The most recently used first. Other files are not ours to touch, nor are those still being written."""
    found = []
    for subfolder, suffix in _SUFFIX_OF_FOLDER.items():
        whole = "[0-9a-f]{64}" + re.escape(suffix)
        for path in (folder / subfolder).glob("*"):
            is_whole = re.fullmatch(whole, path.name)
            if not (is_whole or re.fullmatch(rf"\.{whole}\.[0-9a-f]+{re.escape(TEMPORARY_SUFFIX)}", path.name)):
                continue
            with contextlib.suppress(FileNotFoundError):
                status = path.lstat()
                is_old = time.time() - status.st_mtime > _ABANDONED_AFTER_SECONDS
                if stat.S_ISREG(status.st_mode) and (is_whole or is_old):
                    kind = subfolder.removesuffix("s") if is_whole else "abandoned"
                    found.append(CacheFile(path, kind, status.st_size, status.st_mtime_ns))
    return sorted(found, key=lambda entry: (entry.last_used_ns, entry.path), reverse=True)


def _through_disk(request: Request, build: Callable[[Request], Contents]) -> Contents:
    path = entry_path(request)
    try:
        contents = file.read(path, request.pattern)
        if contents.request != request:
            raise ValueError(f"{path} is for other lengths or kernels")
    except (FileNotFoundError, NotADirectoryError):
        pass
    except (OSError, ValueError) as error:
        _warn_once(f"rebuilding a cache entry: {error}")
    else:
        with contextlib.suppress(OSError):
            os.utime(path)
        warn_of_unused_heads(request.pattern, request.heads, request.layer)
        return contents
    built = build(request)
    _store(path, built.nbytes, lambda: file.write(path, built, is_cache_entry=True))
    return built


def _entry_name(request: Request) -> str:
    sizes = (request.seq_len, request.kv_len, request.q_offset, request.heads, *request.kernels)
    return hashlib.sha256(repr((request.pattern.digest, sizes, file.VERSION, _planner_version())).encode()).hexdigest()


@functools.cache
def _planner_version() -> str:
    """The source of all that makes a layout, the cost models included. No one can forget to bump it."""
    package = Path(__file__).parent.parent
    digest = hashlib.sha256(sys.modules["layoutc"].__version__.encode())
    for stage in ("expression", "language", "compiler", "layout"):
        for path in sorted((package / stage).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _store(path: Path, size: int, write: Callable[[], None]) -> None:
    most_bytes = limits.max_cache_bytes()
    if size >= most_bytes:
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write()
        _evict(path.parent.parent, most_bytes)
    except OSError as error:
        _warn_once(f"cannot write to its cache, so later processes will compile again: {error}")


def _evict(folder: Path, most_bytes: int) -> None:
    """Removes the least recently used entries, and what killed writers left."""
    size = count = 0
    for entry in own_files(folder):
        if entry.kind != "abandoned":
            size, count = size + entry.size, count + 1
        if entry.kind == "abandoned" or size > most_bytes or count > limits.MAX_CACHE_ENTRIES:
            entry.path.unlink(missing_ok=True)


def _warn_once(message: str) -> None:
    folder = cache_folder()
    if folder not in _troubled_folders:
        _troubled_folders.add(folder)
        warnings.warn(f"layoutc: {message}. LAYOUTC_CACHE_DIR sets the cache's folder.", RuntimeWarning, stacklevel=2)
