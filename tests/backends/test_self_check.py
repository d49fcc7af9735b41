"""When `auto` takes the Hopper kernels, and how a machine that has not been validated checks them."""

import json
from collections import Counter
from dataclasses import replace

import pytest
import torch

import layoutc as lc
from memory import peak_tensor_bytes
from targets import HOPPER_CUDA, HOPPER_INTERPRETED, only_on

pytest.importorskip("triton")

from ahead_of_time import adding_dq, hopper_kernels_of
from layoutc.backends import availability, dispatch, self_check, self_check_call
from layoutc.backends.call import Arguments, Call, Upstream
from layoutc.backends.hopper import attention as hopper
from layoutc.kernels.work import SIZES
from layoutc.layout import cache
from layoutc.runtime.target import Target
from layoutc.schedule import policy

KERNELS = ("forward", "dq", "dkv")
VALIDATED = Target(90, 132, runs_gluon=True)
UNTRIED = replace(VALIDATED, card="a card of next year")
FORWARD = self_check_call.Kind(torch.float16, (64, 64))
PLAIN = FORWARD._replace(is_backward=True, has_dq=True)
EVERYTHING = self_check_call.Kind(torch.bfloat16, (128, 128), *[True] * 8, has_dropout=True, bias_terms=2)
FITTED = PLAIN._replace(is_fitted=True, has_dq=False, has_runs=True)
PACKED = PLAIN._replace(is_fitted=True, is_packed=True, is_reordered=True, has_splits=True)
REGIONS = FITTED._replace(has_regions=True, has_runs=False, is_grouped=True)
REORDERED, SPLIT = PLAIN._replace(is_reordered=True), PLAIN._replace(has_splits=True)
TERMS = PLAIN._replace(has_terms=True)
KINDS = [FORWARD, PLAIN, EVERYTHING, FITTED, PACKED, REGIONS, REORDERED, SPLIT, TERMS, PACKED._replace(has_terms=True)]
KINDS.append(SPLIT._replace(is_reordered=True, dims=(128, 128)))
KINDS += [PLAIN._replace(adds_dq=True, dims=dims) for dims in ((64, 64), (128, 128))]
KINDS.append(SPLIT._replace(bias_terms=2, matrices=((1, torch.float16),)))
WINDOW = lc.window(last=512)


def call_for(pattern=WINDOW, tokens=2048, head_dim=128, dtype=torch.float16, backend="auto"):
    q = torch.empty(1, 1, tokens, head_dim, dtype=dtype)
    return Call(Arguments(q, q, q, backend=backend), lc.compile(pattern, tokens))


def on_hopper(call, target=VALIDATED):
    return hopper_kernels_of(call, target)


def start_again():
    self_check._fault.cache_clear()
    availability.announce.cache_clear()


@pytest.fixture
def comparisons(cache_folder, monkeypatch):
    """Stands in for the comparison, which gives or raises its `outcome`."""

    def compare(kind, device):
        compare.kinds.append(kind)
        if isinstance(compare.outcome, Exception):
            raise compare.outcome
        return compare.outcome

    compare.kinds, compare.outcome = [], None
    monkeypatch.setattr(self_check_call, "compare", compare)
    start_again()
    yield compare
    start_again()


def test_auto_chooses_kernel_by_kernel():
    assert on_hopper(call_for()) == set(KERNELS)
    assert on_hopper(call_for(head_dim=64)) == {"forward", "dkv"}
    assert on_hopper(changed(call_for(head_dim=64), key_padding_mask=torch.zeros(1, 2048).bool())) == set(KERNELS)
    assert on_hopper(changed(call_for(head_dim=64), bias_0=torch.empty(1, 1, 2048, 2048))) == set(KERNELS)
    assert not on_hopper(call_for(head_dim=32))
    assert not on_hopper(call_for(tokens=1024))
    assert not on_hopper(call_for(), Target(80, 108))
    assert not on_hopper(call_for(backend="triton"))


def test_auto_counts_only_the_tiles_outside_runs_against_the_hopper_lists(monkeypatch):
    monkeypatch.setattr(policy, "MOST_LISTED_TILES", 500)
    assert on_hopper(call_for(lc.causal(), tokens=4096)) == set(KERNELS)
    assert not on_hopper(call_for(lc.block(64, lc.random(20)), tokens=4096))


def changed(call, **arguments):
    return replace(call, given=call.given._replace(**arguments))


def _unserved():
    plain, pairs = call_for(), torch.empty(1, 1, 2048, 1)
    matrix, bounds = torch.empty(1, 1, 2048, 2048), torch.tensor([0, 2048])
    shifted = torch.empty(1, 1, 2048, 136, dtype=torch.float16)[..., 4:132]
    return {
        "float32": call_for(dtype=torch.float32),
        "a head size of 264": call_for(head_dim=264),
        "a head size of 100": call_for(head_dim=100),
        "tensors whose tokens are not": changed(plain, k=shifted),
        "tensors whose tokens": changed(plain, q=plain.q.as_strided(plain.q.shape, (1, 1, 0, 1))),
        "a bias that varies along the queries alone": changed(plain, bias_0=pairs),
        "several bias matrices": changed(plain, bias_0=matrix, bias_1=matrix),
        "a bias matrix of float64": changed(plain, bias_0=matrix.double()),
        "a bias matrix whose rows are not contiguous": changed(plain, bias_0=matrix.mT),
        "a bias matrix whose rows are not": changed(call_for(tokens=2044), bias_0=matrix[..., :2044, :2044]),
        "a bias matrix beside heads": changed(call_for(head_dim=256), bias_0=matrix),
        "a bias matrix beside cu_seqlens": changed(plain, bias_0=matrix, cu_seqlens=bounds),
        "a bias matrix under a pattern that reorders": changed(call_for(lc.stride(4)), bias_0=matrix),
    }


def test_what_the_hopper_kernels_do_not_serve_is_portable_or_refused_by_name():
    for feature, call in _unserved().items():
        assert not on_hopper(call)
        with pytest.raises(NotImplementedError, match=f"backend='hopper' does not take {feature}"):
            on_hopper(changed(call, backend="hopper"))


def test_a_learnt_bias_leaves_only_dq_to_the_portable_kernels():
    learnt = changed(call_for(lc.causal(), tokens=4096), bias_0=torch.empty(1, 1, 1, 4096, requires_grad=True))
    for target in (VALIDATED, adding_dq(VALIDATED)):
        assert on_hopper(learnt, target) == on_hopper(changed(learnt, backend="hopper"), target) == {"forward", "dkv"}


def test_each_kind_of_call_is_compared_once_and_remembered_on_disk(comparisons):
    assert on_hopper(call_for(), UNTRIED) == on_hopper(call_for(tokens=4096), UNTRIED) == set(KERNELS)
    assert [kind.is_backward for kind in comparisons.kinds] == [False, True]
    on_hopper(call_for(head_dim=64), UNTRIED)
    start_again()
    assert on_hopper(call_for(), UNTRIED) == set(KERNELS)
    assert [kind.dims[0] for kind in comparisons.kinds] == [128, 128, 64, 64]
    on_hopper(call_for(), replace(UNTRIED, card="yet another"))
    assert len(comparisons.kinds) == 6


def test_a_validated_machine_compares_nothing(comparisons, monkeypatch):
    monkeypatch.setattr(self_check, "VALIDATED", (self_check.machine_of(UNTRIED.card),))
    assert on_hopper(call_for(), UNTRIED) == set(KERNELS)
    assert not comparisons.kinds


def test_a_fault_is_announced_avoided_and_remembered(comparisons):
    comparisons.outcome = "their dQ differs"
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="portable kernels.*a card of next year.*their dQ differs") as warned:
            assert not on_hopper(call_for(), UNTRIED)
        assert len(warned) == 2
        with pytest.raises(RuntimeError, match=r"backend='hopper' fails its self-check.*their dQ differs"):
            on_hopper(call_for(backend="hopper"), UNTRIED)
        start_again()
    assert len(comparisons.kinds) == 2


def test_kernels_that_do_not_build_are_tried_again_by_the_next_process(comparisons):
    comparisons.outcome = self_check_call.Unbuilt("they raise OSError: no space left")
    with pytest.warns(RuntimeWarning, match="no space left"):
        assert not on_hopper(call_for(), UNTRIED)
    comparisons.outcome = None
    start_again()
    assert on_hopper(call_for(), UNTRIED) == set(KERNELS)


@pytest.mark.parametrize("damage", [b"", b"\xff\x00", b"[]", b'{"float16, head size 128": false}'])
def test_damaged_verdicts_are_compared_again(comparisons, cache_folder, damage):
    on_hopper(call_for(), UNTRIED)
    (stored,) = (entry.path for entry in cache.own_files(cache_folder) if entry.kind == "verdict")
    stored.write_bytes(damage)
    start_again()
    on_hopper(call_for(), UNTRIED)
    assert len(comparisons.kinds) == 4
    kinds = ["float16, head size 128", "float16, head size 128, dK and dV, dQ"]
    assert json.loads(stored.read_text()) == dict.fromkeys(kinds)


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_the_made_up_call_is_of_its_kind_and_draws_nothing(kind):
    state = torch.get_rng_state()
    call, card = self_check_call.made_up_call(kind, torch.device("cpu"))[0], self_check_call.small_card(kind, UNTRIED)
    assert self_check.kind_of(call, card, kind.is_backward) == kind
    assert torch.equal(torch.get_rng_state(), state)


def test_a_call_with_split_rows_is_compared_on_split_rows(comparisons):
    on_hopper(call_for(WINDOW | lc.global_(first=8), tokens=8192), UNTRIED)
    assert [kind.has_splits for kind in comparisons.kinds] == [True, True]


@pytest.fixture
def device(target, monkeypatch):
    if target.is_interpreted:
        monkeypatch.setattr(self_check_call, "TOKENS", 100)
    return torch.zeros(1, device=target.device).device


@only_on(HOPPER_CUDA)
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_right_kernels_pass_the_comparison(target, device, kind):
    assert self_check_call.compare(kind, device) is None


@pytest.mark.long
@only_on(HOPPER_INTERPRETED)
def test_right_kernels_pass_the_comparison_on_inputs(target, device):
    assert self_check_call.compare(TERMS._replace(is_grouped=True), device) is None


@only_on(HOPPER_INTERPRETED, HOPPER_CUDA)
def test_one_wrong_token_fails_the_comparison(target, device, monkeypatch):
    backward = hopper.backward

    def faulty_backward(call, *arguments):
        dq, dk, dv = backward(call, *arguments)
        dv[0, 1, 70] *= 1.1
        return dq, dk, dv

    monkeypatch.setattr(hopper, "backward", faulty_backward)
    assert self_check_call.compare(PLAIN, device).startswith("their dV differs")


@pytest.mark.parametrize("backend", ["triton", "hopper"])
@pytest.mark.parametrize("kind", [EVERYTHING, PACKED, TERMS], ids=str)
def test_compiling_ahead_builds_every_kernel_of_a_call_and_allocates_no_results(kind, backend, monkeypatch):
    call = changed(self_check_call.made_up_call(kind, torch.device("cpu"))[0], backend=backend)
    launched, built = [], []
    card = replace(VALIDATED, launch=lambda kernel, _, arguments: launched.append((kernel, arguments.get("V"))))
    out, lse = dispatch.fused_forward(call, card)
    dispatch.fused_backward(call, Upstream(out, None, lse, out), card)

    for kernel in {kernel for kernel, _ in launched}:
        monkeypatch.setattr(kernel, "run", lambda kernel=kernel, **given: built.append((kernel, given.get("V"))))
    assert peak_tensor_bytes(lambda: dispatch.compile_ahead(call, card, with_backward=True), "cpu") < call.k.nbytes / 10
    assert set(built) == set(launched)


def test_the_check_is_built_beside_the_first_call_and_shares_its_kernels(comparisons, monkeypatch):
    built = []
    for kernel in hopper.HopperLaunch.KERNELS.values():
        monkeypatch.setattr(kernel, "do_not_specialize", SIZES, raising=False)  # The interpreter drops it.
        monkeypatch.setattr(kernel, "run", lambda kernel=kernel, **given: built.append(kernel))
    dispatch.compile_ahead(call_for(), UNTRIED, with_backward=True)
    assert Counter(built) == Counter(hopper.HopperLaunch.KERNELS.values())
    assert not comparisons.kinds
