"""What all commands share: options, errors, safe output and a light start."""

import importlib
import json
import re
import subprocess
import sys
import warnings
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import typer

import layoutc as lc
from command_line import facts, fails, run, succeeds
from layoutc.backends import availability
from layoutc.cli import options, output
from layoutc.cli.app import app
from layoutc.layout import cache
from layoutc.spec import preset_names
from processes import ROOT, run_python

HOSTILE = "[bold]x[/nope] :smile: \x1b]0;title\x07 \x9b2J \u202e \r {0}"
COMMANDS = [command.name or command.callback.__name__ for command in app.registered_commands]
# Each command line, with a part of what it prints.
WITHOUT_TENSORS = {
    "--help": "Usage: layoutc",
    "presets": "longformer",
    "schema": '"$schema"',
    "cache list": "is empty",
    "cache size": "0 files",
    "compile strided --seq-len 64": "50.8%",
    "show strided --seq-len 64": "strided: 64 tokens",
    "explain strided --seq-len 64": "2,080 (50.8% of all)",
    "estimate strided --seq-len 64": "50.8%",
    "import ds_config.json": "chunks: {size: 4}",
}


def echo(
    spec: options.Spec,
    seq_len: options.SeqLens,
    kv_len: options.KvLen = None,
    settings: options.Settings = None,
    as_json: options.Json = False,
):
    pattern = options.load_pattern(spec, settings)
    output.print_json({"digest": pattern.digest, "lengths": options.parse_lengths(seq_len), "kv_len": kv_len})


def test_the_module_runs_as_a_program():
    done = subprocess.run([sys.executable, "-m", "layoutc", "--version"], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, f"layoutc {lc.__version__}\n")


def test_commands_without_tensors_import_neither_torch_nor_triton(tmp_path):
    (tmp_path / "ds_config.json").write_text('{"sparse_attention": {"mode": "fixed"}}')
    script = f"""
        import json, os, sys
        from command_line import succeeds
        os.chdir({str(tmp_path)!r})
        os.environ["LAYOUTC_CACHE_DIR"] = os.path.abspath("cache")
        for line, expected in {WITHOUT_TENSORS!r}.items():
            assert expected in succeeds(*line.split()), line
        succeeds("show", "strided", "--seq-len", "64", "-o", "strided.png")
        print(json.dumps(sorted({{"torch", "triton"}} & set(sys.modules))))
    """
    assert run_python(script) == []
    assert (tmp_path / "strided.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help_and_its_flags_are_in_the_manual(name):
    assert name in succeeds("--help")
    assert f"Usage: layoutc {name}" in succeeds(name, "--help")
    manual = (ROOT / "docs" / "cli.md").read_text()
    assert f"`{name}" in manual
    for parameter in typer.main.get_command(app).commands[name].params:
        flags = [flag for flag in (*parameter.opts, *parameter.secondary_opts) if flag.startswith("-")]
        assert not flags or any(re.search(rf"`{flag}[ `]", manual) for flag in flags), flags


def test_lengths_take_units_lists_and_repeats():
    given = facts("local", "--seq-len", "128,256", "--seq-len", "4k, 1M,128", "--kv-len", "2K", command=echo)
    assert (given["lengths"], given["kv_len"]) == ([128, 256, 4096, 1 << 20], 2048)


@pytest.mark.parametrize(
    ("length", "cause"),
    [
        *((text, "expected a length") for text in ("0", "-4", "1.5k", "", "64,")),
        *((text, "ambiguous") for text in ("16,384", "4,096", "10,000")),
        ("17M", "over the limit"),
    ],
)
def test_a_bad_length_is_refused(length, cause):
    assert cause in fails("local", f"--seq-len={length}", command=echo)


def test_settings_override_parameters():
    given = facts("natten", "--seq-len", 1, "--set", "Grid=[8, 16]", "--set", "size = [3,5]", command=echo)
    assert given["digest"] == lc.load("natten", grid=[8, 16], size=[3, 5]).digest


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["keys"], "expected NAME=VALUE"),
        (["keys="], "expected NAME=VALUE"),
        (["keys=1", "KEYS=2"], "set twice"),
        (["kyes=1"], "Did you mean `keys`?"),
        (["keys=010"], "octal"),
    ],
)
def test_a_bad_setting_is_refused(settings, cause):
    assert cause in fails("local", "--seq-len", 1, *(f"--set={setting}" for setting in settings), command=echo)


def test_an_unforeseen_error_has_no_traceback_unless_asked(monkeypatch):
    def broken():
        raise KeyError("oops")

    outcome = run(command=broken)
    assert (outcome.code, outcome.out, outcome.err.count("\n")) == (1, "", 1)
    assert outcome.err.startswith("error: KeyError: 'oops'")
    monkeypatch.setenv("LAYOUTC_TRACEBACK", "1")
    with pytest.raises(KeyError):
        run(command=broken)


def test_a_warning_is_one_line_on_stderr():
    outcome = run(command=lambda: warnings.warn("layoutc: mind the gap", stacklevel=1))
    assert (outcome.code, outcome.out, outcome.err) == (0, "", "warning: mind the gap\n")


@pytest.mark.parametrize("terminal", [False, True])
@pytest.mark.parametrize(
    "show",
    [
        output.say,
        output.warn,
        lambda text: output.print_table([text], [[text]]),
        lambda text: output.print_facts([("label", text)]),
    ],
)
def test_text_is_never_read_as_markup_or_escapes(show, terminal, monkeypatch):
    if terminal:
        monkeypatch.setenv("FORCE_COLOR", "1")
    outcome = run(command=lambda: show(HOSTILE))
    assert r"[bold]x[/nope] :smile: \x1b]0;title\x07 \x9b2J \u202e \r {0}" in outcome.out + outcome.err


def test_progress_shows_only_on_a_terminal(monkeypatch):
    def count():
        output.say(sum(output.track(range(4), "Adding [red]")))

    quiet = run(command=count)
    assert (quiet.out, quiet.err.strip()) == ("6\n", "")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    shown = run(command=count)
    assert shown.out == "6\n" and "Adding [red]" in shown.err


def test_presets_lists_each_with_its_parameters():
    listed = {preset["name"]: preset for preset in facts("presets")}
    assert list(listed) == preset_names()
    assert listed["natten"]["params"] == {"grid": [64, 64], "size": [7, 7]}
    assert all(preset["description"] for preset in listed.values())
    assert "keys=256 sinks=4" in succeeds("presets")


def test_a_printed_preset_is_a_spec():
    assert lc.loads(succeeds("presets", "BigBird")) == lc.load("bigbird")
    assert "Did you mean `bigbird`?" in fails("presets", "bigbrid")


def test_info_agrees_with_what_attention_does():
    reported = facts("info")
    assert reported["versions"]["torch"] == torch.__version__
    assert reported["devices"][-1]["backends"]["torch"] == {"available": True, "reason": None}
    assert ("cuda:0" in succeeds("info")) == torch.cuda.is_available()
    for device in reported["devices"]:
        x = torch.zeros(1, 4, 16, dtype=torch.float16, device=device["device"])
        for backend, state in device["backends"].items():
            with nullcontext() if state["available"] else pytest.raises(ValueError, match=re.escape(state["reason"])):
                lc.attention(x, x, x, lc.causal(), backend=backend)


@pytest.fixture
def card(monkeypatch, cache_folder):
    """The properties of a GPU that PyTorch reports. Nothing can run on it, so neither can a comparison."""
    triton = pytest.importorskip("triton")
    importlib.import_module("layoutc.backends.portable.attention")
    card = SimpleNamespace(name="a card", major=9, minor=0, total_memory=1 << 30)
    # What is found out about a device is remembered, so each kind of card gets an index that no real one has.
    monkeypatch.setattr("layoutc.cli.info._device_names", lambda: [f"cuda:{100 + card.major}", "cpu"])
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (card.major, card.minor))
    monkeypatch.setattr(triton.knobs, "runtime", SimpleNamespace(interpret=False))
    monkeypatch.setattr(availability, "runs_kernels", availability.runs_kernels.__wrapped__)
    # The stand-in for Gluon runs on any device.
    monkeypatch.setattr(
        availability, "why_gluon_cannot_run", lambda device: None if card.major == 9 else "it needs sm_90"
    )
    return card


@pytest.mark.parametrize(
    ("major", "backends"), [(9, ["hopper", "triton", "torch"]), (8, ["triton", "torch"]), (7, ["torch"])]
)
def test_info_says_what_auto_takes(card, major, backends):
    card.major = major
    gpu, cpu = facts("info")["devices"]
    assert [entry["backend"] for entry in gpu["auto"]] == backends
    assert (gpu["trust"] is None) == (major != 9)
    assert (cpu["auto"], cpu["trust"]) == ([{"backend": "torch", "calls": "every call"}], None)
    assert ("sizes 40 to 256 in steps of 8 (dQ from 72," in " ".join(succeeds("info").split())) == (major == 9)


def test_info_says_whether_the_hopper_kernels_have_been_checked(card, monkeypatch):
    from layoutc.backends import self_check

    machine, verdicts = self_check.machine_of(card.name), {"one kind": None, "another": "their dQ differs"}
    assert "on first use verdicts none yet" in " ".join(succeeds("info").split())
    cache.store_verdicts(self_check._name(machine), json.dumps(verdicts))
    expected = {"triton": machine.triton, "ptxas": machine.ptxas, "validated": False, "verdicts": verdicts}
    assert facts("info")["devices"][0]["trust"] == expected
    assert "one kind: agrees another: stays portable, as their dQ differs" in " ".join(succeeds("info").split())
    assert [entry["kind"] for entry in facts("cache", "list")] == ["verdict"]
    assert facts("cache", "clear")["files"] == 1 and not self_check.verdicts(machine)
    monkeypatch.setattr(self_check, "VALIDATED", (machine,))
    assert "is validated" in " ".join(succeeds("info").split())


@pytest.mark.long
def test_info_says_why_a_backend_cannot_run():
    script = """
        import json, sys
        from command_line import facts
        sys.modules["triton"] = None
        print(json.dumps(facts("info")["devices"][-1]["backends"]["triton"]))
    """
    state = run_python(script)
    assert not state["available"] and "Triton cannot be imported" in state["reason"]
