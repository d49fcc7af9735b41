"""From its third call on, a signature is replayed from a recording. Nothing may tell that from an ordinary run."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import layoutc as lc
import reference
from processes import run_python
from sweeps import sweep
from targets import TRITON_CUDA, TRITON_INTERPRETED, only_on

pytest.importorskip("triton")

from triton import knobs

from layoutc.backends import dispatch
from layoutc.backends.call import TENSOR_COUNT, Arguments
from layoutc.layout import cache
from layoutc.ops import checks
from layoutc.runtime import replay

pytestmark = pytest.mark.usefixtures("cache_folder")
PATTERN = lc.window(last=9)


def options_for(kind, q, seed):
    tokens = 20

    def numbers(*values):
        return torch.tensor(values, device=q.device)

    without_scores = {"key_padding_mask": (torch.arange(tokens, device=q.device) % 5 == seed)[None], "dropout_p": 0.2}
    terms = without_scores | {
        "bias": reference.random_like(q.new_empty(tokens), seed),
        "alibi_slopes": numbers(0.1 * seed),
    }
    return {
        "plain": {},
        "packed": terms | {"cu_seqlens": numbers(0, 3 + seed, tokens), "max_seqlen": tokens},
        "decoding": terms | {"starts": numbers(seed)},
        "documents": without_scores | {"cu_seqlens": numbers(0, 3 + seed, tokens), "max_seqlen": tokens},
        "padded documents": {
            "key_padding_mask": terms["key_padding_mask"],
            "cu_seqlens": numbers(0, 3 + seed),
            "max_seqlen": 9,
        },
        "offset": {"starts": numbers(seed), "q_offset": numbers(10 + seed), "softcap": 5.0},
    }[kind]


def run(target, kind, seed, **changes):
    queries = 1 if kind in ("decoding", "offset") else 20
    q, k, v = target.inputs(1, 1, queries, 16, keys=20, seed=seed, dtype=torch.float16)
    torch.manual_seed(seed)
    options = options_for(kind, q, seed) | changes
    return reference.differentiate(lambda *qkv: target.attention(*qkv, PATTERN, **options), q, k, v, q)


def refuse_launchers(monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("the launcher ran")

    monkeypatch.setattr(dispatch, "prepare", refuse)


@only_on(TRITON_INTERPRETED, TRITON_CUDA)
@pytest.mark.parametrize("kind", ["packed", "decoding", "documents"])
def test_a_replay_on_new_tensors_gives_the_launcher_s_bits(target, kind, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)  # Bounds on the host would be read there.
    expected = run(target, kind, seed=1)
    run(target, kind, seed=2)
    refuse_launchers(monkeypatch)
    reference.assert_same_bits(run(target, kind, seed=1), expected)


def refuse_the_long_way(monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("it went the long way")

    monkeypatch.setattr(checks, "checked_qkv", refuse)
    monkeypatch.setattr(dispatch, "prepare", refuse)


def known_inputs(target, *extra, **options):
    """Inputs that require gradients, for a forward call that is now recognised."""
    qkv = [x.requires_grad_() for x in target.inputs(1, 1, 20, 16, dtype=torch.float16)]
    for _ in range(2):
        target.attention(*qkv, *extra or [PATTERN], **options)
    return qkv


@pytest.mark.long
@only_on(TRITON_INTERPRETED, TRITON_CUDA)
@pytest.mark.parametrize("kind", ["plain", "padded documents", "offset"])
def test_a_recognised_call_gives_the_first_call_s_bits(target, kind, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)  # Bounds on the host would be read there.
    expected = run(target, kind, seed=1)
    for seed in (2, 3):
        run(target, kind, seed)
    refuse_the_long_way(monkeypatch)
    reference.assert_same_bits(run(target, kind, seed=1), expected)


@only_on(TRITON_INTERPRETED, TRITON_CUDA)
def test_a_recognised_call_differentiates_its_normaliser_and_refuses_a_second_derivative(target):
    q, k, v = target.inputs(1, 1, 20, 16, dtype=torch.float16)

    def attend(*qkv):
        return target.attention(*qkv, PATTERN, return_lse=True)

    first, *_, last = (reference.differentiate(attend, q, k, v, q + 1, k[..., 0].float()) for _ in range(4))
    reference.assert_same_bits(last, first)
    (dq,) = torch.autograd.grad(attend(q.requires_grad_(), k, v)[1].sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        dq.sum().backward()


@only_on(TRITON_INTERPRETED, TRITON_CUDA)
def test_bad_input_that_resembles_a_known_call_still_raises(target):
    q, k, v = known_inputs(target, scale=1)
    for query, changes, error in [
        (q, {"scale": True}, TypeError),
        (q, {"return_lse": 0}, TypeError),
        (q, {"backend": ["triton"]}, ValueError),
        (q, {"q_offset": False}, TypeError),
        (q.detach().to_sparse(), {}, TypeError),
        (None, {}, TypeError),
    ]:
        with pytest.raises(error):
            lc.attention(query, k, v, PATTERN, **{"scale": 1, "backend": "triton"} | changes)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        target.attention(forward_ad.make_dual(q, q), k, v, PATTERN, scale=1)


@only_on(TRITON_INTERPRETED)
def test_bounds_on_the_host_are_read_every_time(target):
    starts, offset = torch.tensor([3]), torch.tensor(0)
    qkv = known_inputs(target, starts=starts)
    with pytest.raises(ValueError, match="starts must lie"):
        target.attention(*qkv, PATTERN, starts=starts + 30)
    known_inputs(target, q_offset=offset)
    assert torch.equal(
        target.attention(*qkv, PATTERN, q_offset=offset + 2), target.attention(*qkv, PATTERN, q_offset=2)
    )


@only_on(TRITON_INTERPRETED, TRITON_CUDA)
def test_autocast_negated_views_and_triton_s_hooks_are_noticed(target, monkeypatch):
    q, k, v = known_inputs(target)
    assert torch.equal(target.attention(q, k, torch._neg_view(v), PATTERN), target.attention(q, k, -v, PATTERN))
    refuse_the_long_way(monkeypatch)
    with torch.no_grad():
        assert not target.attention(q, k, v, PATTERN).requires_grad
    with torch.autocast(target.device, torch.bfloat16), pytest.raises(RuntimeError, match="long way"):
        target.attention(q, k, v, PATTERN)
    monkeypatch.setattr(knobs.runtime.launch_enter_hook, "calls", [print])
    with pytest.raises(RuntimeError, match="long way"):
        target.attention(q, k, v, PATTERN)


@only_on(TRITON_INTERPRETED, TRITON_CUDA)
def test_saved_tensors_may_be_recomputed_by_a_replay_or_come_back_in_other_forms(target):
    qkv = [x.requires_grad_() for x in target.inputs(1, 1, 20, 16, dtype=torch.float16)]
    padding, upstream = torch.arange(20, device=target.device)[None] % 7 == 0, reference.random_like(qkv[0])

    def attend(*qkv):
        return target.attention(*qkv, PATTERN, key_padding_mask=padding)

    def gradients(out):
        return torch.stack(torch.autograd.grad(out, qkv, upstream))

    expected = gradients(attend(*qkv))
    assert torch.equal(gradients(checkpoint(attend, *qkv, use_reentrant=False)), expected)
    assert torch.equal(gradients(attend(*qkv)), expected)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: torch.cat([x, x], -1)[..., : x.shape[-1]]):
        assert torch.equal(gradients(attend(*qkv)), expected)


@only_on(TRITON_INTERPRETED, TRITON_CUDA)
def test_a_known_call_keeps_its_pattern_until_the_backward_pass_and_no_longer(target):
    pattern = lc.window(last=11)
    qkv, alive = known_inputs(target, pattern), weakref.ref(pattern)
    out = target.attention(*qkv, pattern)
    del pattern
    cache.clear_memory()
    out.sum().backward()
    del out
    cache.clear_memory()
    gc.collect()
    assert alive() is None


@only_on(TRITON_CUDA)
def test_known_calls_follow_new_addresses_streams_threads_and_graphs(target):
    def step(qkv):
        return reference.differentiate(lambda *x: target.attention(*x, PATTERN), *qkv, qkv[0])

    first, other = (target.inputs(2, 2, 300, 64, seed=seed) for seed in (1, 2))
    expected = step(first)
    for _ in range(3):
        step(other)
    reference.assert_same_bits(step(first), expected)
    with ThreadPoolExecutor(1) as thread:
        reference.assert_same_bits(thread.submit(step, [x.clone() for x in first]).result(), expected)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step(other)
    cache.clear_memory()
    for tensor, values in zip(other, first, strict=True):
        tensor.copy_(values)
    graph.replay()
    reference.assert_same_bits(captured, expected)


@pytest.mark.parametrize("field", Arguments._fields)
def test_every_argument_is_in_the_key(field):
    given = Arguments(*torch.zeros(3, 1, 1, 4, 4))
    other = torch.zeros(2) if "Tensor" in str(Arguments.__annotations__[field]) else 7
    keys = [replay.key_of(*replay.split(each, TENSOR_COUNT)) for each in (given, given._replace(**{field: other}))]
    assert keys[1] not in (None, keys[0])


@only_on(TRITON_INTERPRETED, TRITON_CUDA)
def test_a_busy_layout_forgets_only_its_oldest_replay(target, monkeypatch):
    monkeypatch.setattr(replay, "_MOST_KEYS", 3)
    q, k, v = target.inputs(1, 1, 64, 16, dtype=torch.float16)
    for scale in (1.0, 1.0, 2.0, 2.0, 3.0, 3.0, 4.0):
        target.attention(q, k, v, PATTERN, scale=scale)
    refuse_launchers(monkeypatch)
    target.attention(q, k, v, PATTERN, scale=2.0)
    with pytest.raises(RuntimeError, match="the launcher ran"):
        target.attention(q, k, v, PATTERN, scale=1.0)


@only_on(TRITON_INTERPRETED, TRITON_CUDA)
def test_other_numbers_strides_and_alignments_are_not_replayed(target, monkeypatch):
    q, k, v = target.inputs(1, 1, 20, 16, dtype=torch.float16)
    options = {"softcap": 2.0, "dropout_p": 0.1}
    for _ in range(2):
        target.attention(q, k, v, PATTERN, **options)
    refuse_launchers(monkeypatch)
    shifted = q.new_zeros(q.numel() + 1)[1:].view_as(q)
    for query, changes in [
        (q, {"scale": 0.5}),
        (q, {"softcap": 3.0}),
        (q, {"dropout_p": 0.2}),
        (q.mT.contiguous().mT, {}),
        (shifted, {}),
    ]:
        with pytest.raises(RuntimeError, match="the launcher ran"):
            target.attention(query, k, v, PATTERN, **options | changes)


@only_on(TRITON_INTERPRETED, TRITON_CUDA)
def test_one_tensor_given_thrice_does_not_stand_for_three(target):
    q, k, v = target.inputs(1, 1, 20, 16, dtype=torch.float16)
    expected = target.attention(q, k, v, PATTERN, scale=1.0)
    for _ in range(2):
        target.attention(q, q, q, PATTERN, scale=1.0)
    assert torch.equal(target.attention(q, k, v, PATTERN, scale=1.0), expected)


LAUNCHES_ON_AN_ABSENT_CARD = """
    import json, torch, triton, weakref
    from triton.backends.compiler import GPUTarget
    from triton.compiler import CompiledKernel
    from triton.tools.tensor_descriptor import TensorDescriptor
    import layoutc as lc
    from layoutc.backends import availability, dispatch
    from layoutc.runtime import tables
    from layoutc.runtime.target import Target

    class Driver:
        get_current_device = lambda self: 0
        get_current_stream = lambda self, device: 0
        get_current_target = lambda self: GPUTarget("cuda", 90, 32)

    def describe(value):
        # An address that is neither a table's nor the caller's differs from call to call.
        if isinstance(value, TensorDescriptor):
            return TensorDescriptor, describe(tuple(vars(value).values()))
        if isinstance(value, tuple):
            return tuple(map(describe, value))
        value = value.data_ptr() if isinstance(value, torch.Tensor) else value
        if not isinstance(value, int) or value < 1 << 20 or value in map(torch.Tensor.data_ptr, tables._uploaded):
            return value
        return next((f"input {nth}" for nth, given in enumerate(inputs) if given.data_ptr() == value), "made")

    triton.runtime.driver.set_active(Driver())
    CompiledKernel._init_handles = lambda self: None
    CompiledKernel.run = lambda self, *given: calls[-1].append((self.hash, given[:6], describe(given[9:])))
    availability._why_triton_cannot_run = lambda *_: None
    dispatch.target_of = lambda device: Target(90, 132)

    calls, leaks, pattern = [], 0, lc.window(last=100)
    for tokens in lengths:
        calls.append([])
        inputs = [torch.empty(1, 2, tokens, 64, dtype=torch.float16, requires_grad=True) for _ in range(4)]
        out = lc.attention(*inputs[:3], pattern, backend="triton")
        references = list(map(weakref.ref, [out, *inputs, *torch.autograd.grad(out, inputs[:3], inputs[3])]))
        del out, inputs
        leaks += sum(alive() is not None for alive in references)
    print(json.dumps([list(map(len, calls)), repr(calls[0]) == repr(calls[3]), leaks]))
"""


@pytest.mark.parametrize("lengths", sweep([[300] * 4, [300, 301, 302, 300]]), ids=["exact", "loose"])
def test_triton_s_driver_is_handed_the_same_launches_and_no_tensor_is_kept(lengths):
    """Each direction begins with a launch that fits its items."""
    found = run_python(f"lengths = {lengths}", LAUNCHES_ON_AN_ABSENT_CARD, TRITON_INTERPRET=None)
    assert found == [[5, 5, 5, 5], True, 0]
