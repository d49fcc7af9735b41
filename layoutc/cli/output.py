"""All that commands print. Results go to stdout and the rest to stderr; no text is ever read as markup or escapes."""

from __future__ import annotations

import json
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from layoutc.text import printable

T = TypeVar("T")
_WIDTH_OF_A_PIPE = 160


def console(*, stderr: bool = False) -> Console:
    """Made for each use, as the streams may be replaced."""
    stream = sys.stderr if stderr else sys.stdout
    if getattr(stream, "errors", None) == "strict" and hasattr(stream, "reconfigure"):
        stream.reconfigure(errors="backslashreplace")
    made = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not made.is_terminal:
        made.width = max(made.width, _WIDTH_OF_A_PIPE)
    return made


def say(text: object = "", style: str = "") -> None:
    """Prints lines as they are, unwrapped. Pass a spec's own text through `printable`, lest it start a line."""
    console().print(Text(printable(text, keep="\n"), style), soft_wrap=True)


def note(text: object) -> None:
    _to_stderr("note", "cyan", text)


def warn(text: object) -> None:
    _to_stderr("warning", "bold yellow", text)


def error(text: object) -> None:
    _to_stderr("error", "bold red", text)


def _to_stderr(label: str, style: str, text: object) -> None:
    message = printable(text, keep="\n").replace("\n", "\n  ")
    console(stderr=True).print(Text.assemble((f"{label}: ", style), message), soft_wrap=True)


def print_json(facts: object) -> None:
    print(json.dumps(facts, indent=2, allow_nan=False))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], *, left: Collection[int] = (0,)) -> None:
    """The columns numbered in `left` hold words, and the others figures."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for nth, header in enumerate(headers):
        table.add_column(Text(printable(header)), justify="left" if nth in left else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    _print_trimmed(table)


def print_facts(facts: Iterable[tuple[str, object]]) -> None:
    """Labels, each with its value beside it."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for label, value in facts:
        table.add_row(Text(printable(label)), Text(printable(value)))
    _print_trimmed(table)


def _print_trimmed(table: Table) -> None:
    stdout = console()
    with stdout.capture() as captured:
        stdout.print(table)
    for line in captured.get().splitlines():
        print(line.rstrip(" "))


def track(steps: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Yields `steps` under a progress bar, which shows only if stderr is a terminal. Print results afterwards."""
    with _progress(BarColumn(), MofNCompleteColumn()) as progress:
        yield from progress.track(steps, total=total, description=printable(description))


@contextmanager
def working(description: str) -> Iterator[None]:
    """A spinner and a clock, for one long step."""
    with _progress() as progress:
        progress.add_task(printable(description), total=None)
        yield


def _progress(*columns: BarColumn | MofNCompleteColumn) -> Progress:
    stderr = console(stderr=True)
    return Progress(
        SpinnerColumn(),
        TextColumn("{task.description}", markup=False),
        *columns,
        TimeElapsedColumn(),
        console=stderr,
        transient=True,
        redirect_stdout=False,
        disable=not stderr.is_terminal,
    )
