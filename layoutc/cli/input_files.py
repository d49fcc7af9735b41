"""`--input NAME=FILE.npy`: one sample's arrays for a pattern's inputs."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from layoutc.language.data_files import array_from_npy
from layoutc.language.inputs import refuse_unused, uses_in
from layoutc.language.narrowing import in_layer
from layoutc.language.nodes import Pattern
from layoutc.spec.values import quote

InputFiles = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        metavar="NAME=FILE.npy",
        help="One sample of one of the pattern's inputs, with a batch axis of 1. May be repeated.",
    ),
]


def load_inputs(given: Iterable[str] | None, pattern: Pattern, *layers: int | None) -> dict[str, np.ndarray]:
    """Requires those that these layers use. None stands for all layers."""
    paths = _parse(given or ())
    refuse_unused(pattern, paths)
    inputs = {}
    for name, path in paths.items():
        try:
            inputs[name] = array_from_npy(path)
        except ValueError as error:
            raise ValueError(f"--input {name}: {error}") from None
    for use in (use for layer in layers for use in uses_in(in_layer(pattern, layer))):
        name = use.node.name
        if name not in inputs:
            raise ValueError(f"the pattern has the input {name!r}, so pass --input {name}=FILE.npy")
        try:
            use.check_dtype(inputs[name].dtype.name)
        except TypeError as error:
            raise ValueError(str(error)) from None
    return inputs


def _parse(given: Iterable[str]) -> dict[str, Path]:
    paths: dict[str, Path] = {}
    for text in given:
        name, equals, file = (part.strip() for part in text.partition("="))
        if not (name and equals and file):
            raise typer.BadParameter(f"expected NAME=FILE.npy, got {quote(text)}", param_hint="'--input'")
        if name in paths:
            raise typer.BadParameter(f"{quote(name)} is given twice", param_hint="'--input'")
        # Most shells leave a ~ after = as it is. Unlike Path.expanduser, this keeps one that names no user.
        paths[name] = Path(os.path.expanduser(file))  # noqa: PTH111
    return paths
