"""Plain text tables, as wide as their content whatever the terminal."""

from __future__ import annotations

from collections.abc import Mapping, Sequence


def table(title: str, rows: Sequence[Mapping[str, str]]) -> str:
    """Rows map column headings to cells. A missing cell shows as a dash."""
    lines = _lines(rows)
    first, *others = (max(map(len, column)) for column in zip(*lines, strict=True))
    body = ["  ".join([line[0].ljust(first), *map(str.rjust, line[1:], others)]) for line in lines]
    return "\n".join(["", title, *body])


def markdown(title: str, rows: Sequence[Mapping[str, str]]) -> str:
    """The same, to paste into the docs."""
    headings, *body = _lines(rows)
    rule = ["---", *["---:"] * (len(headings) - 1)]
    return "\n".join(["", title, "", *(f"| {' | '.join(line)} |" for line in (headings, rule, *body))])


def _lines(rows: Sequence[Mapping[str, str]]) -> list[list[str]]:
    headings = list(dict.fromkeys(heading for row in sorted(rows, key=len, reverse=True) for heading in row))
    return [headings, *([row.get(heading, "-") for heading in headings] for row in rows)]
