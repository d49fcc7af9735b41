"""What `layoutc bench` measures, and its rows as CSV. Nothing here imports torch."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Literal

from layoutc.atomic import write_atomically
from layoutc.text import printable

OURS = "layoutc"
FLASH, FLASH_DETERMINISTIC = FLASH_MODES = ("flash4", "flash4_deterministic")
PEERS = ("naive", "sdpa", "dense", "flex", *FLASH_MODES)
FLASH_PACKAGE = "flash-attn-4"
Status = Literal["ok", "wrong result", "out of memory", "cannot run"]


@dataclass(frozen=True)
class Case:
    seq_len: int
    batch: int
    heads: int
    head_dim: int
    dtype: str


@dataclass(frozen=True)
class Result:
    """One contender in one case. A ratio is its figure over layoutc's, so above 1 layoutc is ahead."""

    contender: str
    status: Status
    forward_ms: float | None = None
    backward_ms: float | None = None
    peak_bytes: int | None = None
    forward_ratio: float | None = None
    backward_ratio: float | None = None
    peak_ratio: float | None = None
    error: float | None = None
    note: str = ""

    def over(self, ours: Result) -> Result:
        return replace(
            self,
            forward_ratio=_ratio(self.forward_ms, ours.forward_ms),
            backward_ratio=_ratio(self.backward_ms, ours.backward_ms),
            peak_ratio=_ratio(self.peak_bytes, ours.peak_bytes),
        )


Results = dict[Case, list[Result]]
Row = dict[str, str | float | None]


def flash_version() -> str | None:
    """None where FlashAttention-4 is not installed. Its module's name proves nothing: FlashAttention-2 shares it."""
    return next((package.version for package in metadata.distributions(name=FLASH_PACKAGE)), None)


def as_rows(results: Results, spec: str, device: str) -> list[Row]:
    """The keys are public: they are the CSV's columns and the JSON's keys."""
    return [
        {"spec": spec, "device": device} | asdict(case) | asdict(result)
        for case, members in results.items()
        for result in members
    ]


def write_csv(path: Path, rows: Sequence[Row]) -> None:
    text = io.StringIO()
    # With all text in quotes, a spreadsheet that divides cells at semicolons cannot start a formula within one.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(rows[0])
    writer.writerows(_cells(row.values()) for row in rows)
    write_atomically(path, text.getvalue().encode(), durable=True)


def _cells(values: Iterable[str | float | None]) -> Iterable[str | float | None]:
    for value in values:
        if isinstance(value, str):
            text = printable(value)
            yield f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
        else:
            yield float(f"{value:.5g}") if isinstance(value, float) else value


def _ratio(theirs: float | None, ours: float | None) -> float | None:
    return theirs / ours if theirs and ours else None
