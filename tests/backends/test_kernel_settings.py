"""The fused kernels under every kind of launch that the launcher can choose, whatever this card's own settings are."""

import math
import threading
from dataclasses import replace

import pytest
import torch

import layoutc as lc
import oracle
import reference
from layoutc.backends.call import Arguments, Call, Upstream
from layoutc.schedule.settings import Settings, recorded_settings
from plans import forced_layout
from random_specs import Case, to_pattern
from targets import HOPPER_CUDA, HOPPER_INTERPRETED, TRITON_CUDA, TRITON_INTERPRETED, only_on

pytest.importorskip("triton")

from layoutc.backends import dispatch
from layoutc.backends.portable import attention
from layoutc.runtime.target import target_of
from layoutc.schedule import hopper, policy, portable

GLOBALS = {"any": [{"window": {"last": 20}}, {"global": {"at": [3]}}]}


def check(spec, layout, q, k, v, padding=None, **changes):
    """Runs the launcher for a changed card, holds it to the accuracy rule, and returns its launches' arguments."""
    card, launches = replace(target_of(q.device), **changes), []

    def launch(kernel, programs, arguments):
        launches.append(arguments)
        card.launch(kernel, programs, arguments)

    call, grad_out = Call(Arguments(q, k, v, key_padding_mask=padding), layout), reference.random_like(q)
    out, lse = attention.forward(call, replace(card, launch=launch))
    dq, dk, dv = attention.backward(call, Upstream(grad_out, None, lse, out), replace(card, launch=launch))
    results = {"out": out, "lse": lse * math.log(2), "dq": dq, "dk": dk, "dv": dv}
    mask = oracle.allowed(spec, q.shape[2], k.shape[2], heads=q.shape[1])
    reference.assert_accurate(results, q, k, v, mask, grad_out, key_padding_mask=padding)
    return launches


@only_on(TRITON_INTERPRETED, TRITON_CUDA)
@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(Settings(128, 64, 8, 2, descriptors=True), id="tall tiles, whose last reaches far past the end"),
        pytest.param(Settings(64, 32, 4, 3, formula_comparisons=9), id="half steps and a formula of several atoms"),
        pytest.param(Settings(64, 64, 4, 2, inline_runs=False), id="listed tiles"),
        pytest.param(Settings(32, 16, 4, 2, formula_comparisons=0), id="the smallest tiles, with bitmasks"),
    ],
)
def test_tile_shapes(target, settings):
    spec = {"any": [{"window": {"last": 100}}, {"block": 8, "columns": {"every": 5, "offset": 4, "width": 2}}]}
    q, k, v = target.inputs(1, 1, 140, 32, keys=170, dtype=torch.float16)
    launches = check(spec, lc.compile(to_pattern(spec), 140, 1, 170), q, k, v, settings=lambda *_: (settings,))
    assert {launch["FORMULA"] is not None for launch in launches} == {settings.formula_comparisons == 9}


@only_on(TRITON_INTERPRETED, TRITON_CUDA)
def test_the_settings_of_ampere(target):
    q, k, v = target.inputs(1, 1, 140, 128, dtype=torch.float16)
    layout = lc.compile(lc.causal(), 140)
    check("causal", layout, q, k, v, settings=lambda kernel, _, *sizes: recorded_settings(kernel, 86, *sizes))


@only_on(TRITON_INTERPRETED, TRITON_CUDA)
def test_one_loop_for_full_and_partial_tiles(target, monkeypatch):
    monkeypatch.setattr(policy, "LONGEST_UNSPECIALISED", 0)
    q, k, v = target.inputs(1, 1, 190, 32, dtype=torch.float16)
    settings = (Settings(64, 64, 4, 2, one_loop_from=0.5),)
    launches = check("causal", lc.compile(lc.causal(), 190), q, k, v, settings=lambda *_: settings)
    assert not any(launch["V"].has_full for launch in launches)


@pytest.mark.long
@only_on(TRITON_INTERPRETED, TRITON_CUDA)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_global_rows_in_splits_with_grouped_heads_and_padding(target, dtype, monkeypatch):
    monkeypatch.setattr(portable, "FEWEST_KEYS_PER_SPLIT", 256)
    settings = (Settings(64, 64, 4, 2),) if target.is_interpreted else None
    changes = {"multiprocessors": 132} | ({"settings": lambda *_: settings} if settings else {})
    q, k, v = target.inputs(1, 2, 1000, 16, kv_heads=1, dtype=dtype)
    padding = (torch.arange(1000, device=q.device) // 300 == 1)[None]
    launches = check(GLOBALS, lc.compile(to_pattern(GLOBALS), 1000), q, k, v, padding, **changes)
    assert sum("FORMULA" not in launch for launch in launches) == 3


@pytest.mark.long
@only_on(TRITON_INTERPRETED, TRITON_CUDA)
def test_splits_in_a_pass_that_continues_another(target, monkeypatch):
    monkeypatch.setattr(portable, "FEWEST_KEYS_PER_SPLIT", 128)
    spec = {"any": [{"chunks": {"size": 64}}, {"stride": {"every": 61}}, {"global": {"every": 61 * 20, "offset": 7}}]}
    q, k, v = target.inputs(1 if target.is_interpreted else 2, 1, 1100, 16, dtype=torch.float16)

    layout = forced_layout(Case(spec, 1100), passes=2)
    swapped = lc.Layout(replace(layout.contents, plans=(layout.contents.plans[0][::-1],)))
    launches = [
        launch for ordered in (layout, swapped) for launch in check(spec, ordered, q, k, v, multiprocessors=132)
    ]
    assert any(launch["V"].continues and launch["splits"] for launch in launches)


@only_on(TRITON_INTERPRETED, TRITON_CUDA)
def test_results_are_written_whole_and_nothing_beside_them(target, monkeypatch):
    buffers = []

    def between_sentinels(like):
        buffers.append(like.new_full((*like.shape[:2], like.shape[2] + 128, like.shape[3] + 16), math.nan))
        return buffers[-1][:, :, 64:-64, 8:-8]

    monkeypatch.setattr(attention, "_accumulator", lambda _, like, launches: between_sentinels(like))
    monkeypatch.setattr(attention, "empty_out", lambda q, v, dtype: between_sentinels(q))
    spec = {"all": ["causal", {"not": {"global": {"at": [5]}}}]}
    q, k, v = target.inputs(1, 2, 33, 24, dtype=torch.float16)
    check(spec, lc.compile(to_pattern(spec), 33), q, k, v)
    assert [int((~buffer.isnan()).sum()) for buffer in buffers] == [q.numel()] * 4


@only_on(TRITON_CUDA)
def test_a_warm_call_from_a_new_thread(target):
    q, k, v = target.inputs(1, 2, 200, 64)
    expected, results = target.attention(q, k, v, lc.causal()), []
    target.attention(q, k, v, lc.causal())  # Leaves a cached allocation, so that the thread need not call CUDA first.
    thread = threading.Thread(target=lambda: results.append(target.attention(q, k, v, lc.causal())))
    thread.start()
    thread.join()
    assert torch.equal(results[0], expected)


@pytest.mark.long
@only_on(TRITON_INTERPRETED, TRITON_CUDA, HOPPER_INTERPRETED, HOPPER_CUDA)
def test_reordered_rows_in_splits_with_padding_in_several_batch_rows(target, monkeypatch, poisoned_memory):
    """Padding gives each batch row its own order of the keys, and must leave that of the queries alone."""
    monkeypatch.setattr(portable, "FEWEST_KEYS_PER_SPLIT", 128)
    monkeypatch.setattr(hopper, "FEWEST_TILES_PER_SPLIT", 2)
    joined = []

    def card(device):
        def launch(kernel, programs, arguments):
            if kernel.__name__ == "combine_gradient_splits" and arguments["tables"].own_orders is not None:
                joined.append(bool(arguments["V"].owns_keys))
            return target_of(device).launch(kernel, programs, arguments)

        return replace(target_of(device), multiprocessors=132, launch=launch)

    monkeypatch.setattr(dispatch, "target_of", card)
    case = Case({"global": {"every": 37}}, 600)
    layout = forced_layout(case, passes=1, reordered=True)
    q, k, v = target.inputs(2, 1, 600, 16, dtype=torch.float16)
    padding = torch.stack([torch.arange(600) % 5 == 1, torch.arange(600) >= 450]).to(q.device)
    target.check(q, k, v, case.spec, layout=layout, key_padding_mask=padding)
    assert set(joined) == {False, True}
