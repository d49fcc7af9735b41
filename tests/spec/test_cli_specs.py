"""Spec files as people save and break them, through the command line."""

import json
import random

import pytest
import yaml

from command_line import facts, fails, run
from test_spec_errors import OVER_LIMITS, SAMPLE, damaged
from test_spec_reader import CLEAN, SAVED

ODD_VALUES = [
    0,
    1,
    -1,
    2,
    63,
    65,
    1 << 24,
    1 << 31,
    (1 << 63) - 1,
    1 - (1 << 63),
    1 << 64,
    0.5,
    None,
    True,
    [],
    {},
    "$x",
]
COMMANDS = [("compile",), ("explain", "--query", "-1"), ("show", "--size", "8")]


def explained(path, saved):
    path.write_bytes(saved)
    return facts("explain", path, "--seq-len", 40, "--kv-len", 50, "--query", -1)


@pytest.mark.parametrize("form", SAVED)
def test_files_as_people_save_them(form, tmp_path):
    assert explained(tmp_path / "saved.yaml", SAVED[form]) == explained(tmp_path / "clean.yaml", CLEAN.encode())


REFUSED = {
    "empty": ({"0.yaml": ""}, "is empty"),
    "only comments": ({"0.yaml": "---\n# pattern: causal\n"}, "is empty"),
    "self-referring": ({"0.yaml": "pattern: &a {not: *a}"}, "contains it"),
    "using itself": ({"0.yaml": "pattern: {use: 0.yaml}"}, "cycle"),
    "octal": ({"0.yaml": "pattern: {window: {last: 010}}"}, "octal"),
    "a bare size": ({"0.yaml": "pattern: {window: 256}"}, "ambiguous"),
    "tabs in YAML": ({"0.yaml": "pattern:\n\twindow: {last: 4}"}, "tabs"),
    "a comment in JSON with tabs": ({"0.yaml": '// mine\n{\n\t"pattern": "causal"\n}'}, "Comments start with #"),
    "half a character": ({"0.yaml": '{\n\t"name": "\\udcff", "pattern": "causal"\n}'}, "surrogate"),
    **{name: OVER_LIMITS[name] for name in ("bytes", "brackets", "aliases past the values", "a cycle")},
}


@pytest.mark.parametrize("case", REFUSED)
def test_refusals_name_the_file_and_the_cause(case, tmp_path):
    files, cause = REFUSED[case]
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    message = fails("compile", tmp_path / "0.yaml", "--seq-len", 64)
    assert message.startswith(f"error: {tmp_path}") and cause in message


def test_a_path_cannot_drive_the_terminal_or_forge_a_line(tmp_path):
    path = tmp_path / "[red]\x1b[2J\nerror.yaml"
    path.write_text("pattern: nothing")
    for spec in (path, "./" + path.name):
        outcome = run("show", spec, "--seq-len", 8)
        assert outcome.code == 1 and "\x1b" not in outcome.err and "\nerror" not in outcome.err


def with_odd_values(value, rng):
    if rng.random() < (0.25 if isinstance(value, int) else 0.005):
        return rng.choice(ODD_VALUES[: 10 if rng.random() < 0.8 else None])
    if isinstance(value, dict):
        return {key: with_odd_values(entry, rng) for key, entry in value.items()}
    return [with_odd_values(entry, rng) for entry in value] if isinstance(value, list) else value


def fuzzed_outcome(seed, path):
    """Damaged text tries the reader, and extreme numbers whatever comes after it."""
    rng = random.Random(seed)
    if seed % 2:
        path.write_bytes(damaged(rng.choice([SAMPLE.encode(), *SAVED.values()]), rng))
    else:
        path.write_text(json.dumps(with_odd_values(yaml.safe_load(SAMPLE), rng)))
    command, *options = rng.choice(COMMANDS)
    return run(command, path, "--seq-len", 32, "--heads", 3, *options)


@pytest.mark.long
def test_fuzzed_specs_run_or_are_refused_in_one_line(tmp_path):
    outcomes = [fuzzed_outcome(seed, tmp_path / "fuzzed.yaml") for seed in range(120)]
    for seed, outcome in enumerate(outcomes):
        assert (outcome.out + outcome.err).replace("\n", "").isprintable(), seed
        if outcome.code:
            assert (outcome.code, outcome.out, outcome.err.count("\n")) == (1, "", 1), seed
            assert "fuzzed.yaml" in outcome.err or outcome.err.startswith("error: grid"), (seed, outcome.err)
    assert 10 < sum(outcome.code == 0 for outcome in outcomes) < 110
