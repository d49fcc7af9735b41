"""Bad arguments raise before any backend runs, naming what was expected and what came."""

import numpy as np
import pytest
import torch

import layoutc as lc
from layoutc.backends.call import Call


def zeros(*shape, **options):
    return torch.zeros(shape, **options)


def qkv(*shape, **options):
    return dict.fromkeys("qkv", zeros(*shape, **options))


def kv(*shape, **options):
    return dict.fromkeys("kv", zeros(*shape, **options))


def padding(*shape, dtype=torch.bool, **options):
    return {"key_padding_mask": zeros(*shape, dtype=dtype, **options)}


def layout(pattern=None, seq_len=10, **sizes):
    return {"pattern": lc.compile(lc.causal() if pattern is None else pattern, seq_len, **sizes)}


GOOD = qkv(2, 4, 10, 8) | {"pattern": lc.causal()}
LAYERED = lc.layers(lc.causal(), lc.full())

BAD = {
    "an array for q": (lambda: {"q": np.zeros((2, 4, 10, 8))}, TypeError, "q must be a tensor.*ndarray"),
    "None for v": (lambda: {"v": None}, TypeError, "v must be a tensor.*NoneType"),
    "a sparse tensor": (lambda: {"k": GOOD["k"].to_sparse()}, TypeError, "k must.*strided.*sparse"),
    "integers": (lambda: qkv(2, 4, 10, 8, dtype=torch.int64), TypeError, "float16.*int64"),
    "complex numbers": (lambda: qkv(2, 4, 10, 8, dtype=torch.complex64), TypeError, "float16.*complex64"),
    "mixed dtypes outside autocast": (lambda: {"v": GOOD["v"].half()}, TypeError, "float32.*float16"),
    "mixed devices": (lambda: {"k": GOOD["k"].to("meta")}, ValueError, "cpu.*meta"),
    "two dimensions": (lambda: qkv(10, 8), ValueError, r"batch, heads, tokens, dim.*\[10, 8\]"),
    "five dimensions": (lambda: qkv(1, 2, 4, 10, 8), ValueError, r"\[1, 2, 4, 10, 8\]"),
    "mixed ranks": (lambda: kv(2, 10, 8), ValueError, r"\[2, 4, 10, 8\].*\[2, 10, 8\]"),
    "fewer values than keys": (lambda: {"v": zeros(2, 4, 9, 8)}, ValueError, r"k \[2, 4, 10, 8\].*v \[2, 4, 9, 8\]"),
    "another batch": (lambda: kv(1, 4, 10, 8), ValueError, r"batch.*\[2, 4, 10, 8\].*\[1, 4, 10, 8\]"),
    "another head size": (lambda: kv(2, 4, 10, 16), ValueError, r"head size.*8\].*16\]"),
    "a head size of 0": (lambda: qkv(2, 4, 10, 0), ValueError, r"1 to 576.*0\]"),
    "a head size of 577": (lambda: qkv(2, 4, 10, 577), ValueError, "1 to 576.*577"),
    "heads that do not divide": (lambda: kv(2, 3, 10, 8), ValueError, r"multiple.*\[2, 4,.*\[2, 3,"),
    "more KV heads than heads": (lambda: kv(2, 8, 10, 8), ValueError, r"multiple.*\[2, 4,.*\[2, 8,"),
    "no KV heads": (lambda: kv(2, 0, 10, 8), ValueError, r"multiple.*\[2, 0,"),
    "a dense mask for the pattern": (lambda: {"pattern": zeros(10, 10).bool()}, TypeError, r"Tensor.*lc\.matrix"),
    "a name for the pattern": (lambda: {"pattern": "local"}, TypeError, r"str.*lc\.load"),
    "an unknown keyword": (lambda: {"mask": zeros(10, 10)}, TypeError, "'mask'"),
    "SDPA's keyword": (lambda: {"is_causal": True}, TypeError, "'is_causal'"),
    "an unknown backend": (lambda: {"backend": "cuda"}, ValueError, "'triton'.*'cuda'"),
    "float64 on Triton": (lambda: qkv(2, 4, 10, 8, dtype=torch.double) | {"backend": "triton"}, ValueError, "float64"),
    "padding as integers": (lambda: padding(2, 10, dtype=torch.int64), TypeError, "bool.*True marks padding.*int64"),
    "additive padding": (lambda: padding(2, 10, dtype=torch.float32), TypeError, "bool.*float32"),
    "padding as a list": (lambda: {"key_padding_mask": [[False] * 10] * 2}, TypeError, "bool.*list"),
    "padding for one row": (lambda: padding(1, 10), ValueError, r"\[2, 10\].*\[1, 10\]"),
    "padding for the queries": (lambda: kv(2, 4, 12, 8) | padding(2, 10), ValueError, r"\[2, 12\].*\[2, 10\]"),
    "padding on another device": (lambda: padding(2, 10, device="meta"), ValueError, "cpu.*meta"),
    "a tensor for scale": (lambda: {"scale": zeros(1)}, TypeError, "scale.*Tensor"),
    "a bool for scale": (lambda: {"scale": True}, TypeError, "scale.*bool"),
    "NaN for scale": (lambda: {"scale": float("nan")}, ValueError, "scale.*nan"),
    "a negative offset": (lambda: {"q_offset": -1}, ValueError, "q_offset.*-1"),
    "a negative offset in a tensor": (lambda: {"q_offset": torch.tensor(-1)}, ValueError, "q_offset.*-1"),
    "a float offset": (lambda: {"q_offset": 1.0}, TypeError, "q_offset.*float"),
    "a float offset in a tensor": (lambda: {"q_offset": zeros(1)}, TypeError, "q_offset.*float32"),
    "more offsets than rows": (lambda: {"q_offset": torch.tensor([0, 0, 0])}, ValueError, r"q_offset.*\[3\]"),
    "an offset past the limit": (lambda: {"q_offset": 2**24}, ValueError, "16,777,226.*16,777,216"),
    "an offset past int64": (lambda: {"q_offset": 2**70}, ValueError, "16,777,216"),
    "text for return_lse": (lambda: {"return_lse": "no"}, TypeError, "return_lse.*str"),
    "no layer": (lambda: {"pattern": LAYERED}, ValueError, "layer="),
    "a negative layer": (lambda: {"pattern": LAYERED, "layer": -1}, ValueError, "layer.*-1"),
    "a grid of another size": (lambda: {"pattern": lc.neighborhood([3, 3], [3, 3])}, lc.SpecError, "9.*10"),
    "a layout for other queries": (lambda: layout(seq_len=128), ValueError, "seq_len=128.*seq_len=10"),
    "a layout for other keys": (lambda: layout(kv_len=11), ValueError, "kv_len=11.*kv_len=10"),
    "a layout for more heads": (lambda: layout(heads=8), ValueError, "heads=8.*heads=4"),
    "one head of a per-head pattern": (lambda: layout(lc.random(2, per_head=True)), ValueError, "heads=1.*heads=4"),
    "a layout for another offset": (lambda: layout() | {"q_offset": 3}, ValueError, "q_offset=0.*q_offset=3"),
    "a layout for another layer": (lambda: layout(LAYERED, layer=0) | {"layer": 1}, ValueError, "layer=0.*layer=1"),
    "a layout for an empty call": (lambda: layout() | qkv(2, 4, 0, 8), ValueError, "seq_len=10.*seq_len=0"),
}


@pytest.mark.parametrize(("change", "error", "message"), BAD.values(), ids=BAD)
def test_bad_arguments(change, error, message, monkeypatch):
    monkeypatch.setattr(Call, "__init__", lambda *_, **__: pytest.fail("a backend was about to run"))
    with pytest.raises(error, match=message):
        lc.attention(**GOOD | change())


def test_the_arguments_that_the_bad_ones_start_from_are_good():
    assert lc.attention(**GOOD).shape == lc.attention(**GOOD | layout() | padding(2, 10)).shape == (2, 4, 10, 8)


def test_options_are_keyword_only():
    with pytest.raises(TypeError, match="positional"):
        lc.attention(*GOOD.values(), 0.125)


def test_a_grid_that_does_not_fit_names_its_own_file_beside_an_equal_one(tmp_path):
    paths, q = [tmp_path / "first.yaml", tmp_path / "second.yaml"], torch.zeros(1, 5, 8)
    for path in paths:
        path.write_text("pattern:\n  neighborhood: {grid: [9], size: [3]}\n")
    for path, pattern in zip(paths, list(map(lc.load, paths)), strict=True):
        with pytest.raises(lc.SpecError) as caught:
            lc.attention(q, q, q, pattern)
        assert (caught.value.file, caught.value.line) == (str(path), 2)
