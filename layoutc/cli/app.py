"""Gathers the commands, and turns their exceptions and warnings into messages."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

import layoutc
from layoutc.cli import cache, output
from layoutc.cli.bench import bench
from layoutc.cli.compile import compile_layouts
from layoutc.cli.emit import emit
from layoutc.cli.estimate import estimate
from layoutc.cli.explain import explain
from layoutc.cli.fit import fit
from layoutc.cli.import_config import import_config
from layoutc.cli.info import info
from layoutc.cli.presets import presets
from layoutc.cli.schema import schema
from layoutc.cli.show import show

app = typer.Typer(
    name="layoutc",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        output.say(f"layoutc {layoutc.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Inspect, compile and measure sparse attention patterns.

    SPEC is a YAML or JSON file, or the name of a preset. Try: `layoutc show bigbird --seq-len 1024`
    """


app.command()(show)
app.command()(explain)
app.command()(estimate)
app.command("compile")(compile_layouts)
app.command()(bench)
app.command()(emit)
app.command("import")(import_config)
app.command()(fit)
app.command()(presets)
app.command()(schema)
app.command()(info)
app.add_typer(cache.commands, name="cache")


def main(arguments: Sequence[str] | None = None, commands: typer.Typer = app) -> None:
    """Runs a command and exits: with 0, with 1 if it failed, or with 2 if the command line was wrong."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: output.warn(str(message).removeprefix("layoutc: "))
        try:
            commands(args=arguments, prog_name="layoutc")
        except Exception as error:
            if os.environ.get("LAYOUTC_TRACEBACK"):
                raise
            output.error(_describe(error))
            sys.exit(1)


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, MemoryError):
        return f"out of memory. {error}".strip()
    if isinstance(error, ValueError | OSError | RuntimeError | ImportError):
        return str(error)
    return f"{type(error).__name__}: {error}. This is a bug in layoutc; LAYOUTC_TRACEBACK=1 shows where."
