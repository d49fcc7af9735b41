"""`lc.KVCache` gives what attention on all the tokens so far would, and holds only the keys that can still be seen."""

import copy
import itertools
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import layoutc as lc
import reference
import with_inputs
from random_specs import to_pattern
from sweeps import sweep
from targets import HOPPER_CUDA, TORCH_CPU, TORCH_CUDA, TRITON_CUDA, TRITON_INTERPRETED, only_on

pytestmark = pytest.mark.usefixtures("poisoned_memory")
SERVED = only_on(TORCH_CPU, TRITON_INTERPRETED, TORCH_CUDA, TRITON_CUDA)
SINKS = {"causal": True, "pattern": {"any": [{"window": {"last": 9}}, {"columns": {"first": 2}}]}}
SPECS = {
    "sinks": SINKS,
    "per head": {
        "causal": True,
        "pattern": {"heads": [SINKS["pattern"], {"window": {"last": 3}}, {"chunks": {"size": 16}}, "full"]},
    },
    "strided": {"causal": True, "pattern": {"any": [{"window": {"last": 4}}, {"stride": {"every": 4}}]}},
    "looks ahead": {"window": {"before": 6, "after": 5}},
    "random": {"causal": True, "pattern": {"random": {"per_row": 2, "among": "past"}}},
}


def feed(cache, q, k, v, sizes, first=0, options=lambda end: {}):
    """Each call's first token, its end and its result."""
    for begin, end in itertools.pairwise(itertools.accumulate(sizes, initial=first)):
        yield begin, end, cache.attend(*(x[:, :, begin:end] for x in (q, k, v)), **options(end))


def check_call(spec, out, q, k, v, begin, end, starts=None, **options):
    q, k, v = q[:, :, begin:end], k[:, :, :end], v[:, :, :end]
    extents = [(row, min(start, end), end) for row, start in enumerate(starts or [0] * len(q))]
    reference.assert_accurate(
        {"out": out}, q, k, v, with_inputs.mask_of_sequences(spec, {}, q, k, extents, begin), **options
    )


@SERVED
@pytest.mark.parametrize("name", sweep(list(SPECS), 2))
def test_chunks_single_steps_and_speculative_tokens(target, name):
    sizes = [40, 1, 8, 30, 1, 1, 3] if target.is_interpreted else [40, 1, 8, 130, *[1] * 12, 3, 9, 1]
    cache, (q, k, v) = (
        lc.KVCache(to_pattern(SPECS[name]), sum(sizes)),
        target.inputs(1, 4, sum(sizes), 16, kv_heads=2, value_dim=24, dtype=torch.float16),
    )
    for begin, end, out in feed(cache, q, k, v, sizes, options=lambda _: {"backend": target.backend}):
        check_call(SPECS[name], out, q, k, v, begin, end)
    assert cache.tokens == sum(sizes)


@SERVED
@pytest.mark.parametrize("sizes", sweep([(12, 20, 1, 2), (1, 1, 30, 1)]), ids=str)
def test_left_padding_with_scoring_options(target, sizes):
    cache, (q, k, v), starts = (
        lc.KVCache(to_pattern(SINKS), 50),
        target.inputs(2, 1, 40, 16, dtype=torch.float16),
        [3, 17],
    )
    k[1, :, :17] = v[1, :, :17] = torch.nan
    bias, padding = (
        reference.random_like(q[:, :, None, :, 0]),
        (torch.arange(40, device=q.device) % 7 == 6).expand(2, -1),
    )

    def scoring(end):
        return {"softcap": 3.0, "scale": 0.4, "bias": [bias[..., :end]], "key_padding_mask": padding[:, :end]}

    def options(end):
        return scoring(end) | {
            "starts": torch.tensor(starts, device=q.device).clamp(max=end),
            "backend": target.backend,
        }

    for begin, end, out in feed(cache, q, k, v, sizes, options=options):
        check_call(SINKS, out, q, k, v, begin, end, starts, **scoring(end))


@SERVED
def test_alibi_and_a_score_function_see_positions_not_slots(target):
    pattern, (q, k, v) = to_pattern(SINKS), target.inputs(1, 1, 52, 16, dtype=torch.float32)
    options = {
        "alibi_slopes": q.new_full((1,), 0.1),
        "score_mod": lambda s, b, h, i, j: s + 0.3 * (j % 5) - 0.01 * i * j,
    }
    whole = lc.attention(*(x.double() for x in (q, k, v)), pattern, return_lse=True, **options)
    options |= {"return_lse": True, "backend": target.backend}
    results = [each for *_, each in feed(lc.KVCache(pattern, 64), q, k, v, [30, 20, 2], options=lambda _: options)]
    for parts, expected in zip(zip(*results, strict=True), whole, strict=True):
        torch.testing.assert_close(torch.cat(parts, 2), expected.float())


def random_spec(random, depth=0):
    def number(most):
        return int(random.integers(1, most))

    leaves = [
        {"window": {"last": number(40)}},
        {"window": {"before": number(30), "after": number(9)}},
        {"columns": {"first": number(9)}},
        {"columns": {"every": number(50)}},
        {"rows": {"every": 20 + number(200)}},
        {"chunks": {"size": number(70)}},
        {"stride": {"every": number(9)}},
        {"random": {"per_row": 1, "among": "past", "seed": number(99), "per_head": True}},
    ]
    if depth == 2 or random.random() < 0.25 * depth + 0.1:
        return leaves[random.integers(len(leaves))]
    parts = [random_spec(random, depth + 1) for _ in range(2)]
    return [{"any": parts}, {"all": parts}, {"heads": parts}, {"block": 1 + number(12), "any": parts}][
        random.integers(4)
    ]


@only_on(TORCH_CPU, TRITON_CUDA)
@pytest.mark.parametrize("seed", sweep(list(range(24)), 2))
def test_random_patterns_under_appends_crops_and_reorders(target, seed):
    random = np.random.default_rng(seed)
    spec, cache_rows = random_spec(random), [0, int(random.integers(20))]
    cache, (q, k, v) = lc.KVCache(to_pattern(spec), 260), target.inputs(2, 4, 260, 16, kv_heads=2, dtype=torch.float16)
    fresh = itertools.count(1)
    while (begin := cache.tokens) < 200:
        end = begin + int(random.choice([1, 1, 3, 8, 9, 45]))
        starts = torch.tensor(cache_rows, device=q.device).clamp(max=end)
        out = cache.attend(*(x[:, :, begin:end] for x in (q, k, v)), starts=starts, backend=target.backend)
        check_call(spec, out, q, k, v, begin, end, cache_rows)
        if random.random() < 0.3:
            kept = max(end - int(random.choice([2, 8, 15, 30])), min(end, 20))
            try:
                cache.crop(kept)
            except ValueError:
                assert cache.tokens == end
            else:
                k[:, :, kept:], v[:, :, kept:] = (reference.random_like(x[:, :, kept:], next(fresh)) for x in (k, v))
        if random.random() < 0.2:
            rows = random.integers(len(q), size=int(random.integers(1, 4))).tolist()
            cache.reorder(rows)
            (q, k, v), cache_rows = (x[rows] for x in (q, k, v)), [cache_rows[row] for row in rows]


def slots_per_head(pattern, tokens, heads=1, kv_heads=None):
    cache, q = lc.KVCache(pattern, tokens), torch.zeros(1, heads, 1, 8)
    assert cache.nbytes == 0
    cache.attend(q, *[q[:, : kv_heads or heads]] * 2)
    return cache.nbytes / (2 * 8 * 4) / (kv_heads or heads)


def test_its_size_follows_the_live_keys():
    streaming = lc.load("streaming", keys=1024)
    assert 1024 <= slots_per_head(streaming, 1 << 17) <= 1.04 * 1024
    quarter_dense = lc.heads([lc.causal()] * 2 + [streaming] * 6)
    assert 0.25 < slots_per_head(quarter_dense, 1 << 15, heads=8, kv_heads=4) / (1 << 15) < 0.28


def test_keys_that_a_step_sees_lie_side_by_side_where_none_is_dropped():
    cache, q = lc.KVCache(lc.load("strided", stride=64), 8192), torch.zeros(1, 1, 1, 8)
    cache.attend(q, q, q)
    slots = cache._pool.slots.kinds[0].slots
    assert sorted(slots) == list(range(8192)) and len(set(slots[5::64] // 64)) <= 3


def test_the_last_eight_tokens_can_be_taken_back_but_not_a_dropped_key():
    cache, (q, k, v) = lc.KVCache(to_pattern(SINKS), 200), reference.random_inputs(1, 1, 100, 16, dtype=torch.float16)
    cache.attend(q, k, v)
    for tokens, message in ((70, "cannot go back from 100 tokens to 70"), (101, "has 100 tokens")):
        with pytest.raises(ValueError, match=message):
            cache.crop(tokens)
    for tokens in (92, 2):
        cache.crop(tokens)
        check_call(SINKS, cache.attend(*(x[:, :, tokens:][:, :, :1] for x in (q, k, v))), q, k, v, tokens, tokens + 1)


@pytest.mark.parametrize("cut", [0, 32])
def test_after_a_long_crop_the_last_eight_tokens_can_be_taken_back_again(cut):
    spec, (q, k, v) = {"chunks": {"size": 16}}, reference.random_inputs(1, 1, 100, 16, dtype=torch.float16)
    (cache := lc.KVCache(to_pattern(spec), 100)).attend(q, -k, -v)
    cache.crop(cut)
    cache.attend(*(x[:, :, cut : cut + 12] for x in (q, k, v)))
    if cut:
        with pytest.raises(ValueError, match="from 100 tokens to 30"):
            cache.crop(30)
    cache.crop(cut + 4)
    check_call(spec, cache.attend(*(x[:, :, cut + 4 : 60] for x in (q, k, v))), q, k, v, cut + 4, 60)


def test_starts_outlast_a_crop_to_no_tokens():
    cache, (q, k, v) = lc.KVCache(to_pattern(SINKS), 60), reference.random_inputs(1, 1, 30, 16, dtype=torch.float16)
    cache.attend(q, k, v, starts=torch.tensor([5]))
    cache.crop(0)
    check_call(SINKS, cache.attend(q, k, v), q, k, v, 0, 30, [5])


def test_a_reset_leaves_nothing_of_the_earlier_sequence():
    cache, (q, k, v) = lc.KVCache(to_pattern(SINKS), 60), reference.random_inputs(1, 1, 60, 16, dtype=torch.float16)
    cache.attend(q, k * torch.nan, v * torch.nan, starts=torch.tensor([5]))
    cache.reset()
    for begin, end, out in feed(cache, q, k, v, [2, 12, 46]):
        check_call(SINKS, out, q, k, v, begin, end)


def _bad_calls(q, k, v):
    return {
        "holds 30 of max_tokens=40, so 11 more": (*(x.repeat(1, 1, 11, 1) for x in (q, k, v)), {}),
        "batch=2, but this call has batch=1": (q[:1], k[:1], v[:1], {}),
        "dtype=torch.float16": (q.float(), k.float(), v.float(), {}),
        "value_dim=16": (q, k, v[..., :8], {}),
        "kv_heads=1": (q, q, q, {}),
        "same new tokens": (q, k.repeat(1, 1, 2, 1), v.repeat(1, 1, 2, 1), {}),
        "must cover the 31 tokens": (q, k, v, {"bias": q.new_zeros(30)}),
        "softcap": (q, k, v, {"softcap": -1.0, "starts": torch.tensor([0, 0], device=q.device)}),
        "backend must be one of": (q, k, v, {"backend": "fast"}),
        "starts must be": (q, k, v, {"starts": torch.tensor([1], device=q.device)}),
    }


@SERVED
def test_a_call_that_raises_leaves_it_as_it_was(target):
    cache, (q, k, v) = lc.KVCache(to_pattern(SINKS), 40), target.inputs(2, 2, 40, 16, kv_heads=1, dtype=torch.float16)
    options = {"backend": target.backend}
    list(feed(cache, q, k, v, [30], options=lambda _: options))
    for message, (*qkv, bad) in _bad_calls(*(x[:, :, :1] + 9 for x in (q, k, v))).items():
        with pytest.raises(ValueError, match=message):
            cache.attend(*qkv, **options | bad)
    for begin, end, out in feed(cache, q, k, v, [1, 9], first=30, options=lambda _: options):
        check_call(SINKS, out, q, k, v, begin, end)


@pytest.mark.parametrize("bad", [{"softcap": -1.0}, {"bias": torch.zeros(3, 1, 1)}, {"alibi_slopes": torch.ones(3)}])
def test_a_refused_step_takes_no_key_that_a_crop_needs(bad):
    cache, (q, k, v) = lc.KVCache(to_pattern(SINKS), 60), reference.random_inputs(1, 1, 40, 16, dtype=torch.float16)
    cache.attend(q, k, v)
    with pytest.raises(ValueError, match=next(iter(bad))):
        cache.attend(q[:, :, :8], k[:, :, :8], v[:, :, :8], **bad)
    cache.crop(32)
    check_call(SINKS, cache.attend(*(x[:, :, 32:] for x in (q, k, v))), q, k, v, 32, 40)


@only_on(TRITON_INTERPRETED, TRITON_CUDA)
@pytest.mark.parametrize("tokens", sweep([1, 20]))
def test_a_start_that_moves_on_the_device_spoils_its_own_row_for_good(target, tokens, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", property(lambda _: False), raising=False)
    cache, (q, k, v) = lc.KVCache(to_pattern(SINKS), 60), target.inputs(2, 1, 60, 16, dtype=torch.float16)
    given = iter([[3, 7], [3, 5], [3, 7]])

    def options(_):
        return {"starts": torch.tensor(next(given), device=q.device), "backend": target.backend}

    _, *later = feed(cache, q, k, v, [30, tokens, 1], options=options)
    for begin, end, out in later:
        assert out[1].isnan().all()
        check_call(SINKS, out[:1], q[:1], k[:1], v[:1], begin, end, [3])


@pytest.mark.parametrize("tokens", [1, 20])
def test_a_start_that_moves_or_lies_outside_is_refused_before_a_key_is_written(tokens):
    cache, (q, k, v) = lc.KVCache(to_pattern(SINKS), 60), reference.random_inputs(2, 1, 50, 16, dtype=torch.float16)
    first, later = ([x[:, :, part] for x in (q, k, v)] for part in (slice(30), slice(30, 30 + tokens)))
    with pytest.raises(ValueError, match=r"max_tokens=60, got starts\[1\] = 61"):
        cache.attend(*first, starts=torch.tensor([3, 61]))
    cache.attend(*first, starts=torch.tensor([3, 40]))
    for starts in ([5, 40], [0, 40], [3, 29], [-10, 40]):
        with pytest.raises(ValueError, match=r"starts (cannot move|must lie)"):
            cache.attend(*later, starts=torch.tensor(starts))
    check_call(SINKS, cache.attend(*later, starts=torch.tensor([3, 30])), q, k, v, 30, 30 + tokens, [3, 30])


@pytest.mark.parametrize("tokens", [1, 20])
def test_the_staged_backend_is_refused_from_the_first_call(tokens):
    with pytest.raises(NotImplementedError, match="'staged' does not serve a KVCache"):
        lc.KVCache(lc.causal(), 40).attend(*reference.random_inputs(1, 1, tokens, 16), backend="staged")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((lc.global_(last=2), 9), "`global` with `last`"),
        ((lc.random(2), 9), "`random` among all keys"),
        ((lc.groups(input="ids"), 9), "takes no pattern with inputs"),
        ((lc.layers([lc.causal(), lc.full()]), 9), "pass layer="),
        ((lc.causal(), 0), "max_tokens"),
    ],
)
def test_what_it_cannot_hold_is_refused_by_name(arguments, message):
    with pytest.raises(ValueError, match=message):
        lc.KVCache(*arguments)


@pytest.mark.parametrize("learnt", ["v", "bias", "alibi_slopes", "score_mod"])
def test_a_backward_pass_is_refused_whichever_tensor_wants_it(learnt):
    cache, (q, k, v) = lc.KVCache(to_pattern(SINKS), 40), reference.random_inputs(1, 1, 30, 16)
    weight = torch.ones(1, requires_grad=True)
    options = {
        "v": v * weight,
        "bias": weight,
        "alibi_slopes": weight,
        "score_mod": lambda s, b, h, i, j: s * weight[h],
    }
    out = cache.attend(q, k, **{"v": v, learnt: options[learnt]})
    with pytest.raises(NotImplementedError, match="no gradient"):
        (out.sum() + weight).backward()


def test_it_breaks_a_compiled_graph():
    cache, (q, k, v) = lc.KVCache(to_pattern(SINKS), 40), reference.random_inputs(1, 1, 30, 16, dtype=torch.float16)
    cache.attend(q[:, :, :28], k[:, :, :28], v[:, :, :28])
    step = torch.compile(lambda *qkv: cache.attend(*qkv) + 0, backend="eager")
    for token in (28, 29):
        check_call(SINKS, step(*(x[:, :, token, None] for x in (q, k, v))), q, k, v, token, token + 1)
    with pytest.raises(NotImplementedError, match="cannot be traced or transformed"):
        torch.func.vmap(cache.attend)(*(x[None, :, :, :1] for x in (q, k, v)))


@only_on(TRITON_CUDA, HOPPER_CUDA)
def test_a_step_replays_in_a_cuda_graph_until_the_cache_is_full(target):
    cache, (q, k, v) = lc.KVCache(to_pattern(SINKS), 100), target.inputs(2, 4, 100, 64, kv_heads=2, dtype=torch.float16)
    list(feed(cache, q, k, v, [50, 1, 1], options=lambda _: {"backend": target.backend}))
    static = [x[:, :, :1].clone() for x in (q, k, v)]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = cache.attend(*static, backend=target.backend)
    assert cache.tokens == 52
    for token in range(52, 100):
        for held, x in zip(static, (q, k, v), strict=True):
            held.copy_(x[:, :, token, None])
        graph.replay()
        check_call(SINKS, out, q, k, v, token, token + 1)
    graph.replay()
    assert out.isnan().all() and cache.tokens == 100


@pytest.mark.parametrize("name", SPECS)
def test_the_estimator_knows_its_bytes(name):
    pattern, (q, k, v) = to_pattern(SPECS[name]), reference.random_inputs(3, 4, 1, 16, kv_heads=2, value_dim=8)
    (cache := lc.KVCache(pattern, 3000)).attend(q, k, v)
    report = lc.estimate(pattern, 3000, 3, 4, 16, "float32", training=False, kv_heads=2, value_dim=8)
    assert (report.cache.bytes, report.cache.dense_bytes) == (cache.nbytes, 3000 * (k.nbytes + v.nbytes))
    assert report.to_dict()["cache"]["bytes"] == cache.nbytes and "KV cache" in str(report)


def test_the_estimated_step_follows_the_keys_that_it_reads():
    def extra_seconds(keys):
        cache = lc.estimate(lc.window(last=keys), 8192, 16, 32, 128, kv_heads=8).cache
        return cache.dense_step_seconds - cache.step_seconds

    assert extra_seconds(8192) == 0 and extra_seconds(2048) == pytest.approx(1.5 * extra_seconds(4096))
    assert lc.estimate(lc.global_(last=1), 8192).cache is None


@only_on(TRITON_INTERPRETED, TRITON_CUDA)
def test_a_repeated_step_skips_the_checks_and_keeps_every_rule(target, monkeypatch):
    # Bounds that the host can read are never replayed.
    monkeypatch.setattr(torch.Tensor, "is_cpu", property(lambda _: False), raising=False)
    cache, (q, k, v) = lc.KVCache(to_pattern(SINKS), 38), target.inputs(2, 1, 39, 16, dtype=torch.float16)

    def step(token, of=cache, rows=2, **options):
        return of.attend(*(x[:rows, :, token, None] for x in (q, k, v)), backend=target.backend, **options)

    list(feed(cache, q, k, v, [30, 1, 1, 1], options=lambda _: {"backend": target.backend}))
    with monkeypatch.context() as patch:
        patch.setattr(lc.KVCache, "_checked", lambda *_: pytest.fail("the checks ran"))
        with monkeypatch.context() as failing, pytest.raises(torch.OutOfMemoryError):
            failing.setattr(cache._latest_step.attend, "run", Mock(side_effect=torch.OutOfMemoryError))
            step(0)
        check_call(SINKS, step(33), q, k, v, 33, 34)
        cache.crop(32)
        cache.reorder([1, 0])
        q, k, v = (x.flip(0) for x in (q, k, v))
        out, lse = step(32, return_lse=True)
    check_call(SINKS, out, q, k, v, 32, 33)
    whole = lc.attention(*(x[:, :, :33].float().cpu() for x in (q, k, v)), to_pattern(SINKS), return_lse=True)
    torch.testing.assert_close(lse.cpu(), whole[1][:, :, 32:])
    check_call(SINKS, step(33, of=copy.deepcopy(cache)), q, k, v, 33, 34)
    check_call(SINKS, step(33, scale=0.5), q, k, v, 33, 34, scale=0.5)
    for token in range(34, 38):
        check_call(SINKS, step(token), q, k, v, token, token + 1)
    with pytest.raises(ValueError, match="so 1 more do not fit"):
        step(38)
    cache.crop(37)
    cache.reorder([0])
    with pytest.raises(ValueError, match="batch=1, but this call has batch=2"):
        step(37)
    check_call(SINKS, step(37, rows=1), q[:1], k[:1], v[:1], 37, 38)


@only_on(TRITON_INTERPRETED, TRITON_CUDA)
def test_caches_of_one_size_and_different_patterns_share_no_recording(target):
    q, k, v = target.inputs(1, 1, 44, 16, dtype=torch.float16)
    for spec in (SINKS, {"window": {"last": 11}}):
        cache = lc.KVCache(to_pattern(spec), 44)
        for begin, end, out in feed(cache, q, k, v, [40, 1, 1, 1, 1], options=lambda _: {"backend": target.backend}):
            check_call(spec, out, q, k, v, begin, end)
        assert cache.nbytes == 21 * 2 * 16 * 2
