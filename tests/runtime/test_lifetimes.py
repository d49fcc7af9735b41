"""CUDA graphs, streams and threads: tables outlast their readers, and the host's work stays out of graphs."""

import gc
import itertools

import numpy as np
import pytest
import torch

import layoutc as lc
import reference
from layoutc.backends import dispatch
from layoutc.backends.call import Arguments
from layoutc.layout import cache
from layoutc.ops import capture, fused_attention
from layoutc.runtime.tables import DeviceTables
from processes import run_python
from targets import HOPPER_CUDA, QUICK_OR_LONG, TARGETS, TORCH_CPU, TORCH_CUDA, TRITON_CUDA, TRITON_INTERPRETED, only_on

STREAMING = lc.window(last=64) | lc.columns(first=4)
# About a second. The test says so if that was too short.
CYCLES = 2_000_000_000


def on_gpu(*values):
    return torch.tensor(values, device="cuda", dtype=torch.int32).squeeze()


def make_call(way):
    """A function of q, k and v at 512 tokens."""
    backend, _, kind = way.partition(" ")
    if kind == "weights":
        return lambda q, k, v: lc.attention_weights(q, k, STREAMING).to_dense() @ v
    options = {"cu_seqlens": on_gpu(0, 100, 512), "max_seqlen": 512} if kind == "packed" else {}
    options |= {"q_offset": on_gpu(300)} if kind in ("decoding", "chunk") else {}
    queries = {"decoding": 1, "chunk": 40}.get(kind, 512)
    return lambda q, k, v: lc.attention(q[:, :, :queries], k, v, STREAMING, backend=backend, **options)


def step(attend, inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = attend(*leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, inputs[0][:, :, : out.shape[2]])


def inputs_on_gpu(seed=0, tokens=512):
    return reference.random_inputs(1, 4, tokens, 64, dtype=torch.float16, device="cuda", seed=seed)


def evict_and_overwrite():
    """With zeros, so that a kernel that reads them as tables stays within its tensors."""
    cache.clear_memory()
    gc.collect()
    sizes = [1 << 18] * 16 + [1 << 13] * 128 + [512] * 6000
    return [torch.zeros(size, dtype=torch.uint8, device="cuda") for size in sizes]


WAYS = ["torch", "staged", "staged weights", "triton", "triton packed", "triton decoding", "triton chunk"]
EACH_WAY = pytest.mark.parametrize("way", [*WAYS, pytest.param("hopper", marks=HOPPER_CUDA.marks)])
# The third call is a replay, which reaches its tables by another road.
EACH_AGE = pytest.mark.parametrize("earlier_calls", [1, 3])


@pytest.mark.gpu
@EACH_WAY
@EACH_AGE
@pytest.mark.usefixtures("cache_folder")
def test_a_graph_keeps_its_tables(way, earlier_calls):
    attend, static, other = make_call(way), inputs_on_gpu(), inputs_on_gpu(seed=1)
    for _ in range(earlier_calls):
        expected = step(attend, other)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step(attend, static)
    _held = evict_and_overwrite()
    for tensor, values in zip(static, other, strict=True):
        tensor.copy_(values)
    graph.replay()
    assert all(map(torch.equal, captured, expected))


@pytest.mark.gpu
@EACH_WAY
@EACH_AGE
@pytest.mark.usefixtures("cache_folder")
def test_a_call_that_waits_on_another_stream_keeps_its_tables(way, earlier_calls):
    attend, inputs, side = make_call(way), inputs_on_gpu(), torch.cuda.Stream()
    # Loading a kernel or asking the driver for memory would wait for the other stream.
    torch.cuda._sleep(1)
    with torch.cuda.stream(side):
        step(attend, inputs)
    evict_and_overwrite()
    for _ in range(earlier_calls):
        expected = step(attend, inputs)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(2 * CYCLES)
        queued = step(attend, inputs)
    _held = evict_and_overwrite()
    torch.cuda.current_stream().synchronize()
    assert not side.query(), "the call ran before its tables were dropped"
    torch.cuda.synchronize()
    assert all(map(torch.equal, queued, expected))


@only_on(HOPPER_CUDA)
@pytest.mark.parametrize("dim", [64, 128])
def test_reordered_tokens_give_the_same_bits_on_two_streams_beside_a_graph(target, dim):
    def attend(*qkv):
        return target.attention(*qkv, lc.stride(4))

    sets = [target.inputs(2, 8, 4000, dim, dtype=torch.bfloat16, seed=seed) for seed in range(2)]
    expected, streams = [step(attend, inputs) for inputs in sets], [torch.cuda.Stream() for _ in sets]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step(attend, sets[0])
    wrong = torch.zeros(3, dtype=torch.int64, device="cuda")
    torch.cuda.synchronize()
    for turn in range(300):
        for nth, stream in enumerate(streams):
            with torch.cuda.stream(stream):
                found, wanted = step(attend, sets[(turn + nth) % 2]), expected[(turn + nth) % 2]
                wrong[nth] += sum((x != y).sum() for x, y in zip(found, wanted, strict=True))
        graph.replay()
        wrong[2] += sum((x != y).sum() for x, y in zip(captured, expected[0], strict=True))
    torch.cuda.synchronize()
    assert wrong.tolist() == [0, 0, 0]


@pytest.mark.gpu
def test_an_upload_neither_waits_for_a_stream_nor_takes_what_it_has_yet_to_read():
    """As torch.compile warms a CUDA graph up: on a stream of its own, freeing inputs that the default one made."""
    owner, side = DeviceTables(torch.device("cuda", 0)), torch.cuda.Stream()
    owner.upload(np.zeros(128, np.int32))
    inputs = [torch.ones(128, device="cuda") for _ in range(50)]
    torch.stack(inputs)  # Loading its kernel would wait.
    torch.cuda.synchronize()
    torch.cuda._sleep(CYCLES)
    with torch.cuda.stream(side):
        torch.cuda._sleep(CYCLES)
        read = torch.stack(inputs)
        del inputs
        for _ in range(50):
            owner.upload(np.zeros(128, np.int32))
    assert not torch.cuda.default_stream().query()
    torch.cuda.synchronize()
    assert bool((read == 1).all())


AFTER_THE_MAIN_THREAD = """
    import json, threading, torch
    import layoutc as lc

    def serve():
        threading.main_thread().join()
        q = torch.ones(1, 2, 70, 16, device=device, dtype=torch.float16, requires_grad=True)
        outs = [lc.attention(q, q, q, lc.window(last=keys), backend=backend) for keys in (9, 10)]
        outs.append(lc.attention_weights(q, q, lc.causal()).to_dense().sum(-1))
        sum(out.sum() for out in outs).backward()
        print(json.dumps([round(float(x.detach().mean()), 2) for x in (*outs, q.grad)]))

    threading.Thread(target=serve).start()
"""


@only_on(*QUICK_OR_LONG[: len(TARGETS)])
def test_a_thread_that_outlives_the_main_one_makes_the_first_calls(target):
    setup = f"device, backend = {target.device!r}, {target.backend!r}"
    assert run_python(setup, AFTER_THE_MAIN_THREAD) == [1, 1, 1, 2]


# The call's options, its pattern and its number of queries.
NEEDING_THE_HOST = {
    "no max_seqlen": lambda: ({"cu_seqlens": on_gpu(0, 100, 256)}, STREAMING, 256),
    "torch decoding": lambda: ({"backend": "torch"}, STREAMING, 1),
    "torch, a static cache": lambda: ({"backend": "torch", "q_offset": on_gpu(100)}, STREAMING, 1),
    "torch, left padding": lambda: ({"backend": "torch", "starts": on_gpu(7)[None]}, STREAMING, 256),
    "staged, an offset": lambda: ({"backend": "staged", "q_offset": on_gpu(100)}, STREAMING, 20),
    "an offset on the CPU": lambda: ({"q_offset": torch.tensor(100)}, STREAMING, 20),
    "an offset, and one length": lambda: ({"q_offset": on_gpu(100)}, STREAMING | lc.random(2), 20),
}
CAPTURABLE = {
    "torch": lambda: ({"backend": "torch"}, STREAMING, 256),
    "a static cache": lambda: ({"q_offset": on_gpu(100)}, STREAMING, 1),
    "a negative at": lambda: ({"q_offset": on_gpu(100)}, STREAMING | lc.columns(at=[-1]), 20),
    "max_seqlen": lambda: ({"cu_seqlens": on_gpu(0, 100, 256), "max_seqlen": 256}, STREAMING, 256),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*NEEDING_THE_HOST, *CAPTURABLE])
def test_reduce_overhead_follows_new_values(name):
    options, pattern, queries = (NEEDING_THE_HOST | CAPTURABLE)[name]()

    def attend(q, k, v):
        return lc.attention(2 * q[:, :, :queries], k, v, pattern, **options) * 2

    torch._dynamo.reset()
    compiled = torch.compile(attend, mode="reduce-overhead", fullgraph=True)
    for seed in range(4):
        if "cu_seqlens" in options or "q_offset" in options:
            (options["cu_seqlens"][1] if "cu_seqlens" in options else options["q_offset"]).add_(9)
        torch.compiler.cudagraph_mark_step_begin()
        inputs = inputs_on_gpu(seed, tokens=256)
        assert all(map(torch.equal, step(compiled, inputs), step(attend, inputs)))


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("name", NEEDING_THE_HOST)
def test_a_plain_capture_of_what_needs_the_host_is_refused_by_name(name):
    (options, pattern, queries), (q, k, v) = NEEDING_THE_HOST[name](), inputs_on_gpu(tokens=256)
    expected = lc.attention(q[:, :, :queries], k, v, pattern, **options)
    with pytest.raises(RuntimeError, match="layoutc cannot be captured"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        lc.attention(q[:, :, :queries], k, v, pattern, **options)
    assert torch.equal(lc.attention(q[:, :, :queries], k, v, pattern, **options), expected)


@only_on(TORCH_CPU, TRITON_INTERPRETED)
def test_exactly_the_calls_that_read_on_the_host_are_kept_out_of_graphs(target, monkeypatch):
    """With tensors that pass for a GPU's."""
    reads, (q, k, v) = [], target.inputs(1, 1, 20, 16, dtype=torch.float16)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr("layoutc.backends.bounds.is_capturing", reads.append)
    bounds, offset = torch.tensor([0, 5, 20]), {"q_offset_tensor": torch.tensor(3)}
    calls = [(20, {}), (1, {}), (9, {}), (1, offset), (9, offset), (20, {"starts": bounds[1:2]})]
    calls += [(20, {"cu_seqlens": bounds}), (20, {"cu_seqlens": bounds, "max_seqlen": 20})]
    with_offsets = itertools.product([STREAMING | lc.columns(at=[-1]), STREAMING | lc.random(2)], [(9, offset)])
    for pattern, (queries, options) in [*itertools.product([STREAMING], calls), *with_offsets]:
        given = Arguments(q[:, :, :queries], k, v, digest=pattern.digest, backend=target.backend, **options)
        reads.clear()
        dispatch.forward(given)
        assert capture.needs_the_host(given) == bool(reads), (queries, options)
    assert all(torch.Tag.cudagraph_unsafe in op.tags for op in fused_attention.OPS[True])


@only_on(TORCH_CUDA, TRITON_CUDA)
def test_inductor_draws_dropout_at_its_rate_and_anew(target):
    """With equal scores and the identity for values, the output shows the mask."""
    pattern, q = lc.full(), torch.zeros(2, 4, 64, 64, device="cuda", dtype=torch.float16)
    v = torch.eye(64, device="cuda", dtype=torch.float16).expand_as(q).contiguous()
    compiled = torch.compile(lambda q, v: target.attention(q, q, v, pattern, dropout_p=0.25), fullgraph=True)
    first, second = compiled(q, v) == 0, compiled(q, v) == 0
    assert first.float().mean().item() == pytest.approx(0.25, abs=0.02)
    assert (first & second).float().mean().item() == pytest.approx(0.25**2, abs=0.02)
