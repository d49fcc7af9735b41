"""The benchmark of `generate`, at a toy size."""

import pytest

pytest.importorskip("transformers")

import layoutc as lc
from benchmark_runs import jobs_in_this_process_on_the_cpu, table_rows  # noqa: F401
from benchmarks.models import generate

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
