"""What `show` and `explain` share: finding the masks to report on, and naming them."""

from __future__ import annotations

from pathlib import Path

from layoutc.cli import output
from layoutc.inspection.variants import Variant
from layoutc.spec.header import read_header
from layoutc.text import counted, printable

_LONGEST_NAME = 60


def heading(spec: str, variants: list[Variant]) -> str:
    request = variants[0].request
    name = printable(read_header(spec).name or Path(spec).name)
    name = name if len(name) <= _LONGEST_NAME else name[:_LONGEST_NAME] + "..."
    sizes = counted(request.seq_len, "token")
    if request.kv_len != request.seq_len:
        sizes = f"{counted(request.seq_len, 'query', 'queries')}, {counted(request.kv_len, 'key')}"
    return f"{name}: {sizes}" + (f", {request.heads} heads" if request.heads > 1 else "")


def note_other_heads(variants: list[Variant]) -> None:
    if variants[0].request.heads == 1 and any(variant.heads for variant in variants):
        output.note("the pattern differs by head, and this is head 0 alone. Pass --heads for the others.")


def note_left_out(shown: int, total: int) -> None:
    if shown < total:
        output.note(f"these are the first {shown} of {total} distinct masks. Choose others with --head or --layer.")
