"""The language-model example runs and learns, and its documents do not see each other."""

import re
import runpy

import pytest
import torch
import typer
from PIL import Image
from typer.testing import CliRunner

from processes import ROOT


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(ROOT / "examples" / "train_lm.py"))


@pytest.fixture
def run(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    app = typer.Typer(rich_markup_mode=None)
    app.command()(example["main"])
    return lambda *arguments: CliRunner().invoke(app, arguments, catch_exceptions=False)


@pytest.mark.long
def test_a_few_steps_lower_the_held_out_loss_and_draw_it(run):
    result = run("--steps", "3")
    before, after = map(float, re.search(r"Held-out loss: (\S+) -> (\S+)", result.output).groups())
    assert after < before - 0.3
    with Image.open("loss.png") as plot:
        assert plot.format == "PNG"


def test_a_packed_batch_has_the_loss_of_its_documents_alone(example):
    documents = example["split_documents"](b"\r\n\r\n".join(b"caf\xe9 %d " % n * 11 * n for n in range(12)))
    assert max(map(len, documents)) == example["LONGEST"]
    model, batch = example["LanguageModel"]().to(example["DEVICE"]).eval(), next(example["pack"](documents))
    assert batch.cu_seqlens[-1] == len(batch.tokens) == example["BATCH_TOKENS"]
    total = 0
    for tokens, targets, positions in zip(*(x.split(batch.cu_seqlens.diff().tolist()) for x in batch[:3]), strict=True):
        assert tokens.tolist() == [example["BEGIN"], *targets[:-1].tolist()]
        assert positions.tolist() == list(range(len(tokens)))
        total += len(tokens) * model(example["Batch"](tokens, targets, positions, tokens.new_tensor([0, len(tokens)])))
    # On a GPU the example computes in bfloat16.
    torch.testing.assert_close(total / len(batch.tokens), model(batch), rtol=0, atol=2e-3 if total.is_cuda else 1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--text", "short.txt"], "needs 10 different paragraphs, and has 2"),
        (["--text", "missing.txt"], "does not exist"),
        (["--plot", "missing/loss.png"], "a folder that exists"),
        (["--plot", "short.txt"], ".png, .svg or .pdf"),
    ],
)
def test_bad_arguments_are_refused_before_training(run, tmp_path, arguments, message):
    (tmp_path / "short.txt").write_text("one\n\ntwo\n\none\n")
    result = run(*arguments)
    assert result.exit_code == 2
    assert message in result.output
