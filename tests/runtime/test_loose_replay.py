"""A recording of a call on sequences serves its size class. Nothing may tell that from an ordinary run."""

import itertools
import math

import pytest
import torch

import layoutc as lc
import oracle
import reference
from compiler_process import run_compiling
from random_specs import to_pattern
from targets import HOPPER_CUDA, HOPPER_INTERPRETED, TRITON_CUDA, TRITON_INTERPRETED, only_on

pytest.importorskip("triton")

from layoutc.backends import dispatch
from layoutc.layout import cache
from layoutc.runtime import replay

pytestmark = pytest.mark.usefixtures("cache_folder", "poisoned_memory")
PATTERN = lc.window(last=9) | (lc.stride(4) & lc.causal())
# These share a size class, and are all odd.
LENGTHS = (65, 67, 91)


def run(target, kind, tokens):
    def numbers(*values):
        return torch.tensor(values, device=target.device)

    chunk = 37 + tokens % 3
    queries = {"chunk": chunk, "static cache": chunk, "decoding": 1}.get(kind, tokens)
    dtype = torch.float32 if kind == "every option" else torch.float16
    q, k, v = target.inputs(1, 1, queries, 16, keys=tokens, seed=tokens, dtype=dtype)
    padding = (torch.arange(tokens, device=q.device) % 5 == 2)[None]
    options = {
        "plain": {},
        "chunk": {"q_offset": tokens % 20},
        "static cache": {"q_offset": numbers(tokens - 50), "starts": numbers(3)},
        "decoding": {"key_padding_mask": padding},
        "packed": {"cu_seqlens": numbers(*range(3 if tokens < 91 else 17), tokens - 2), "max_seqlen": tokens},
        "padding and dropout": {"key_padding_mask": padding, "dropout_p": 0.2},
        "every option": {"softcap": 5.0, "alibi_slopes": numbers(0.1)},
    }[kind]
    bias = [reference.random_like(q.new_empty(tokens, tokens)).requires_grad_()] if kind == "every option" else []
    torch.manual_seed(tokens)
    return reference.differentiate(
        lambda q, k, v, *terms: target.attention(q, k, v, PATTERN, bias=terms or None, **options), q, k, v, q, bias=bias
    )


def check(target, kind, lengths, monkeypatch):
    expected = run(target, kind, lengths[-1])
    cache.clear_memory()
    for tokens in lengths[:-1]:
        run(target, kind, tokens)
    for launcher in ("fused_forward", "fused_backward"):
        monkeypatch.setattr(dispatch, launcher, lambda *_: pytest.fail("the launcher ran"))
    reference.assert_same_bits(run(target, kind, lengths[-1]), expected)


@only_on(TRITON_INTERPRETED, TRITON_CUDA, HOPPER_CUDA)
@pytest.mark.parametrize("kind", ["plain", "chunk", "static cache", "decoding", "packed", "every option"])
def test_a_third_length_gives_the_launcher_s_bits(target, kind, monkeypatch):
    check(target, kind, LENGTHS, monkeypatch)


@only_on(HOPPER_INTERPRETED, HOPPER_CUDA, TRITON_CUDA)
@pytest.mark.parametrize("kind", ["plain", "padding and dropout"])
def test_with_descriptors_and_padding(target, kind, monkeypatch):
    check(target, kind, LENGTHS, monkeypatch)


@only_on(TRITON_INTERPRETED, TRITON_CUDA, HOPPER_CUDA)
@pytest.mark.parametrize("kind", ["plain", "decoding", "packed"])
def test_a_third_length_is_not_prepared_again(target, kind, monkeypatch):
    if kind == "packed" and target.is_interpreted:
        pytest.skip("bounds that lie on the host are read there")
    expected = run(target, kind, LENGTHS[-1])
    cache.clear_memory()
    for tokens in LENGTHS[:-1]:
        run(target, kind, tokens)
    monkeypatch.setattr(dispatch, "prepare", lambda *_, **__: pytest.fail("it went the long way"))
    reference.assert_same_bits(run(target, kind, LENGTHS[-1]), expected)


def _bad_calls(q, k, v, padding):
    return {
        "k and v must have the same shape": (q, k, v[:, :, 1:], {"key_padding_mask": padding}),
        "key_padding_mask must be": (q, k, v, {"key_padding_mask": padding[:, 1:].clone()}),
        "must have the same head size": (q, k[..., 1:], v[..., 1:], {"key_padding_mask": padding}),
        "must all be": (q[0], k, v, {"key_padding_mask": padding}),
        "q_offset": (q, k, v, {"key_padding_mask": padding, "q_offset": -1}),
        "max_seqlen": (q, k, v, {"key_padding_mask": padding, "max_seqlen": torch.ones(2)}),
    }


@only_on(TRITON_INTERPRETED, TRITON_CUDA)
def test_a_recording_for_nearby_lengths_lets_no_bad_input_past_the_checks(target):
    def arguments(tokens):
        qkv = [x.detach() for x in target.inputs(1, 1, tokens, 16, dtype=torch.float16)]
        return *qkv, torch.zeros(1, tokens, dtype=torch.bool, device=target.device)

    for tokens, options in itertools.product(LENGTHS, ({}, {"q_offset": 0})):
        *qkv, padding = arguments(tokens)
        target.attention(*qkv, PATTERN, key_padding_mask=padding, **options)
    for message, (*qkv, options) in _bad_calls(*arguments(70)).items():
        with pytest.raises(ValueError, match=message):
            target.attention(*qkv, PATTERN, **options)


@only_on(TRITON_INTERPRETED, TRITON_CUDA)
@pytest.mark.parametrize(
    "spec", [{"columns": {"every": 4}}, {"any": [{"window": {"last": 3}}, {"columns": {"at": [-9]}}]}]
)
@pytest.mark.parametrize("queries", [None, 2, 20])
def test_lengths_that_the_shapes_do_not_tell_are_worked_out_each_time(target, spec, queries):
    for keys in (33, 34, 35, 36):
        q, k, v = target.inputs(1, 1, queries or keys, 16, keys=keys, dtype=torch.float16)
        offset = 0 if queries is None else keys - queries - 3
        mask = oracle.allowed(spec, q.shape[2], keys, q_offset=offset)
        unseen = mask.any((0, 1)).nonzero()[0].max() + 1
        k, v = (x.detach().index_fill(2, torch.arange(unseen, keys, device=x.device), math.nan) for x in (k, v))
        out = target.attention(q.detach(), k, v, to_pattern(spec), q_offset=offset)
        reference.assert_accurate({"out": out}, q, k, v, mask)


@only_on(TRITON_INTERPRETED, TRITON_CUDA)
def test_a_length_that_stays_gets_a_recording_of_its_own(target, monkeypatch):
    monkeypatch.setattr(replay, "_RUNS_WORTH_A_RECORDING", 2)
    *_, expected = (run(target, "plain", tokens) for tokens in (17, 18, 18, 18, 18, 18))
    monkeypatch.setattr(dispatch, "prepare", lambda *_, **__: pytest.fail("it went the long way"))
    reference.assert_same_bits(run(target, "plain", 18), expected)


REPLAYS_AND_RUNS = """
    import json, torch
    import layoutc as lc
    from ahead_of_time import Launch
    from layoutc.backends import dispatch
    from layoutc.runtime import replay
    from layoutc.runtime.target import Target

    def described(value):
        if isinstance(value, torch.Tensor):
            return value.shape, value.stride(), value.dtype
        if hasattr(value, "block_shape"):
            return described(value.base), value.shape, value.strides
        return tuple(map(described, value)) if isinstance(value, tuple) else value

    def note(kernel, programs, arguments):
        named = {name: arguments[name] for name in kernel.arg_names}
        launched.append((Launch(kernel, programs, named, 90).identity(), programs, described(tuple(named.values()))))

    def launch_both_ways(launcher, key, loose, tensors, holder, target):
        def counted(target):
            counts["runs"] += 1
            return launcher(target)

        launched.clear()
        launcher(target)
        expected, launched[:] = launched[:], []
        results = launch(counted, None, loose._replace(note=None), tensors, holder, target)
        assert launched == expected, next(pair for pair in zip(launched, expected) if pair[0] != pair[1])
        kernels = [identity for identity, *_ in launched]
        assert kernels_by_key.setdefault((loose.key, loose.variant), kernels) == kernels
        counts["calls"] += 1
        return results

    launched, counts, kernels_by_key, launch = [], {"runs": 0, "calls": 0}, {}, replay.launch
    target = Target(90, 132, runs_gluon=True, launch=note)
    dispatch.runs_kernels, dispatch.target_of, replay.launch = lambda *_: True, lambda _: target, launch_both_ways
    strided, with_long_rows = lc.load("strided", stride=16), lc.window(before=9, after=9) | lc.global_(first=2)
    for nth, n in enumerate([*range(1025, 2048, 96), 2047, 1024 + 16, 1024 + 64]):
        q, k, v = (torch.empty(2, 2, n, dim, dtype=torch.float16, requires_grad=True) for _ in "qkv")
        options = {"key_padding_mask": torch.zeros(2, 2048, dtype=torch.bool)[:, :n]}
        bias = torch.empty(2, 1, 1, 2048, dtype=torch.float16)[..., :n]
        lc.attention(q, k, v, strided, bias=bias, **options).sum().backward()
        lc.attention(q[:, :, -1:], k, v, strided, **options)
        lc.attention(q, k, v, with_long_rows, starts=torch.tensor([0, nth])).sum().backward()
        packing = {"cu_seqlens": torch.tensor([*range(1 + 3 * nth), n]), "max_seqlen": n}
        lc.attention(q[:1], k[:1], v[:1], with_long_rows, **packing).sum().backward()
    print(json.dumps(counts))
"""


@pytest.mark.parametrize("dim", [64, 20])
def test_one_recording_launches_what_any_length_of_its_class_would(dim):
    """Each of the seven passes runs twice, and twice more if it depends on whether 16 divides the length."""
    counts = run_compiling(f"\n    dim = {dim}" + REPLAYS_AND_RUNS)
    assert counts["calls"] == 14 * 7 and counts["runs"] <= 4 * 7


def test_a_cache_of_billions_of_elements_has_a_loose_key():
    def key_at(tokens):
        q, k = torch.empty(16, 32, 1, 128, device="meta"), torch.empty(16, 8, tokens, 128, device="meta")
        return replay.loose_key_of(None, replay.key_of(None, (q, k)), (16, 1, tokens))

    assert key_at(130_000) == key_at(130_001) is not None
    assert key_at(1 << 21) is None, "its stride needs 64 bits"
