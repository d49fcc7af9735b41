"""From its third call on, a signature is replayed from a recording. Nothing may tell that from an ordinary run."""

import pytest
import torch

import layoutc as lc
import reference
from processes import run_python
from targets import TRITON_CUDA, TRITON_INTERPRETED, only_on

pytest.importorskip("triton")

from layoutc.backends import decoding, fused

pytestmark = pytest.mark.usefixtures("cache_folder")
PATTERN = lc.window(last=9)


def options_for(kind, q, seed):
    tokens = 20

    def numbers(*values):
        return torch.tensor(values, device=q.device)

    terms = {
        "bias": reference.random_like(q.new_empty(tokens), seed),
        "key_padding_mask": (torch.arange(tokens, device=q.device) % 5 == seed)[None],
        "alibi_slopes": numbers(0.1 * seed),
        "dropout_p": 0.2,
    }
    return {
        "plain": {},
        "packed": terms | {"cu_seqlens": numbers(0, 3 + seed, tokens), "max_seqlen": tokens},
        "decoding": terms | {"starts": numbers(seed)},
    }[kind]


def run(target, kind, seed, **changes):
    q, k, v = target.inputs(1, 1, 1 if kind == "decoding" else 20, 16, keys=20, seed=seed, dtype=torch.float16)
    torch.manual_seed(seed)
    options = options_for(kind, q, seed) | changes
    return reference.differentiate(lambda *qkv: target.attention(*qkv, PATTERN, **options), q, k, v, q)


def refuse_launchers(monkeypatch):
    def refuse(*_):
        raise RuntimeError("the launcher ran")

    monkeypatch.setattr(fused, "stages_for", refuse)
    monkeypatch.setattr(decoding, "decoding_width", refuse)


@only_on(TRITON_INTERPRETED, TRITON_CUDA)
@pytest.mark.parametrize("kind", ["plain", "packed", "decoding"])
def test_a_replay_on_new_tensors_gives_the_launcher_s_bits(target, kind, monkeypatch):
    expected = run(target, kind, seed=1)
    run(target, kind, seed=2)
    refuse_launchers(monkeypatch)
    reference.assert_same_bits(run(target, kind, seed=1), expected)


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
    from layoutc.backends import choice, replay
    from layoutc.backends.target import Target

    class Driver:
        get_current_device = lambda self: 0
        get_current_stream = lambda self, device: 0
        get_current_target = lambda self: GPUTarget("cuda", 90, 32)

    def describe(value):
        if isinstance(value, torch.Tensor):
            role = next((nth for nth, given in enumerate(inputs) if given.data_ptr() == value.data_ptr()), None)
            return role, value.shape, value.stride(), value.dtype
        if isinstance(value, TensorDescriptor):
            return TensorDescriptor, describe(tuple(vars(value).values()))
        return (type(value), *map(describe, value)) if isinstance(value, tuple) else value

    triton.runtime.driver.set_active(Driver())
    CompiledKernel._init_handles = lambda self: None
    CompiledKernel.run = lambda self, *given: calls[-1].append((self.hash, given[:6], describe(given[9:])))
    choice._why_triton_cannot_run = lambda *_: None
    replay.target_of = lambda device: Target(90, 132)

    calls, leaks, pattern = [], 0, lc.window(last=100)
    for _ in range(3):
        calls.append([])
        inputs = [torch.empty(1, 2, 300, 64, dtype=torch.float16, requires_grad=True) for _ in range(4)]
        out = lc.attention(*inputs[:3], pattern, backend="triton")
        references = list(map(weakref.ref, [out, *inputs, *torch.autograd.grad(out, inputs[:3], inputs[3])]))
        del out, inputs
        leaks += sum(alive() is not None for alive in references)
    print(json.dumps([list(map(len, calls)), repr(calls[0]) == repr(calls[2]), leaks]))
"""


def test_triton_s_driver_is_handed_the_same_launches_and_no_tensor_is_kept():
    assert run_python(LAUNCHES_ON_AN_ABSENT_CARD, TRITON_INTERPRET=None) == [[3, 3, 3], True, 0]
