"""The exceptions and warnings that layoutc defines."""

from __future__ import annotations

import inspect
import warnings

_LIBRARIES = ("layoutc", "torch", "transformers")


class SpecError(ValueError):
    """A pattern that is wrong as written, or that does not fit the lengths it is compiled for.

    `file`, `line` (from 1) and `field` say where, and are None when unknown. `fix` is the likely remedy.
    """

    def __init__(
        self,
        problem: str,
        *,
        field: str | None = None,
        fix: str | None = None,
        file: str | None = None,
        line: int | None = None,
    ) -> None:
        super().__init__(problem)
        self.problem = problem
        self.field = field
        self.fix = fix
        self.file = file
        self.line = line

    def __str__(self) -> str:
        place = ":".join(str(part) for part in (self.file, self.line) if part is not None)
        message = ": ".join(part for part in (place, self.field, self.problem) if part)
        return f"{message}. {self.fix}" if self.fix else message


class SparseMemoryWarning(UserWarning):
    """The chosen path needs more memory than fused dense attention would."""


class SparseSpeedWarning(UserWarning):
    """The chosen path is no faster than fused dense attention would be."""


def warn_at_caller(warning: Warning) -> None:
    """Points at the line that called into layoutc, or into a library that called it."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(warning, stacklevel=level)
