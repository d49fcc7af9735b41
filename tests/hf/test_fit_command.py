"""`layoutc fit` and its benchmark, on a tiny random model."""

import pytest

pytest.importorskip("transformers")

import layoutc as lc
from benchmarks.models import fit as benchmark
from command_line import facts, fails, run
from layoutc import hf
from layoutc.cli.fit import cut_into_rows, read_text
from saved_models import OPENING, prose, save_model, transformers

TEXT = prose(500)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def command(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    return ["fit", model, "--text", "text.txt", "--seq-len", 128, "--budget", 0.5, "-o", "spec.yaml"]


def test_it_writes_the_fit_and_prints_its_report(command, model):
    outcome = run(*command)
    rows = cut_into_rows(transformers.AutoTokenizer.from_pretrained(model), TEXT, 128, 6, "text", fewest=2)
    reports = []
    pattern = hf.fit(transformers.AutoModelForCausalLM.from_pretrained(model), [rows], 0.5, report=reports.append)
    assert (outcome.code, outcome.out, outcome.err) == (0, f"{reports[0]}\n", "note: wrote spec.yaml\n")
    assert lc.load("spec.yaml") == pattern
    printed = facts(*command)
    assert (printed["rows"], printed["tokens"], printed["distance"]) == (1, 128, 100)
    assert printed["scores"] == [score._asdict() for score in reports[0].scores]


def test_rows_come_from_all_over_the_text_and_open_as_a_text_does(model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    rows = cut_into_rows(tokenizer, "aaabbbcccdddeeefffg", 4, 3, "text", fewest=2)
    assert rows.tolist() == [tokenizer(text).input_ids for text in ("aaa", "ccc", "eee")]
    assert (rows[:, 0] == OPENING).all()


@pytest.mark.parametrize("saved", [f"\ufeff{TEXT}", TEXT.replace("\n", "\r\n")], ids=["BOM", "CRLF"])
def test_windows_text_reads_like_any_other(tmp_path, saved):
    (tmp_path / "text.txt").write_bytes(saved.encode())
    assert saved != TEXT == read_text(tmp_path / "text.txt")


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (TEXT.encode("utf-16"), "is not UTF-8"),
        (TEXT.encode("cp1252"), "is not UTF-8"),
        ("plain words".encode("utf-16-le"), "NUL characters"),
        (b"", "has 0 tokens, but 2 rows of 128 take 254"),
        (b"a" * 253, "has 253 tokens"),
    ],
    ids=["UTF-16", "Windows-1252", "UTF-16 without a mark", "empty", "short"],
)
def test_bad_text_is_named(command, tmp_path, contents, message):
    (tmp_path / "text.txt").write_bytes(contents)
    assert message in fails(*command)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *((["--budget", budget], "a share of the dense cache") for budget in (25, 0, "nan")),
        (["--budget", 0.01], "too small for rows of 128 tokens"),
        (["--seq-len", 16], "too short"),
        (["--text", "missing.txt"], "missing.txt: No such file"),
        (["--text", "spec.yaml"], "is the text to fit on"),
        (["-o", "text.txt"], "not named like a spec"),
        (["-o", "nowhere/spec.yaml"], "no folder nowhere"),
        (["-o", "."], "is a folder"),
        (["--dtype", "int8"], "--dtype"),
        (["--device", "tpu"], "--device"),
    ],
)
def test_a_refusal_keeps_the_old_spec(command, tmp_path, arguments, message):
    (tmp_path / "spec.yaml").write_text("pattern: causal\n")
    assert message in fails(*command, *arguments)
    assert (tmp_path / "spec.yaml").read_text() == "pattern: causal\n"


def test_a_damaged_model_is_named(command, tmp_path):
    command[1] = save_model(tmp_path / "damaged")
    (command[1] / "model.safetensors").write_bytes(b"half a download")
    assert f"cannot load {command[1]}" in fails(*command)


def test_the_benchmark_scores_each_unseen_text(tmp_path, capsys):
    texts = [tmp_path / name for name in ("seen", "first", "second")]
    for seed, path in enumerate(texts):
        path.write_text(prose(200, seed), encoding="utf-8")
    assert (
        benchmark.main([str(save_model(tmp_path / "model")), *map(str, texts), "--tokens", "128", "--budget", "0.5"])
        == 0
    )
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| ")][2:]
    names = ("dense", "last 60 keys and 4 sinks", "fitted")
    assert [row[:2] for row in rows] == [[name, text] for name in names for text in ("first", "second")]
    assert 0.4 < float(rows[-1][3]) <= 0.5
    assert len({tuple(row[4:]) for row in rows}) == len(rows)
