"""Finds the preset or the file that a name stands for."""

from __future__ import annotations

import os
from dataclasses import dataclass
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path

from layoutc import limits
from layoutc.errors import SpecError
from layoutc.language.data_files import is_matrix_file
from layoutc.spec.decoding import clean_text
from layoutc.spec.syntax import Document, parse
from layoutc.spec.values import normal_name, suggest


@dataclass(frozen=True)
class Source:
    """`identity` is the same for every way to reach the spec. Its own paths start from `folder`."""

    file: Traversable
    identity: str
    folder: Path

    def read(self) -> Document:
        name = str(self.file)
        try:
            with self.file.open("rb") as stream:
                saved = stream.read(limits.MAX_SPEC_BYTES + 1)
        except OSError as error:
            raise SpecError(f"cannot be read ({error.strerror})", file=name) from None
        return parse(clean_text(saved, name), name)


def preset_names() -> list[str]:
    """The names that `load` and `use` take in place of a path."""
    return sorted(file.name.removesuffix(".yaml") for file in _presets().iterdir() if file.name.endswith(".yaml"))


def find(name: str | os.PathLike[str], folder: Path) -> Source:
    """A preset wins over a file of the same bare name, so a spec means the same in every working directory."""
    if isinstance(name, str) and (preset := normal_name(name)).isidentifier() and preset in preset_names():
        return Source(_presets() / f"{preset}.yaml", preset, folder)
    path = folder / name
    # Unlike Path.is_file, this also answers for names that no file can have.
    if not os.path.isfile(path):  # noqa: PTH113
        raise _not_found(path, os.fspath(name))
    if is_matrix_file(path):
        raise SpecError(f"{str(path)!r} is a matrix, not a spec", fix="Name it in `matrix: {file: ...}`.")
    return Source(path, str(path.parent.resolve() / path.name), path.parent)


def _presets() -> Traversable:
    return resources.files("layoutc.patterns")


def _not_found(path: Path, name: str) -> SpecError:
    shown = repr(str(path)[:500])
    if os.path.exists(path):  # noqa: PTH110
        return SpecError(f"{shown} is not a regular file", fix="Name a .yaml or .json file, or a preset.")
    known = preset_names() if Path(name).name == name else []
    try:
        known += sorted(file.name for file in path.parent.iterdir() if file.suffix in (".yaml", ".yml", ".json"))
    except (OSError, ValueError):
        return SpecError(f"there is no file {shown}", fix="Check its folder.")
    printable = [candidate for candidate in known if candidate.isprintable()]
    return SpecError(f"there is no preset or file {shown}", fix=suggest(path.name, printable) if printable else None)
