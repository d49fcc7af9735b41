"""What the commands that report on masks share: choosing the heads, and naming the masks."""

from __future__ import annotations

from pathlib import Path

from layoutc.cli import output
from layoutc.estimator.heads import HeadCycle
from layoutc.inspection.variants import Variant
from layoutc.language.nodes import Pattern
from layoutc.layout.request import Request
from layoutc.spec.header import read_header
from layoutc.text import counted, printable

_LONGEST_NAME = 60


def heads_or_cycle(pattern: Pattern, heads: int | None, layer: int | None, inputs: object = None) -> int:
    return heads or HeadCycle.of(pattern, layer, inputs).heads


def query_position(given: int, request: Request) -> int:
    positions = range(request.q_offset, request.q_offset + request.seq_len)
    if given not in positions and not -len(positions) <= given < 0:
        raise ValueError(f"--query {given} is not among the queries, at positions {positions[0]} to {positions[-1]}")
    return positions[given] if given < 0 else given


def heading(spec: str, variants: list[Variant]) -> str:
    request = variants[0].request
    name = printable(read_header(spec).name or Path(spec).name)
    name = name if len(name) <= _LONGEST_NAME else name[:_LONGEST_NAME] + "..."
    sizes = counted(request.seq_len, "token")
    if request.kv_len != request.seq_len:
        sizes = f"{counted(request.seq_len, 'query', 'queries')}, {counted(request.kv_len, 'key')}"
    return f"{name}: {sizes}" + (f", {request.heads} heads" if request.heads > 1 else "")


def note_heads_taken(pattern: Pattern, heads: int | None, layer: int | None, inputs: object = None) -> None:
    """Comes after the work, so that an error stands alone."""
    if heads is None and (taken := HeadCycle.of(pattern, layer, inputs).describe()):
        output.note(f"this is for {taken}. Pass --heads for another number.")


def note_left_out(shown: int, total: int) -> None:
    if shown < total:
        output.note(f"these are the first {shown} of {total} distinct masks. Choose others with --head or --layer.")
