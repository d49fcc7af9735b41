"""The public surface, as data/public/ lists it. A line there may gain an optional argument, and never goes."""

from importlib import import_module

import pytest
import typer

from command_line import facts
from layoutc.cli.app import app
from processes import ROOT
from public_names import resolve, signature_of

FOLDER = ROOT / "tests" / "data" / "public"
MODULES = [
    "layoutc",
    "layoutc.diffusers",
    "layoutc.distributed",
    "layoutc.hf",
    "layoutc.nn",
    *(
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        for path in sorted(ROOT.glob("layoutc/compat/*/*.py"))
    ),
]
JSON_COMMANDS = {
    "estimate": ["local", "--seq-len", 256, "--ranks", 2],
    "explain": ["strided", "--seq-len", 256, "--query", 5],
    "compile": ["strided", "--seq-len", 256],
    "presets": [],
    "cache list": [],
    "cache size": [],
}


def listed(name):
    return (FOLDER / name).read_text().splitlines()


def exported():
    return {f"{module}.{name}" for module in MODULES for name in getattr(import_module(module), "__all__", ())}


def flags(command, path):
    for parameter in command.params:
        yield from (f"{path} {flag}" for flag in parameter.opts if flag.startswith("-"))
    for name, subcommand in getattr(command, "commands", {}).items():
        yield f"{path} {name}"
        yield from flags(subcommand, f"{path} {name}")


def json_keys(value, path):
    if isinstance(value, list):
        return {key for entry in value for key in json_keys(entry, path)}
    if isinstance(value, dict) and value:
        return {key for name, entry in value.items() for key in json_keys(entry, f"{path}.{name}")} | {path}
    return {path}


def test_names_keep_their_arguments_and_none_is_exported_unlisted():
    pytest.importorskip("transformers")
    pytest.importorskip("diffusers.models")
    lines = listed("python.txt")
    names = [line.partition("(")[0] for line in lines]
    assert exported() - set(names) == set()
    for name, line in zip(names, lines, strict=True):
        value = resolve(name)
        assert "(" not in line or name + signature_of(value) == line


def test_commands_keep_their_flags():
    assert set(listed("flags.txt")) - set(flags(typer.main.get_command(app), "layoutc")) == set()


def test_commands_keep_their_json_keys(cache_folder):
    printed = {name: facts(*name.split(), *arguments) for name, arguments in JSON_COMMANDS.items()}
    assert set(listed("json_keys.txt")) - json_keys(printed, "layoutc") == set()
