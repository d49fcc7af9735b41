"""What an import gives."""

from __future__ import annotations

from dataclasses import dataclass

from layoutc.language.nodes import Pattern


@dataclass(frozen=True)
class Imported:
    format: str
    pattern: Pattern
    differences: dict[str, str]
    """Where the pattern is not what the config's library computes, by topic."""
    notes: list[str]
    """What in the file has no effect, or was read by a guess."""
