"""`layoutc cache`."""

from __future__ import annotations

import json
from datetime import datetime
from pathlib import Path
from typing import Any

import safetensors
import typer

from layoutc import limits
from layoutc.cli import output
from layoutc.cli.options import Json
from layoutc.layout.cache import CacheFile, cache_folder, own_files
from layoutc.text import counted, printable, readable_bytes

commands = typer.Typer(no_args_is_help=True, help="List, measure or clear the disk cache, in LAYOUTC_CACHE_DIR.")
_REQUEST_KEYS = ("seq_len", "kv_len", "q_offset", "heads", "layer", "pattern_digest")


@commands.command("list")
def list_entries(as_json: Json = False) -> None:
    """List the cached layouts, generated sources and verdicts on the Hopper kernels, the most recently used first."""
    entries = [_facts(entry) for entry in own_files(cache_folder())]
    if as_json:
        output.print_json(entries)
    elif entries:
        headers = ("file", "kind", "pattern", "queries", "keys", "heads", "layer", "size", "last used")
        output.print_table(headers, map(_row, entries), left=range(3))
    else:
        output.say(f"The cache in {printable(cache_folder())} is empty.")


@commands.command()
def size(as_json: Json = False) -> None:
    """Print the cache's folder, size and limit."""
    totals, limit = _totals(own_files(cache_folder())), limits.max_cache_bytes()
    if as_json:
        output.print_json(totals | {"max_bytes": limit})
    else:
        output.say(f"{_in_words(totals)}; the limit is {readable_bytes(limit)}.")


@commands.command()
def clear(as_json: Json = False) -> None:
    """Remove layoutc's own files from the cache. Anything else in its folder stays.

    Verdicts go too, so Hopper kernels that had been compared with the portable ones are compared again.
    """
    entries = own_files(cache_folder())
    for entry in entries:
        entry.path.unlink(missing_ok=True)
    if as_json:
        output.print_json(_totals(entries))
    else:
        output.say(f"Removed {_in_words(_totals(entries))}.")


def _totals(entries: list[CacheFile]) -> dict[str, Any]:
    return {"folder": str(cache_folder()), "files": len(entries), "bytes": sum(entry.size for entry in entries)}


def _in_words(totals: dict[str, Any]) -> str:
    return f"{counted(totals['files'], 'file')} ({readable_bytes(totals['bytes'])}) in {printable(totals['folder'])}"


def _facts(entry: CacheFile) -> dict[str, Any]:
    last_used = datetime.fromtimestamp(entry.last_used_ns / 1e9).astimezone().isoformat(timespec="seconds")
    facts = {"file": str(entry.path), "kind": entry.kind, "bytes": entry.size, "last_used": last_used}
    if entry.kind != "layout":
        return facts
    try:
        # The header alone: listing must not read gigabytes of tables.
        with safetensors.safe_open(entry.path, framework="np") as stored:
            manifest = json.loads(stored.metadata()["manifest"])
        return facts | {key: manifest[key] for key in _REQUEST_KEYS}
    except (safetensors.SafetensorError, OSError, ValueError, LookupError, TypeError):
        return facts | {"kind": "unreadable"}


def _row(facts: dict[str, Any]) -> tuple[object, ...]:
    sizes = ("" if facts.get(key) is None else facts[key] for key in ("seq_len", "kv_len", "heads", "layer"))
    name, pattern = Path(facts["file"]).name[:8], str(facts.get("pattern_digest", ""))[:8]
    return (
        name,
        facts["kind"],
        pattern,
        *sizes,
        readable_bytes(facts["bytes"]),
        facts["last_used"][:16].replace("T", " "),
    )
