"""`layoutc import`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from layoutc.cli import output
from layoutc.cli.options import Json
from layoutc.importers.formats import import_file
from layoutc.spec import dumps
from layoutc.spec.values import Place, located


def import_config(
    config: Annotated[
        Path,
        typer.Argument(
            metavar="CONFIG",
            help="A transformers config.json, a ds_config.json or a GPT-NeoX YAML file.",
            show_default=False,
        ),
    ],
    as_json: Json = False,
) -> None:
    """Print the spec for a transformers, DeepSpeed or GPT-NeoX config.

    Where the spec differs from what that library computes, stderr says so. No code that the config names is run.
    """
    imported = import_file(config)
    with located(Place(str(config))):
        spec = dumps(imported.pattern)
    for note in imported.notes:
        output.note(note)
    for difference in imported.differences.values():
        output.warn(difference)
    if as_json:
        output.print_json(
            {"format": imported.format, "spec": spec, "differences": imported.differences, "notes": imported.notes}
        )
    else:
        output.say(spec.rstrip("\n"))
