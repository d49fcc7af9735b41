"""Whatever befalls the disk cache, the result is the right layout, after at most a rebuild and one warning."""

import errno
import os
import signal
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest

import layoutc as lc
from layoutc.layout import cache, file
from processes import finish, run_python, start_python
from random_specs import Case

CASE = Case({"causal": True, "pattern": {"any": [{"window": {"last": 24}}, {"stride": {"every": 24}}]}}, 1500)
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions, limits and signals")

IN_A_PROCESS = f"""
import json, os, signal, sys, warnings
from random_specs import Case

case = {CASE!r}

def report():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        is_right = all((c.compile().token_mask() == c.mask()).all() for c in (case, Case(case.spec, 700)))
    print(json.dumps([is_right, [str(warning.message) for warning in caught]]))
"""


def compile_afresh(case=CASE):
    """Checks the layout that comes through the disk cache, and returns the warnings."""
    cache.clear_memory()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        np.testing.assert_array_equal(case.compile().token_mask(), case.mask())
    return [str(warning.message) for warning in caught]


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def flip(data, index):
    return data[:index] + bytes([data[index] ^ 4]) + data[index + 1 :]


DAMAGE = {
    "emptied": lambda data: b"",
    "cut in the header": lambda data: data[:100],
    "cut by one byte": lambda data: data[:-1],
    "zeroed, as after a power cut": lambda data: bytes(len(data)),
    "bit flipped in the header's length": lambda data: flip(data, 6),
    "bit flipped in the manifest": lambda data: flip(data, data.index(b"1500") + 1),
    "bit flipped in a table": lambda data: flip(data, len(data) - 2000),
    "of another version": lambda data: data.replace(b'"version":"%d"' % file.VERSION, b'"version":"0"'),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_entry_is_rebuilt_and_replaced(damage, cache_folder):
    assert compile_afresh() == []
    (entry,) = files_in(cache_folder)
    entry.write_bytes(damage(entry.read_bytes()))
    (warning,) = compile_afresh()
    assert str(entry) in warning
    assert lc.Layout(file.read(entry, CASE.compile().pattern)) == CASE.compile()


@pytest.mark.parametrize("other", [Case("causal", 1500), Case(CASE.spec, 1500, q_offset=5)], ids=["pattern", "offset"])
def test_a_sound_entry_under_the_wrong_name_is_not_used(other, cache_folder):
    compile_afresh()
    (entry,) = files_in(cache_folder)
    compile_afresh(other)
    (impostor,) = set(files_in(cache_folder)) - {entry}
    impostor.replace(entry)
    assert len(compile_afresh()) == 1


def test_many_damaged_entries_give_one_warning(cache_folder):
    cases = [Case("causal", tokens) for tokens in (10, 20, 30)]
    for case in cases:
        compile_afresh(case)
    for entry in files_in(cache_folder):
        entry.write_bytes(b"damaged")
    assert sum(len(compile_afresh(case)) for case in cases) == 1


def test_a_folder_in_an_entry_s_place(cache_folder):
    compile_afresh()
    (entry,) = files_in(cache_folder)
    entry.unlink()
    entry.mkdir()
    assert len(compile_afresh() + compile_afresh()) == 1
    assert files_in(cache_folder) == []


def test_a_file_in_the_cache_folder_s_place(cache_folder):
    cache_folder.write_text("mine")
    (warning,) = compile_afresh() + compile_afresh()
    assert "LAYOUTC_CACHE_DIR" in warning
    assert cache_folder.read_text() == "mine"


def test_an_entry_that_another_process_evicts_while_it_is_being_opened(cache_folder, monkeypatch):
    compile_afresh()
    safe_open, opened = file.safetensors.safe_open, []

    def vanish_then_open(path, **options):
        opened.append(path)
        path.unlink()
        return safe_open(path, **options)

    monkeypatch.setattr(file.safetensors, "safe_open", vanish_then_open)
    assert compile_afresh() == []
    assert opened == files_in(cache_folder)


@pytest.mark.long
def test_eight_processes_racing_on_one_key(cache_folder):
    racers = [start_python(IN_A_PROCESS, "print(flush=True); input(); report()") for _ in range(8)]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        print(file=racer.stdin, flush=True)
    assert [finish(racer) for racer in racers] == [[True, []]] * 8
    assert [path.suffix for path in files_in(cache_folder)] == [".layout"] * 2
    assert compile_afresh() == []


# Past this limit a write fails as it does on a full disk, after its first part has been stored.
SMALL_FILES = """
import resource
sys.dont_write_bytecode = True
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
"""


@posix_only
def test_a_writer_killed_midway_leaves_nothing_that_is_read_and_is_swept_later(cache_folder):
    writer = start_python(IN_A_PROCESS, SMALL_FILES, "signal.signal(signal.SIGXFSZ, signal.SIG_DFL); report()")
    writer.communicate(timeout=600)
    assert writer.returncode == -signal.SIGXFSZ
    (leftover,) = files_in(cache_folder)
    assert leftover.stat().st_size == 500

    assert compile_afresh() == []
    assert leftover.exists(), "so recent a file may belong to a writer that is still alive"
    os.utime(leftover, (0, 0))
    compile_afresh(Case("causal", 10))
    assert not leftover.exists()


@posix_only
def test_a_full_folder(cache_folder):
    is_right, (warning,) = run_python(IN_A_PROCESS, SMALL_FILES, "report()")
    assert is_right
    assert os.strerror(errno.EFBIG) in warning
    assert files_in(cache_folder) == []


@posix_only
@pytest.mark.parametrize("has_entries", [False, True], ids=["empty", "filled"])
def test_a_read_only_folder(has_entries, monkeypatch):
    # Permissions do not bind root, so the process gives root up, once it has imported all that it needs.
    without_root = """
        import contextlib, io
        from layoutc.layout import cache
        folder = os.environ["LAYOUTC_CACHE_DIR"]
        os.environ["LAYOUTC_CACHE_DIR"] = os.path.join(os.path.dirname(folder), "warm-up")
        with contextlib.redirect_stdout(io.StringIO()):
            report()
        cache.clear_memory()
        os.environ["LAYOUTC_CACHE_DIR"] = folder
        if os.geteuid() == 0:
            os.setuid(65534)
        report()
    """
    with tempfile.TemporaryDirectory() as name:  # Unlike pytest's folders, this one has no private parent.
        folder = Path(name) / "cache"
        folder.mkdir()
        monkeypatch.setenv("LAYOUTC_CACHE_DIR", str(folder))
        if has_entries:
            compile_afresh()
            compile_afresh(Case(CASE.spec, 700))
        for path in (folder, *folder.rglob("*")):
            path.chmod(0o555)
        folder.parent.chmod(0o755)
        is_right, caught = run_python(IN_A_PROCESS, without_root)
    assert is_right
    assert [os.strerror(errno.EACCES) in warning for warning in caught] == ([] if has_entries else [True])
