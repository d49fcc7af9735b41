"""Runs the `layoutc` command within the test's process, as a user would see it."""

import contextlib
import io
import json
from dataclasses import dataclass

import typer

from layoutc.cli import app as cli


@dataclass
class Outcome:
    code: int
    out: str
    err: str


def run(*arguments, command=None):
    """`command` is a function to run in place of the registered ones; `arguments` then leave out its name."""
    commands = cli.app
    if command is not None:
        commands = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
        commands.command()(command)
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            cli.main([str(argument) for argument in arguments], commands)
        except SystemExit as stop:
            return Outcome(stop.code or 0, out.getvalue(), err.getvalue())
    raise AssertionError("the command returned without an exit status")


def succeeds(*arguments, **options):
    """What the command printed on stdout."""
    outcome = run(*arguments, **options)
    assert outcome.code == 0, outcome.err
    return outcome.out


def facts(*arguments, **options):
    return json.loads(succeeds(*arguments, "--json", **options))


def fails(*arguments, **options):
    """The message of a refusal, on one line. It must be alone on stderr, and not pass for a bug."""
    outcome = run(*arguments, **options)
    assert outcome.code in (1, 2), outcome
    assert outcome.out == ""
    assert "Traceback" not in outcome.err and "a bug in layoutc" not in outcome.err, outcome.err
    return " ".join(outcome.err.replace("│", " ").split())
