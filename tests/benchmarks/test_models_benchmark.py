"""The benchmarks on whole transformers models, at toy sizes."""

import pytest

pytest.importorskip("transformers")

import layoutc as lc
from benchmark_runs import jobs_in_this_process_on_the_cpu, table_rows  # noqa: F401
from benchmarks.models import fit, generate
from saved_models import prose, save_model

TOY = ["--toy", "--batch", "2", "--rounds", "1"]


@pytest.mark.parametrize("options", [[], pytest.param(["--chunk", "300"], marks=pytest.mark.long)])
def test_generate_measures_three_models(capsys, options):
    assert generate.main([*TOY, *options]) == 0
    dense, full, ours = table_rows(capsys)
    assert [row[0] for row in (dense, full, ours)] == [generate.DENSE, generate.FULL_CACHE, generate.OURS]
    assert float(ours[-2]) <= 0.3 < float(full[-2])
    assert float(ours[-1]) < 1e-4 < 1e-2 < float(dense[-1])


@pytest.mark.long
def test_generate_fails_on_wrong_logits(capsys, monkeypatch):
    attend = lc.KVCache.attend
    monkeypatch.setattr(lc.KVCache, "attend", lambda *arguments, **options: 1.01 * attend(*arguments, **options))
    assert generate.main(TOY) == 1
    assert "FAILED logits of a batch of 2" in capsys.readouterr().out


def test_fit_scores_each_unseen_text(tmp_path, capsys):
    texts = [tmp_path / name for name in ("seen", "first", "second")]
    for seed, path in enumerate(texts):
        path.write_text(prose(200, seed), encoding="utf-8")
    assert fit.main([str(save_model(tmp_path / "model")), *map(str, texts), "--tokens", "128", "--budget", "0.5"]) == 0
    rows = table_rows(capsys)
    names = ("dense", "last 60 keys and 4 sinks", "fitted")
    assert [row[:2] for row in rows] == [[name, text] for name in names for text in ("first", "second")]
    assert 0.4 < float(rows[-1][3]) <= 0.5
    assert len({row[4] for row in rows}) == len(rows)
