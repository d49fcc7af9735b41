"""Packed documents, left-padded rows and decoding: each sequence gives what it would give alone."""

import itertools
import math

import numpy as np
import pytest
import torch

import layoutc as lc
import oracle
import reference
from layoutc.backends import dtypes
from layoutc.layout import build
from random_specs import to_pattern
from sweeps import sweep
from targets import HOPPER_CUDA, TORCH_CPU, TRITON_CUDA, TRITON_INTERPRETED, USUAL, Target, only_on

SINKS = {"all": ["causal", {"any": [{"window": {"last": 70}}, {"columns": {"first": 3}}]}]}
PER_HEAD = {"heads": [SINKS, {"any": [{"stride": {"every": 3}}, {"rows": {"first": 2}}]}]}
SCATTERED = {"block": 32, "any": [{"random": {"per_row": 2, "among": "past"}}, {"stride": {"every": 4}}]}
SPECS = {"sinks": SINKS, "per head": PER_HEAD, "causal": "causal", "full": "full"}
EACH_SPEC = pytest.mark.parametrize("spec", sweep(list(SPECS.values()), 2), ids=SPECS)


def indices(values, like, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=like.device)


def check_packed(target, spec, boundaries, q, k, v, **options):
    """The tokens past the last boundary hold NaN."""
    (_, heads, tokens, _), grad_out = q.shape, reference.random_like(q.new_empty(*q.shape[:3], v.shape[3]))
    mask = np.zeros((heads, tokens, tokens), bool)
    for begin, end in itertools.pairwise(boundaries):
        if begin < end:
            mask[:, begin:end, begin:end] = oracle.allowed(spec, end - begin, end - begin, heads=heads)
    for tensor in (q, k, v, grad_out):
        tensor[:, :, boundaries[-1] :] = math.nan
    options |= {"cu_seqlens": indices(boundaries, q), "backend": target.backend, "grad_out": grad_out}
    return reference.check_attention(q, k, v, to_pattern(spec), mask, **options)


def check_started(target, spec, starts, q, k, v, **options):
    """The tokens before each start hold NaN."""
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    offset = int(options.get("q_offset", keys - queries))
    mask = np.zeros((batch, heads, queries, keys), bool)
    for row, start in enumerate(starts or [0] * batch):
        first = max(start - offset, 0)
        if first < queries:
            alone = oracle.allowed(spec, queries - first, keys - start, heads=heads, q_offset=offset + first - start)
            mask[row, :, first:, start:] = alone
        q[row, :, :first], k[row, :, :start], v[row, :, :start] = math.nan, math.nan, math.nan
    options |= {"starts": starts and indices(starts, q), "backend": target.backend}
    return reference.check_attention(q, k, v, to_pattern(spec), mask, **options)


def all_options(q, k):
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    return {
        "dropout_p": 0.25,
        "softcap": 4.0,
        "alibi_slopes": torch.linspace(0.01, 0.1, heads, device=q.device),
        "bias": [reference.random_like(q.new_empty(heads, queries, keys)).requires_grad_()],
        "key_padding_mask": (torch.arange(batch * keys, device=q.device) % 7 == 2).view(batch, keys),
        "return_lse": True,
    }


@EACH_SPEC
@pytest.mark.usefixtures("poisoned_memory")
def test_packed_documents_with_an_empty_one_and_slack(target, spec):
    boundaries = [0, 1, 1, 141, 205, 230] if target.is_interpreted else [0, 1, 1, 141, 205, 230, 700, 828, 900]
    q, k, v = target.inputs(1, 2, boundaries[-1] + 14, 32, kv_heads=1, dtype=torch.float16)
    check_packed(target, spec, boundaries, q, k, v, return_lse=True)


def test_packed_documents_whose_tiles_are_listed(target):
    boundaries = [0, 30, 30 + (400 if target.is_interpreted else 1000)]
    q, k, v = target.inputs(1, 1, boundaries[-1], 16, dtype=torch.float16)
    spec = {"block": 64, "stride": {"every": 2}} if target.is_interpreted else SCATTERED
    check_packed(target, spec, boundaries, q, k, v, max_seqlen=1024)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_packed_documents_with_every_option(target, dtype):
    q, k, v = target.inputs(1, 2, 110, 32, dtype=dtype)
    check_packed(target, USUAL, [0, 30, 100], q, k, v, max_seqlen=1000, **all_options(q, k))


@pytest.mark.parametrize("boundaries", [[0], [0, 0], [0, 20]], ids=["no document", "an empty one", "a single one"])
def test_few_documents(target, boundaries):
    check_packed(target, "causal", boundaries, *target.inputs(1, 2, 20, 32, kv_heads=1, dtype=torch.float16))


@pytest.mark.long
@only_on(TORCH_CPU, TRITON_CUDA, HOPPER_CUDA)
def test_thousands_of_short_documents(target):
    boundaries = [0, *np.random.default_rng(0).integers(0, 3, 1500).cumsum().tolist()]
    check_packed(target, "causal", boundaries, *target.inputs(1, 2, 1600, 32, kv_heads=1, dtype=torch.float16))


@only_on(TRITON_CUDA, HOPPER_CUDA)
@pytest.mark.parametrize("dim", [64, 128])
def test_long_packed_documents(target, dim):
    q, k, v = target.inputs(1, 2, 5000, dim, dtype=torch.bfloat16)
    check_packed(target, "causal", [0, 2049, 2100, 4990], q, k, v, max_seqlen=4096)


@EACH_SPEC
@pytest.mark.parametrize("queries", [150, 75, 3], ids=["whole", "a later chunk", "decoding"])
@pytest.mark.usefixtures("poisoned_memory")
def test_left_padded_rows(target, spec, queries):
    starts = [9, 148] if target.is_interpreted else [0, 9, 80, 148, 150]
    q, k, v = target.inputs(len(starts), 2, queries, 32, keys=150, kv_heads=1, dtype=torch.float16)
    check_started(target, spec, starts, q, k, v)


@pytest.mark.long
@pytest.mark.parametrize("queries", [40, 2], ids=["a chunk", "decoding"])
def test_a_static_cache_with_every_option(target, queries):
    q, k, v = target.inputs(2, 4, queries, 32, keys=120, kv_heads=2, dtype=torch.float32)
    check_started(target, SINKS, [0, 11], q, k, v, q_offset=indices(70, q, torch.int64), **all_options(q, k))


@pytest.mark.parametrize(
    ("spec", "heads", "kv_heads", "dim"),
    [
        pytest.param("causal", 3, 1, 80, id="a row long enough to split"),
        pytest.param({"any": [{"window": {"last": 64}}, {"stride": {"every": 64}}]}, 2, 1, 16, id="reordered passes"),
        pytest.param({"heads": [SINKS, SINKS, SCATTERED, SCATTERED]}, 4, 1, 16, id="two plans in a group"),
        pytest.param(SINKS, 20, 1, 300, id="a large group and a sliced head"),
    ],
)
def test_decoding_reads_only_the_allowed_keys(target, spec, heads, kv_heads, dim):
    keys = 2100
    q, k, v = target.inputs(1, heads, 1, dim, keys=keys, kv_heads=kv_heads, dtype=torch.float16)
    mask = oracle.allowed(spec, 1, keys, heads=heads)
    k[:, :, ~mask.any((0, 1))], v[:, :, ~mask.any((0, 1))] = math.nan, math.nan
    out, lse = target.attention(q, k, v, to_pattern(spec), return_lse=True)
    reference.assert_accurate({"out": out, "lse": lse}, q, k, v, mask)


@only_on(TORCH_CPU, TRITON_CUDA)
def test_decoding_a_pattern_that_depends_on_the_length(target):
    """In float32, a single query's errors are noise that differs between CPUs."""
    q, k, v = target.inputs(1, 2, 1, 32, keys=200, dtype=torch.float16)
    target.check(q, k, v, {"any": [SINKS, {"columns": {"at": [-100]}}]})


@pytest.fixture
def builds(monkeypatch, cache_folder):
    """The lengths for which tables are built."""
    lengths, original = [], build.build_contents

    def counted(request, *choose):
        lengths.append(request.kv_len)
        return original(request, *choose)

    monkeypatch.setattr(build, "build_contents", counted)
    return lengths


@only_on(TORCH_CPU, TRITON_CUDA)
def test_decoding_builds_tables_once_for_each_doubling(target, builds):
    (q, k, v), pattern = target.inputs(1, 2, 300, 32), to_pattern(SINKS)
    steps = [target.attention(q[:, :, n - 1 : n], k[:, :, :n], v[:, :, :n], pattern) for n in range(60, 301)]
    assert builds == [64, 128, 256, 512]
    reference.assert_accurate({"out": torch.cat(steps, 2)}, q[:, :, 59:], k, v, oracle.allowed(SINKS, 241, 300))


@only_on(TORCH_CPU, TRITON_CUDA)
@pytest.mark.parametrize("call", ["whole", "decoding", "packed"])
def test_layers_with_one_mask_share_its_layout(target, builds, cache_folder, call):
    band, (q, k, v) = lc.window(last=9), target.inputs(1, 2, 1 if call == "decoding" else 60, 16, keys=60)
    options = {"cu_seqlens": indices([0, 25, 60], q)} if call == "packed" else {}
    pattern = lc.layers(band, band, lc.full()) & lc.causal()
    outs = [target.attention(q, k, v, pattern, layer=layer, **options) for layer in range(32)]
    assert len(builds) == len(list(cache_folder.rglob("*.layout"))) == 2
    assert torch.equal(outs[31], target.attention(q, k, v, band & lc.causal(), **options))
    assert torch.equal(outs[29], target.attention(q, k, v, lc.full() & lc.causal(), **options))
    assert len(builds) == 2


@only_on(TORCH_CPU, TRITON_CUDA)
def test_new_boundaries_build_no_new_tables(target, builds):
    (q, k, v), pattern = target.inputs(1, 2, 400, 32), to_pattern(SINKS)
    for cut in range(150, 250, 7):
        target.attention(q, k, v, pattern, cu_seqlens=indices([0, cut, 400], q), max_seqlen=256)
    assert builds == ([256] if target.backend == "torch" else [256, 64, 128])


@only_on(TRITON_CUDA, HOPPER_CUDA)
def test_a_cuda_graph_follows_new_boundaries_and_draws_new_dropout(target):
    q, k, v = (x.requires_grad_() for x in target.inputs(1, 2, 400, 32))
    boundaries, pattern = indices([0, 100, 400], q), to_pattern(SINKS)

    def step():
        out = target.attention(q, k, v, pattern, cu_seqlens=boundaries, max_seqlen=400)
        dropped = target.attention(q, k, v, pattern, dropout_p=0.5)
        decoded = target.attention(q[:, :, :1], k, v, pattern, q_offset=boundaries[1])
        return dropped.detach(), decoded.detach(), out.detach(), *torch.autograd.grad(out, (q, k, v), q.detach())

    step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step()
    graph.replay()
    first_dropped = captured[0].clone()
    boundaries[1] = 277
    graph.replay()
    assert not torch.equal(captured[0], first_dropped)
    assert all(map(torch.equal, captured[1:], step()[1:]))


@only_on(TORCH_CPU, TRITON_CUDA)
def test_one_compiled_graph_serves_all_options_and_new_boundaries(target):
    q, k, v = target.inputs(1, 2, 100, 32, dtype=torch.float32)
    pattern, options = to_pattern(SINKS), all_options(q, k) | {"dropout_p": 0.0}
    bias = options.pop("bias")

    def attend(q, k, v, term, boundaries):
        packed, _ = target.attention(q, k, v, pattern, cu_seqlens=boundaries, bias=term, **options)
        return packed + target.attention(q[:, :, :1], k, v, pattern, q_offset=boundaries[1], starts=boundaries[:1])

    compiled = torch.compile(attend, fullgraph=True, backend="inductor" if q.is_cuda else "aot_eager")
    for nth, cut in enumerate((30, 77)):
        with torch.compiler.set_stance("fail_on_recompile" if nth else "default"):
            boundaries = indices([0, cut, 100], q)
            got, expected = (
                reference.differentiate(lambda *x, f=function, b=boundaries: f(*x, b), q, k, v, q, bias=bias)
                for function in (compiled, attend)
            )
        torch.testing.assert_close(got, expected)


BAD_BOUNDS = [
    ({"cu_seqlens": [0, 60, 30, 100]}, r"must not decrease, got cu_seqlens\[2\] = 30 after 60"),
    ({"cu_seqlens": [0, -(1 << 31), 100]}, "must not decrease"),
    ({"cu_seqlens": [0, 50, 1 << 30]}, "past the 100 tokens"),
    ({"cu_seqlens": [30, 100]}, "must begin with 0, got 30"),
    ({"cu_seqlens": [0, 30, 100], "max_seqlen": 40}, "document 1 of cu_seqlens has 70 tokens, over max_seqlen=40"),
    ({"starts": [-1]}, r"starts\[0\] = -1"),
    ({"starts": [101]}, r"starts\[0\] = 101"),
    ({"starts": [0], "q_offset": [1 << 20]}, "every query must have its own key"),
]


def as_tensors(options, like):
    return {name: indices(value, like) if isinstance(value, list) else value for name, value in options.items()}


@pytest.mark.parametrize(("options", "message"), BAD_BOUNDS)
def test_bad_bounds_on_the_host_raise(options, message):
    q, k, v = reference.random_inputs(1, 1, 100, 8)
    with pytest.raises(ValueError, match=message):
        lc.attention(q, k, v, lc.causal(), **as_tensors(options, q))


@only_on(TRITON_INTERPRETED, TRITON_CUDA)
@pytest.mark.parametrize("options", [options for options, _ in BAD_BOUNDS])
def test_bad_bounds_that_only_the_kernels_see_give_nan(target, options, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    q, k, v = target.inputs(1, 2, 100, 32, kv_heads=1, dtype=torch.float16)
    options = as_tensors({"max_seqlen": 100} | options if "cu_seqlens" in options else options, q)
    for queries in (q, q[:, :, :1]) if "starts" in options else (q,):
        results = reference.differentiate(
            lambda *qkv: target.attention(*qkv, lc.causal(), **options), queries, k, v, queries
        )
        assert results["out"].isnan().all()


@pytest.mark.parametrize(
    ("pattern", "options", "error", "message"),
    [
        (lc.global_(at=[-1]) | lc.random(1025), {"cu_seqlens": [0, 8]}, ValueError, "`random` among all keys"),
        (lc.global_(at=[-1, -3, -5, -7]), {"cu_seqlens": [0, 8]}, ValueError, "more than 6 segments"),
        (lc.rows(at=[-1]) | lc.block(2, lc.rows(at=[-2])), {"cu_seqlens": [0, 8]}, ValueError, "different sizes"),
        (lc.causal() & ~lc.block(2, lc.random(1025)), {"starts": [0]}, ValueError, "starts .* `random` among all"),
        (lc.neighborhood([8], [3]), {"cu_seqlens": [0, 8]}, ValueError, "`neighborhood`"),
        (lc.matrix(np.eye(8)), {"cu_seqlens": [0, 8]}, ValueError, "`matrix`"),
        (lc.compile(lc.causal(), 8), {"cu_seqlens": [0, 8]}, ValueError, "Pass its pattern"),
        (lc.causal(), {"max_seqlen": 8}, ValueError, "cu_seqlens, which was not given"),
        (lc.causal(), {"cu_seqlens": [0, 8], "starts": [0]}, ValueError, "cannot go with starts"),
        (lc.causal(), {"cu_seqlens": [[0, 8]]}, ValueError, r"\[documents \+ 1\], got \[1, 2\]"),
        (lc.causal(), {"cu_seqlens": (0, 8)}, TypeError, "int32 or int64 tensor, got tuple"),
        (lc.causal(), {"starts": [0, 0]}, ValueError, r"\[batch\] = \[1\], got \[2\]"),
        (lc.causal(), {"starts": [0], "backend": "staged"}, NotImplementedError, "does not take starts"),
    ],
)
def test_what_sequences_cannot_serve_is_refused_by_name(pattern, options, error, message):
    q, k, v = reference.random_inputs(1, 1, 8, 4)
    with pytest.raises(error, match=message):
        lc.attention(q, k, v, pattern, **as_tensors(options, q))


@pytest.mark.parametrize("queries", [100, 2])
def test_float32_on_a_card_with_quick_float64_is_rounded_once(queries, monkeypatch):
    monkeypatch.setattr(dtypes, "_has_quick_float64", lambda device: True)
    q, k, v = reference.random_inputs(2, 4, queries, 32, keys=100, kv_heads=2)
    check_started(Target("torch", "cpu"), SINKS, [0, 11], q, k, v, **all_options(q, k))
    q, k, v = (x.nan_to_num() for x in (q, k, v))
    exact = lc.attention(q.double(), k.double(), v.double(), lc.causal())
    assert torch.equal(lc.attention(q, k, v, lc.causal()), exact.float())


def test_the_first_step_reads_nothing_else_of_an_unwritten_cache(target):
    q, k, v = target.inputs(1, 2, 1, 32, keys=100, kv_heads=1, dtype=torch.float16)
    k[:, :, 1:], v[:, :, 1:] = math.nan, math.nan
    assert torch.equal(target.attention(q, k, v, lc.causal(), q_offset=0), v[:, :, :1].expand_as(q))


def test_more_queries_than_keys_are_refused_without_reading_the_offset(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    q, k, v = reference.random_inputs(1, 1, 100, 8, keys=40)
    with pytest.raises(ValueError, match="got 100 queries and 40 keys"):
        lc.attention(q, k, v, lc.causal(), starts=indices([0], q), q_offset=indices(0, q))
