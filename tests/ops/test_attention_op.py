"""`attention` as a PyTorch op, and the choice of backend."""

import gc

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import layoutc as lc
import oracle
import reference
from layoutc.backends.call import Arguments
from layoutc.layout import cache
from layoutc.ops.attention_ops import operands_of
from layoutc.ops.fused_attention import OPS
from processes import run_python
from random_specs import to_pattern
from targets import TORCH_CPU, TORCH_CUDA, TRITON_CUDA, USUAL, only_on


@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize("tokens", [64, 20], ids=["whole tiles", "ragged"])
def test_opcheck(target, tokens):
    """It compares all that two runs return, so an element that is never written fails it."""
    q, k, v = target.inputs(1, 2, tokens, 64, kv_heads=1, dtype=torch.float16 if target.is_interpreted else None)
    q = q.transpose(1, 2).contiguous().transpose(1, 2)
    pattern = to_pattern(USUAL)
    given = {"q": q, "k": k, "v": v, "bias_0": q.new_ones(1, 2, 1, tokens) if tokens == 20 else None}
    given = {name: tensor.requires_grad_() for name, tensor in given.items() if tensor is not None}
    given |= {"digest": pattern.digest, "scale": 0.125, "dropout_p": 0.0, "backend": target.backend}
    arguments = operands_of(Arguments(**given))
    assert set(torch.library.opcheck(OPS[False].forward, arguments).values()) == {"SUCCESS"}


@only_on(TORCH_CPU)
def test_a_compiled_function_is_one_graph_at_any_length(target):
    pattern = to_pattern(USUAL)
    attend = torch.compile(
        lambda *x: lc.attention(*x, pattern, return_lse=True), backend="aot_eager", fullgraph=True, dynamic=True
    )
    for tokens in (70, 128):
        q, k, v = target.inputs(2, 3, tokens, 16)
        upstream = reference.random_like(q), reference.random_like(q[..., 0])
        results = reference.differentiate(attend, q, k, v, *upstream)
        reference.assert_accurate(results, q, k, v, oracle.allowed(USUAL, tokens), *upstream)


@only_on(TORCH_CPU)
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_same_gradients(target, reentrant):
    q, k, v = (x.requires_grad_() for x in target.inputs(1, 2, 100, 16))
    expected = target.check(q, k, v, USUAL)
    out = checkpoint(lambda *x: lc.attention(*x, to_pattern(USUAL)), q, k, v, use_reentrant=reentrant)
    out.backward(reference.random_like(q))
    reference.assert_same_bits({"dq": q.grad, "dk": k.grad, "dv": v.grad}, expected)


@pytest.mark.parametrize("as_layout", [False, True], ids=["pattern", "layout"])
def test_backward_runs_twice_after_the_caller_and_the_cache_dropped_the_pattern(target, as_layout):
    spec = {"any": [USUAL, {"columns": {"at": [29]}}]}
    q, k, v = (x.requires_grad_() for x in target.inputs(1, 1, 30, 64))
    out = target.attention(q, k, v, lc.compile(to_pattern(spec), 30) if as_layout else to_pattern(spec))
    cache.clear_memory()
    gc.collect()
    upstream = reference.random_like(q)
    for _ in range(2):
        results = dict(zip(("dq", "dk", "dv"), torch.autograd.grad(out, (q, k, v), upstream, True), strict=True))
        reference.assert_accurate(results, q, k, v, oracle.allowed(spec, 30), upstream)


def test_a_second_derivative_is_refused():
    q, k, v = (x.requires_grad_() for x in reference.random_inputs(1, 1, 10, 8))
    (dq,) = torch.autograd.grad(lc.attention(q, k, v, lc.causal()).sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        dq.sum().backward()


def test_meta_tensors_give_shapes():
    q, k, v = reference.random_inputs(2, 4, 10, 8, keys=30, kv_heads=2, device="meta")
    out, lse = lc.attention(q, k, v, lc.causal(), return_lse=True)
    assert (out.shape, lse.shape, out.device.type) == (q.shape, q.shape[:3], "meta")


@only_on(TORCH_CPU, TRITON_CUDA)
def test_auto_takes_the_fastest_backend_of_each_device(target):
    inputs, pattern = target.inputs(2, 2, target.tokens, 64), to_pattern(USUAL)
    assert torch.equal(lc.attention(*inputs, pattern), target.attention(*inputs, pattern))


@only_on(TORCH_CUDA)
@pytest.mark.filterwarnings("error")
def test_auto_takes_the_torch_backend_for_float64(target):
    inputs = target.inputs(1, 1, 30, 16, dtype=torch.float64)
    assert torch.equal(lc.attention(*inputs, lc.causal()), target.attention(*inputs, lc.causal()))


TRY_BOTH_BACKENDS = """
    import json, warnings
    import torch
    import layoutc as lc
    import oracle, reference

    inputs = reference.random_inputs(1, 2, 100, 16, device=device)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            reference.check_attention(*inputs, lc.causal(), oracle.allowed("causal", 100))
    try:
        lc.attention(*inputs, lc.causal(), backend="triton")
    except ValueError as error:
        print(json.dumps([str(error), sum("layoutc" in str(warning.message) for warning in caught)]))
"""


@pytest.mark.long
@only_on(TORCH_CPU, TORCH_CUDA)
def test_without_triton_auto_works_and_the_named_backend_raises(target):
    setup = f"import sys; sys.modules['triton'] = None; device = {target.device!r}"
    error, warnings = run_python(setup, TRY_BOTH_BACKENDS)
    assert "Triton cannot be imported" in error
    assert warnings == (target.device == "cuda")


@pytest.mark.long
def test_the_triton_backend_refuses_cpu_tensors_outside_the_interpreter():
    pytest.importorskip("triton")
    error, warnings = run_python("device = 'cpu'", TRY_BOTH_BACKENDS, TRITON_INTERPRET=None)
    assert "CUDA" in error
    assert warnings == 0


def test_a_compiled_function_takes_offsets_layers_and_scales_that_change():
    pattern = lc.layers(lc.causal(), lc.window(last=3))

    def attend(q, k, q_offset, layer, scale):
        return lc.attention(q, k, k, pattern, q_offset=q_offset, layer=layer, scale=scale)

    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    q, k = torch.randn(1, 2, 6, 8), torch.randn(1, 2, 20, 8)
    for nth in (2, 3, 4):
        assert torch.equal(compiled(q, k, nth, nth, nth / 8), attend(q, k, nth, nth, nth / 8))
