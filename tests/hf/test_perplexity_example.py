"""The perplexity example, on a tiny random model in place of the download."""

import runpy
import sys

import pytest
import torch

from hf_models import VOCABULARY, build, masked, texts, transformers
from processes import ROOT


def test_it_prints_the_perplexity_under_each_pattern(tmp_path, monkeypatch, capsys):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({str(token): token for token in range(VOCABULARY)}, unk_token="0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    model, ids = build("llama"), texts(400)[0][None]
    model.save_pretrained(tmp_path)
    (tmp_path / "text").write_text(" ".join(map(str, ids[0].tolist())))

    monkeypatch.setattr(sys, "argv", ["", "--model", str(tmp_path), "--text", str(tmp_path / "text")])
    runpy.run_path(str(ROOT / "examples" / "perplexity.py"), run_name="__main__")
    printed = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()[1:]]

    window = {"window": {"last": 256}}
    with torch.no_grad():
        specs = "full", window, {"any": [window, {"columns": {"first": 4}}]}
        expected = [masked(model, spec)(ids, labels=ids).loss.exp().item() for spec in specs]
    assert printed == pytest.approx(expected, abs=0.01)
    assert len(set(printed)) == 3
