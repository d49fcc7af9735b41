"""Argument types that the benchmark commands share."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Collection


def at_least(minimum: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"expected {minimum} or more, got {text}")
        return int(text)

    return integer


def one_of(names: Collection[str]) -> Callable[[str], str]:
    """In place of `choices`, which before Python 3.12 refuses an empty list of positional arguments."""

    def name(text: str) -> str:
        if text not in names:
            raise argparse.ArgumentTypeError(f"expected one of {', '.join(names)}; got {text!r}")
        return text

    return name


def parser_of_parts(
    package: str, description: str | None, parts: Collection[str], rounds: int
) -> argparse.ArgumentParser:
    """For a command whose `description` has a line for each of its `parts`."""
    parser = argparse.ArgumentParser(
        f"python -m benchmarks.{package}", description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", type=one_of(parts), help="default: all")
    parser.add_argument("--toy", action="store_true", help="use sizes that a CPU gets through")
    add_rounds(parser, rounds)
    add_deadline(parser)
    return parser


def add_deadline(parser: argparse.ArgumentParser) -> None:
    help_text = "for the run; what is not ready by then fails, and the rest is reported (default: %(default)s)"
    parser.add_argument("--deadline", type=at_least(1), default=1800, metavar="SECONDS", help=help_text)


def add_rounds(parser: argparse.ArgumentParser, default: int) -> None:
    parser.add_argument("--rounds", type=at_least(1), default=default, help="timed runs of each (default: %(default)s)")
