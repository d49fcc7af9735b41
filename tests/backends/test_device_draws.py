"""`random` among all keys, drawn on the device."""

import pytest
import torch

import layoutc as lc
import with_inputs
from input_kinds import DRAWS
from layoutc.backends.call import Arguments
from layoutc.backends.prepare import prepare
from targets import (
    QUICK_OR_LONG,
    TRITON_CUDA,
    TRITON_INTERPRETED,
    only_on,
)

pytestmark = pytest.mark.usefixtures("poisoned_memory")


@only_on(*QUICK_OR_LONG)
@pytest.mark.parametrize("name", DRAWS)
def test_each_sequence_has_the_draws_that_it_would_have_alone(target, name):
    spec, tokens = DRAWS[name], 60 if target.is_interpreted else 600
    q, k, v = target.inputs(1, 2, tokens, 16, kv_heads=1)
    bounds = [0, 9, 9, tokens - 20, tokens - 3]
    for option, given, extents in (
        ("cu_seqlens", bounds, with_inputs.documents(bounds)),
        ("starts", [7], [(0, 7, tokens)]),
    ):
        mask = with_inputs.mask_of_sequences(spec, {}, q, k, extents)
        with_inputs.check(target, spec, {}, q, k, v, mask, **with_inputs.tensors_of({option: given}, q.device))


@pytest.mark.long
@only_on(TRITON_INTERPRETED, TRITON_CUDA)
def test_new_lengths_of_a_random_pattern_write_no_new_layouts(target, cache_folder):
    for queries, keys in ((40, 40), (43, 43)):
        target.check(*target.inputs(1, 1, queries, 16, keys=keys), DRAWS["blocks"])
    assert len(list(cache_folder.rglob("*.layout"))) == 1


@pytest.mark.parametrize(
    ("queries", "keys", "options", "draws"),
    [
        (4000, 4000, {}, True),
        (4096, 4096, {}, False),
        (1, 4000, {}, False),
        (99, 99, {"q_offset": 3}, False),
        (20000, 20000, {"heads": 4096}, False),
    ],
)
def test_which_plain_calls_draw_on_the_device(queries, keys, options, draws):
    pattern = lc.block(64, lc.random(3))
    q, k = (torch.empty(1, options.get("heads", 1), tokens, 16, device="meta") for tokens in (queries, keys))
    call = prepare(Arguments(q, k, k, digest=pattern.digest, q_offset=options.get("q_offset")), True, is_fused=True)
    assert (call.terms is not None) == draws
