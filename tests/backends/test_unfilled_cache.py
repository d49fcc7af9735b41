"""A cache of fixed size may hold anything past the last key that a query of the call sees."""

import numpy as np
import pytest
import torch

import layoutc as lc
import oracle
import reference
from layoutc.layout import capacity
from plans import candidate_layouts
from random_specs import Case, to_pattern
from targets import HOPPER_INTERPRETED, TARGETS, TORCH_CPU, TRITON_CUDA, TRITON_INTERPRETED, only_on

SPECS = {
    "causal": "causal",
    "ahead": {"window": {"before": 9, "after": 5}},
    "behind": {"columns": {"first": 3}},
    "a global row": {"heads": [{"chunks": {"size": 16}}, {"any": [{"window": {"last": 2}}, {"rows": {"first": 1}}]}]},
    "nothing": {"not": "full"},
}
EACH_SPEC = pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)


def check(target, spec, queries, offset, *, starts=None, keys=100, layout=None, backend=None, **options):
    batch = len(starts or [0])
    q, k, v = target.inputs(batch, 2, queries, 16, keys=keys, kv_heads=1)
    mask = np.zeros((batch, 2, queries, keys), bool)
    for row, start in enumerate(starts or [0]):
        first = max(start - int(offset), 0)
        position = int(offset) + first - start
        mask[row, :, first:, start:] = oracle.allowed(spec, queries - first, keys - start, heads=2, q_offset=position)
        seen = np.flatnonzero(mask[row].any((0, 1))).max(initial=-1) + 1
        k[row, :, seen:] = v[row, :, seen:] = torch.nan
    options |= {"q_offset": offset, "starts": starts and torch.tensor(starts, device=q.device)}
    reference.check_attention(q, k, v, layout or to_pattern(spec), mask, backend=backend or target.backend, **options)


@EACH_SPEC
@pytest.mark.usefixtures("poisoned_memory")
def test_an_offset_on_the_host(target, spec):
    check(target, spec, 9, 31)


@pytest.mark.long
@only_on(*TARGETS, HOPPER_INTERPRETED)
@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize("starts", [None, [0], [0, 35]], ids=str)
def test_the_end_within_a_later_tile_beside_padding(target, starts):
    padding = (torch.arange(100, device=target.device) % 7 == 3).expand(len(starts or [0]), -1)
    check(target, "causal", 40, 31, starts=starts, key_padding_mask=padding)


@EACH_SPEC
@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize(("queries", "offset", "starts"), [(9, 31, [3]), (9, 0, [0, 4]), (2, 31, [0]), (9, 91, [0])])
def test_an_offset_that_the_kernels_read(target, spec, queries, offset, starts):
    check(target, spec, queries, torch.tensor(offset, device=target.device), starts=starts)


@EACH_SPEC
@only_on(TORCH_CPU, TRITON_CUDA)
def test_staged_attention(target, spec):
    check(target, spec, 9, 31, backend="staged")


@pytest.mark.usefixtures("poisoned_memory")
def test_reordered_keys_and_long_rows(target):
    spec = {"all": ["causal", {"any": [{"stride": {"every": 4}}, {"columns": {"first": 2}}]}]}
    queries, keys = (20, 150) if target.device == "cpu" else (1300, 2000)
    for layout in candidate_layouts(Case(spec, queries, keys, heads=2, q_offset=50)):
        check(target, spec, queries, 50, keys=keys, layout=layout)


@only_on(TRITON_INTERPRETED, TRITON_CUDA)
@pytest.mark.usefixtures("poisoned_memory")
def test_a_replay_writes_the_zeros_of_unseen_keys(target):
    for _ in range(4):
        check(target, "causal", 10, 3, keys=30)


@pytest.mark.parametrize(("queries", "offset"), [(9, 31), (8, 0)])
def test_keys_that_only_a_longer_cache_would_show_do_not_count(target, queries, offset):
    check(target, {"any": [{"window": {"last": 8}}, {"columns": {"every": 48}}]}, queries, offset, keys=80)


def test_random_draws_within_a_window(target):
    check(target, {"all": [{"random": {"per_row": 50}}, SPECS["ahead"]]}, 9, 10)


@only_on(TRITON_INTERPRETED, TRITON_CUDA)
@pytest.mark.usefixtures("cache_folder")
def test_a_full_cache_leaves_no_recording_for_a_traced_offset_that_ends_sooner(target):
    pattern, starts = lc.causal(), torch.tensor([2], device=target.device)

    @torch.compile(backend="eager", fullgraph=True)
    def attend(q, k, v, offset):
        return target.attention(q, k, v, pattern, starts=starts, q_offset=offset)

    q, k, v = (x.detach() for x in target.inputs(1, 1, 16, 16, keys=60))
    for _ in range(2):
        attend(q, k, v, torch.tensor(44))
    k[:, :, 26:] = v[:, :, 26:] = torch.nan
    mask = np.tri(16, 60, 10, bool) & (np.arange(60) >= 2)
    reference.assert_accurate({"out": attend(q, k, v, torch.tensor(10))}, q, k, v, mask[None])


REORDERED = [
    {"any": [{"stride": {"every": 3}}, {"window": {"last": 2}}]},
    {"all": [{"stride": {"every": 16}}, {"not": {"chunks": {"size": 32}}}]},
    {"any": [{"columns": {"every": 2}}, {"chunks": {"size": 64}}]},
]


@pytest.mark.parametrize("spec", [*SPECS.values(), *REORDERED])
def test_what_each_query_sees_is_read_off_the_tables(spec):
    mask = oracle.allowed(spec, 256, 256, heads=2).any(0)
    expected = (mask * np.arange(1, 257)).max(1)
    for layout in candidate_layouts(Case(spec, 256, heads=2)):
        assert capacity.keys_seen_by_query(layout).tolist() == expected.tolist()
        assert capacity.sees_itself(layout).tolist() == mask.diagonal().tolist()
        assert layout.keys_seen == expected.max()
