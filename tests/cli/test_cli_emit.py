"""`layoutc emit`: the printed module is what a call runs."""

import ast
import importlib.util
import sys

import pytest
import torch

import layoutc as lc
from command_line import fails, succeeds

pytest.importorskip("triton")

from layoutc.backends.call import Arguments, Call, Upstream
from layoutc.backends.portable import attention as portable
from layoutc.backends.staged import triton_ops
from layoutc.inspection.launches import MULTIPROCESSORS
from layoutc.runtime.target import Target, target_of

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
CALL = ("--seq-len", 80, "--head-dim", 16, "--dtype", "float16", "--arch", "sm_86")


@pytest.fixture
def emitted(tmp_path, monkeypatch):
    def emit_and_import(pattern, *arguments):
        lc.save(pattern, tmp_path / "model.yaml")
        succeeds("emit", tmp_path / "model.yaml", *arguments, "-o", tmp_path / "emitted.py")
        spec = importlib.util.spec_from_file_location("emitted", tmp_path / "emitted.py")
        monkeypatch.setitem(sys.modules, "emitted", importlib.util.module_from_spec(spec))
        spec.loader.exec_module(sys.modules["emitted"])
        assert "import layoutc" not in (text := (tmp_path / "emitted.py").read_text()) and "from layoutc" not in text
        return sys.modules["emitted"]

    return emit_and_import


def replaying(launches):
    """A target that runs the emitted kernels and constants in place of layoutc's own, and uses them up."""

    def launch(kernel, programs, arguments):
        entry = launches.pop(0)
        assert (entry["kernel"].fn.__name__, entry["programs"]) == (kernel.fn.__name__, programs)
        assert entry["constants"]["V"] == arguments["V"] and entry["options"]["num_warps"] == arguments["num_warps"]
        entry["kernel"][(programs,)](**arguments | entry["constants"] | entry["options"])

    target_of(DEVICE)
    return Target(86, MULTIPROCESSORS[86], launch=launch)


def inputs(count):
    return torch.randn(count, 1, 1, 80, 16, generator=torch.Generator().manual_seed(0)).to(DEVICE, torch.float16)


@pytest.mark.parametrize("pattern", [lc.causal(), lc.window(last=20) | lc.columns(at=[3])], ids=["formula", "bitmask"])
def test_the_emitted_attention_gives_the_same_bits(pattern, emitted):
    module = emitted(pattern, *CALL)
    assert hasattr(module, "allowed") == (pattern == lc.causal())
    q, k, v, grad = inputs(4)

    def results(target):
        call = Call(Arguments(q, k, v), lc.compile(pattern, 80))
        out, lse = portable.forward(call, target)
        return out, *portable.backward(call, Upstream(grad, None, lse, out), target)

    assert all(map(torch.equal, results(replaying(module.LAUNCHES)), results(Target(86, MULTIPROCESSORS[86]))))
    assert module.LAUNCHES == []


def test_the_emitted_stages_give_the_same_bits(emitted, monkeypatch):
    module = emitted(lc.causal(), *CALL, "--op=sdd", "--op=softmax", "--op=dsd", "--block=32", "--inference")
    layout, (q, k, v) = lc.compile(lc.causal(), 80), inputs(3)

    def result():
        scores = lc.MatMul(layout, 32, "sdd", trans_b=True, backend="triton")(q, k)
        return lc.MatMul(layout, 32, "dsd", backend="triton")(lc.Softmax(layout, 32, backend="triton")(scores), v)

    expected = result()
    monkeypatch.setattr(triton_ops, "target_of", lambda device: replaying(module.LAUNCHES))
    assert torch.equal(result(), expected)
    assert module.LAUNCHES == []


def test_a_call_too_large_for_memory_is_emitted_with_each_pass(emitted):
    module = emitted(lc.load("strided"), "--seq-len=64k", "--batch=512", "--heads=64", "--inference")
    assert [launch["constants"]["V"].continues.value for launch in module.LAUNCHES] == [False, True]


def test_a_path_stays_a_comment(tmp_path, monkeypatch):
    monkeypatch.setenv("LAYOUTC_MAX_CACHE_BYTES", "0")
    odd = tmp_path / 'coding: utf-7 """\rraise SystemExit\x1b\u2028.yaml'
    for path in (odd, tmp_path / "plain.yaml"):
        path.write_text("pattern: {block: 7, causal: {}}")
    texts = [succeeds("emit", path, *CALL) for path in (odd, tmp_path / "plain.yaml")]
    assert ast.dump(ast.parse(texts[0].encode())) == ast.dump(ast.parse(texts[1]))
    assert "return query // 7 >= key // 7" in texts[0]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [("--block 32", "goes with --op"), ("--op sdd --block 24", "one of 16"), ("--heads 3 --kv-heads 2", "multiple")],
)
def test_refusals(arguments, cause):
    assert cause in fails("emit", "local", "--seq-len", 64, *arguments.split())
