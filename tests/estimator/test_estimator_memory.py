"""The estimator's peaks against the allocations that each path makes. No kernel is launched, so they are quick."""

from functools import partial
from itertools import accumulate

import pytest
import torch

import layoutc as lc
from benchmarks.cases import SUITE
from benchmarks.estimator import naive_attention, step
from layoutc.backends.call import Arguments, Call
from layoutc.bench.memory import peak_bytes
from layoutc.bench.reference import Inputs
from layoutc.estimator.census import Census
from layoutc.estimator.launches import cta_for
from layoutc.estimator.workload import Workload, dtype_name
from layoutc.layout.build import compile_for
from layoutc.ops.staged_attention import staged_attention
from sweeps import sweep

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
EACH_MODE = pytest.mark.parametrize("mode", sweep(["training", "inference"]))
LONGFORMER = lc.window(before=128, after=128) | lc.global_(first=8)
THREE_PASSES = lc.window(last=64) | (lc.stride(61) & lc.causal()) | (lc.stride(64) & lc.causal())


@pytest.fixture
def without_launches(monkeypatch, cache_folder):
    """With empty caches too, so that a layout's tables are uploaded within the measurement."""
    pytest.importorskip("triton")
    from layoutc.runtime.target import Target

    h100 = Target(90, 132, runs_gluon=True, launch=lambda *_: None)
    # On a CPU, `auto` would be the torch backend.
    monkeypatch.setattr("layoutc.backends.dispatch.runs_kernels", lambda *_: True)
    for module in ("dispatch", "staged.triton_ops"):
        monkeypatch.setattr(f"layoutc.backends.{module}.target_of", lambda device: h100)
    # And it would be planned for the portable kernels.
    monkeypatch.setattr("layoutc.backends.prepare._fused_kernels", kernels_on_an_h100)


def kernels_on_an_h100(given):
    (batch, heads, queries, head_dim), (_, kv_heads, keys, _) = given.q.shape, given.k.shape
    return Workload(
        batch, heads, kv_heads, queries, keys, head_dim, given.v.shape[3], dtype_name(given.q.dtype), True
    ).kernels


def measured_and_predicted(path, attend_with, pattern, mode, tokens, batch=1, heads=4, head_dim=64, **sizes):
    """`attend_with(layout)` gives the function to measure."""
    call = {"batch": batch, "heads": heads, "head_dim": head_dim, "training": mode == "training"} | sizes
    layout = compile_for(
        lc.estimate(pattern, tokens, **call)._workload.kernels, pattern, tokens, heads, sizes.get("kv_len")
    )
    measured = measure(lambda *qkv: attend_with(layout)(*qkv), mode, tokens, **call)
    return measured, lc.estimate(layout, **call).memory[mode][path]


def measure(attend, mode, tokens, batch=1, heads=4, head_dim=64, **sizes):
    q_shape = (batch, heads, tokens, head_dim)
    k_shape = (batch, sizes.get("kv_heads", heads), sizes.get("kv_len", tokens), head_dim)
    empty = partial(torch.empty, dtype=getattr(torch, sizes.get("dtype", "bfloat16")), device=DEVICE)
    v_shape, out_shape = ((*shape[:3], sizes.get("value_dim", head_dim)) for shape in (k_shape, q_shape))
    inputs = Inputs(*(empty(shape, requires_grad=True) for shape in (q_shape, k_shape, v_shape)), empty(out_shape))
    held = sum(tensor.nbytes for tensor in inputs[: 4 if mode == "training" else 3])
    return held + peak_bytes(lambda: step(attend, inputs, mode), DEVICE)


FUSED = {
    "a band": (lc.window(last=300), {"tokens": 3000, "batch": 2}),
    "global rows, cut into splits": (LONGFORMER, {"tokens": 16384}),
    "splits at a batch of 3": (LONGFORMER, {"tokens": 8192, "batch": 3, "heads": 2, "head_dim": 80}),
    "portable splits": (LONGFORMER, {"tokens": 16384, "head_dim": 32}),
    "splits of narrower values": (LONGFORMER, {"tokens": 8192, "head_dim": 192, "value_dim": 128}),
    "splits of values in slices": (LONGFORMER, {"tokens": 8192, "head_dim": 40, "value_dim": 300}),
    "long rows that share a cta's splits": (LONGFORMER | lc.global_(first=448), {"tokens": 16384, "heads": 1}),
    "long lists, which name runs": (lc.causal(), {"tokens": 65536, "heads": 1, "head_dim": 40}),
    "lists that outweigh one small head": (lc.causal(), {"tokens": 32000, "heads": 1, "head_dim": 40}),
    "two passes": (lc.load("strided"), {"tokens": 8192, "head_dim": 32}),
    "three passes, summed in float32": (THREE_PASSES, {"tokens": 16384, "heads": 2}),
    "five products": (lc.causal(), {"tokens": 8100, "batch": 8, "head_dim": 128, "value_dim": 72}),
    "a mask for each tile": (lc.random(40), {"tokens": 4096, "heads": 1}),
    "grouped heads with their own key orders": (lc.load("fixed_per_head"), {"tokens": 4096, "kv_heads": 1}),
    "float32": (lc.causal(), {"tokens": 2048, "dtype": "float32", "head_dim": 16}),
    "a cache": (lc.causal(), {"tokens": 200, "kv_len": 5000, "kv_heads": 2}),
}


def by_default(layout):
    return partial(lc.attention, pattern=layout)


@EACH_MODE
@pytest.mark.parametrize("name", FUSED)
def test_fused(name, mode, without_launches):
    pattern, sizes = FUSED[name]
    measured, items = measured_and_predicted("fused", by_default, pattern, mode, **sizes)
    assert sum(items.values()) == pytest.approx(measured, rel=0.015), items
    if "splits" in name or "summed" in name:
        assert items["scratch"] > 0.02 * measured


@pytest.mark.parametrize("head_dim", [64, 128])
def test_five_products_take_no_more_than_dense_attention(head_dim, without_launches):
    sizes = {"tokens": 8192, "batch": 2, "heads": 16, "head_dim": head_dim}
    measured, items = measured_and_predicted("fused", by_default, lc.causal(), "training", **sizes)
    dense = lc.estimate(lc.causal(), 8192, batch=2, heads=16, head_dim=head_dim).memory["training"]["dense_fused"]
    assert items["scratch"] == dense["scratch"] and measured <= sum(dense.values())


@pytest.mark.long
@EACH_MODE
@pytest.mark.parametrize("name", ["causal", "window", "random128", "phi3", "longformer", "bigbird", "fixed", "strided"])
def test_the_suite(name, mode, without_launches):
    case = SUITE[name]
    sizes = {"tokens": case.tokens, "batch": case.batch, "head_dim": case.head_dim}
    measured, items = measured_and_predicted("fused", by_default, case.pattern(), mode, **sizes)
    assert sum(items.values()) == pytest.approx(measured, rel=0.003), items


FITTED = {
    "a band": (lc.window(last=300), {"tokens": 3000, "batch": 2}),
    "the splits of the class, for each batch row": (LONGFORMER, {"tokens": 9000, "batch": 3}),
    "portable splits": (LONGFORMER, {"tokens": 9000, "head_dim": 32}),
    "lists of a class twice as long": (lc.causal(), {"tokens": 16500, "heads": 1, "head_dim": 40}),
    "runs in the class's lists": (lc.causal(), {"tokens": 40000, "heads": 1, "head_dim": 40}),
    "two passes": (lc.load("strided"), {"tokens": 5000, "head_dim": 32}),
    "three passes": (THREE_PASSES, {"tokens": 12000, "heads": 2, "head_dim": 32}),
    "a mask for each tile of the class": (lc.random(40, among="past"), {"tokens": 2100, "heads": 1}),
    "a cache": (lc.causal(), {"tokens": 200, "kv_len": 5000, "kv_heads": 2}),
    "exact, as the pattern depends on the length": (lc.neighborhood([42, 50], [7, 9]), {"tokens": 2100, "heads": 1}),
    "exact, as the last query skips its key": (LONGFORMER - lc.window(last=1), {"tokens": 9000}),
}


@pytest.mark.long
@EACH_MODE
@pytest.mark.parametrize("name", FITTED)
def test_a_pattern_on_a_length_between_size_classes(name, mode, without_launches):
    pattern, sizes = FITTED[name]
    measured = measure(partial(lc.attention, pattern=pattern), mode, **sizes)
    call = {"heads": 4, "training": mode == "training"} | sizes
    items = lc.estimate(pattern, call.pop("tokens"), **call).memory[mode]["fused"]
    assert sum(items.values()) == pytest.approx(measured, rel=0.015), items


MIXED = [2048, 500, 9000, 0, 70, 3000]
PACKED = {
    "a band": (lc.window(last=300), MIXED, {}),
    "room for splits in every document": (LONGFORMER, MIXED, {}),
    "portable splits": (LONGFORMER, MIXED, {"head_dim": 32}),
    "two passes": (lc.load("strided"), MIXED, {"head_dim": 32}),
    "a mask for each tile of every class": (lc.random(40, among="past"), [2100, 30], {"heads": 1}),
    "grouped heads": (lc.causal(), MIXED, {"kv_heads": 1, "head_dim": 128}),
    "many short documents": (lc.causal(), [5, 17, 40, 90] * 500, {}),
    "float32": (lc.causal(), [700, 300], {"dtype": "float32"}),
    "a negative at": (lc.window(before=128, after=128) | lc.global_(at=[0, -1]), MIXED, {}),
}


@pytest.mark.long
@EACH_MODE
@pytest.mark.parametrize("name", PACKED)
def test_packed_documents(name, mode, without_launches):
    pattern, documents, sizes = PACKED[name]
    cu_seqlens = torch.tensor([0, *accumulate(documents)], dtype=torch.int32, device=DEVICE)
    attend = partial(lc.attention, pattern=pattern, cu_seqlens=cu_seqlens, max_seqlen=max(documents))
    measured = measure(attend, mode, sum(documents), **sizes)
    items = lc.estimate(pattern, documents=documents, **{"heads": 4} | sizes).memory[mode]["fused"]
    # The lists of the launches that serve a sequence's end are not counted.
    assert sum(items.values()) == pytest.approx(measured, rel=0.05 if "negative" in name else 0.015), items


@pytest.mark.parametrize("head_dim", [32, 40, 64, 100, 128, 136])
@pytest.mark.parametrize(("tokens", "dtype"), [(1024, "float16"), (1025, "float16"), (1025, "float32")])
def test_each_kernel_is_expected_in_the_family_that_it_takes(tokens, dtype, head_dim):
    pytest.importorskip("triton")
    from ahead_of_time import hopper_kernels_of
    from layoutc.runtime.target import Target

    layout, q = lc.compile(lc.causal(), tokens), torch.empty(1, 1, tokens, head_dim, dtype=getattr(torch, dtype))
    found = hopper_kernels_of(Call(Arguments(q, q, q), layout), Target(90, 132, runs_gluon=True))
    workload = Workload(1, 1, 1, tokens, tokens, head_dim, head_dim, dtype, training=True)
    for kernel in ("forward", "dq", "dkv"):
        expected = cta_for(kernel, workload, Census(layout.contents.request, 1))
        assert (kernel in found) == (expected is not None)


STAGED = {
    "blocks of 64": (lc.causal(), {"tokens": 2000, "batch": 2}),
    "blocks of 16, reordered when fused": (lc.load("strided"), {"tokens": 4096}),
    "a mask for each block": (lc.random(100), {"tokens": 1024, "heads": 1}),
    "so few scores that the gradients set the peak": (lc.chunks(16), {"tokens": 4096, "head_dim": 128}),
    "the same with grouped heads": (lc.chunks(16), {"tokens": 4096, "head_dim": 128, "kv_heads": 2}),
    "float32": (LONGFORMER, {"tokens": 2048, "dtype": "float32"}),
    "a cache": (lc.window(last=700), {"tokens": 200, "kv_len": 5000}),
}


@EACH_MODE
@pytest.mark.parametrize("name", STAGED)
def test_staged(name, mode, without_launches):
    def attend_with(layout):
        return lambda q, k, v: staged_attention(Arguments(q, k, v, digest=layout.digest, backend="triton"))[0]

    pattern, sizes = STAGED[name]
    measured, items = measured_and_predicted("staged", attend_with, pattern, mode, **sizes)
    assert sum(items.values()) == pytest.approx(measured, rel=0.02), items


@EACH_MODE
@pytest.mark.parametrize(
    ("pattern", "mask_heads", "sizes"),
    [(lc.causal(), 1, {}), (lc.heads([lc.causal(), lc.full()]), 4, {"kv_heads": 2, "kv_len": 700})],
)
def test_naive(pattern, mask_heads, sizes, mode):
    def attend_with(layout):
        forbidden = torch.zeros(mask_heads, layout.seq_len, layout.kv_len, dtype=torch.bool, device=DEVICE)
        return partial(naive_attention, forbidden=forbidden)

    # The first run leaves cuBLAS its workspaces.
    for _ in range(2):
        measured, items = measured_and_predicted(
            "dense_naive", attend_with, pattern, mode, 512, head_dim=32, dtype="float32", **sizes
        )
    # Of the four matrices, one is a product that only CUDA's softmax writes out.
    absent = items["scores"] / 4 if mode == "training" and DEVICE.type == "cpu" else 0
    assert sum(items.values()) - absent == pytest.approx(measured, rel=0.01), items
