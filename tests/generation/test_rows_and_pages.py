"""A `q_offset` for each row, keys in pages, and the bands of rows that decoding compiles."""

import math

import numpy as np
import pytest
import torch

import layoutc as lc
import oracle
import reference
import with_inputs
from random_specs import to_pattern
from sweeps import sweep
from targets import QUICK_OR_LONG, TORCH_CPU, TORCH_CUDA, TRITON_CUDA, TRITON_INTERPRETED, only_on

pytestmark = pytest.mark.usefixtures("poisoned_memory")
PAGED = only_on(TORCH_CPU, TRITON_INTERPRETED, TORCH_CUDA, TRITON_CUDA)
SPECS = {
    "sinks": {"causal": True, "pattern": {"any": [{"window": {"last": 20}}, {"columns": {"first": 3}}]}},
    "looks ahead": {"any": [{"window": {"before": 9, "after": 30}}, {"stride": {"every": 8}}]},
    "inputs": {"any": [{"window": {"before": 9, "after": 9}}, {"columns": {"input": "g"}}]},
}
KEYS = 96


def call_of(target, name, queries, offsets, starts=(0, 0), dim=16):
    """q, k, v with NaN past each row's last query, the mask, and the options."""
    q, k, v = target.inputs(2, 2, queries, dim, keys=KEYS, kv_heads=1, dtype=torch.float16)
    inputs = {each: np.arange(2 * KEYS).reshape(2, KEYS) % 11 == 0 for each in to_pattern(SPECS[name]).inputs}
    masks = []
    for row, (start, offset) in enumerate(zip(starts, offsets, strict=True)):
        k[row, :, offset + queries :] = v[row, :, offset + queries :] = math.nan
        extent = [(row, start, offset + queries)]
        masks.append(with_inputs.mask_of_sequences(SPECS[name], inputs, q, k, extent, offset)[row])
    options = {"q_offset": torch.tensor(offsets, device=q.device), "backend": target.backend}
    options |= {"starts": torch.tensor(starts, device=q.device)} if any(starts) else {}
    return q, k, v, np.stack(masks), options | ({"inputs": with_inputs.tensors_of(inputs, q.device)} if inputs else {})


@only_on(*QUICK_OR_LONG)
@pytest.mark.parametrize("queries", [2, 20])
@pytest.mark.parametrize("name", SPECS)
def test_each_row_has_its_own_position_and_ends_with_its_last_query(target, name, queries):
    q, k, v, mask, options = call_of(target, name, queries, [0, 70], starts=(0, 5))
    reference.check_attention(q, k, v, to_pattern(SPECS[name]), mask, **options)


@PAGED
@pytest.mark.parametrize("queries", [2, 20])
def test_scores_see_each_row_s_positions(target, queries):
    q, k, v, mask, options = call_of(target, "sinks", queries, [7, 70])
    slopes = torch.tensor([0.1, 0.3], device=q.device)
    out = lc.attention(q, k, v, to_pattern(SPECS["sinks"]), alibi_slopes=slopes, **options)
    positions = options["q_offset"].view(2, 1, 1, 1) + torch.arange(queries, device=q.device)[:, None]
    alibi = -slopes.double().view(2, 1, 1) * (positions - torch.arange(KEYS, device=q.device)).abs()
    reference.assert_accurate({"out": out}, q, k, v, mask, alibi=alibi)


def in_pages(k, v, size, ends):
    """Views of one [pages, 2, size, kv_heads, dim] tensor, in a shuffled order. Entries past a row's end are wild."""
    per_row = k.shape[2] // size
    table = torch.randperm(2 * per_row + 3, generator=torch.Generator().manual_seed(0))[3:].view(2, -1).to(k.device)
    memory = k.new_full((2 * per_row + 3, 2, size, k.shape[1], k.shape[3]), math.nan)
    for nth, x in enumerate((k, v)):
        memory[table, nth] = x.unflatten(2, (per_row, size)).permute(0, 2, 3, 1, 4)
    for row, end in enumerate(ends):
        table[row, -(-end // size) :] = 1 << 30
    return *memory.transpose(2, 3).unbind(1), table


@PAGED
@pytest.mark.parametrize("case", sweep([("sinks", 16), ("looks ahead", 48), ("inputs", 32)]), ids=str)
@pytest.mark.parametrize("queries", [1, 20])
def test_paged_keys(target, case, queries):
    (name, size), offsets = case, [3, 70]
    q, k, v, mask, options = call_of(target, name, queries, offsets, starts=(0, 5))
    *pages, table = in_pages(k, v, size, [offset + queries for offset in offsets])
    out, lse = lc.attention(q, *pages, to_pattern(SPECS[name]), page_table=table, return_lse=True, **options)
    reference.assert_accurate({"out": out, "lse": lse}, q, k, v, mask)


@PAGED
@pytest.mark.parametrize("size", [16, 48, 192])
def test_a_step_reads_whole_and_cut_tiles_of_pages_and_misses_none_that_it_cannot_see(target, size):
    q, k, v = target.inputs(2, 2, 1, 16, keys=384, kv_heads=1, dtype=torch.float16)
    offsets, keys = np.array([150, 370])[:, None, None, None], np.arange(384)
    *pages, table = in_pages(k, v, size, offsets.ravel() + 1)
    # The second row's window begins within a tile, at key 211.
    table[1, : 211 // size] = -1
    options = {"q_offset": torch.tensor(offsets.ravel(), device=q.device), "backend": target.backend}
    out = lc.attention(q, *pages, lc.window(last=160), page_table=table, **options)
    reference.assert_accurate({"out": out}, q, k, v, (keys <= offsets) & (keys > offsets - 160))


@PAGED
@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("page", [-1, 15])
def test_a_page_out_of_range_raises_or_spoils_the_rows_that_need_it(target, queries, page):
    q, k, v, mask, options = call_of(target, "sinks", queries, [40, 70])
    *pages, table = in_pages(k, v, 16, [KEYS] * 2)
    table[1, 0], pattern = page, to_pattern(SPECS["sinks"])
    if target.backend == "torch":
        with pytest.raises(ValueError, match=f"names page {page}, but k and v have 15 pages"):
            lc.attention(q, *pages, pattern, page_table=table, **options)
    else:
        out = lc.attention(q, *pages, pattern, page_table=table, **options)
        assert out[1].isnan().all()
        reference.assert_accurate({"out": out[:1]}, q[:1], k[:1], v[:1], mask[:1])


@only_on(TORCH_CPU, TRITON_CUDA)
def test_pages_with_one_offset_compiled_and_mapped_and_without_gradients(target):
    (q, k, v, mask, _), pattern = call_of(target, "sinks", 2, [50, 50]), to_pattern(SPECS["sinks"])
    *pages, table = in_pages(k, v, 16, [52, 52])

    def attend(q):
        return lc.attention(q, *pages, pattern, page_table=table.int(), q_offset=50, backend=target.backend)

    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    for out in (attend(q), compiled(q), torch.func.vmap(attend)(torch.stack([-q, q]))[1]):
        reference.assert_accurate({"out": out}, q, k, v, mask)
    with pytest.raises(NotImplementedError, match="no gradients for a call with a page_table"):
        attend(q.requires_grad_()).sum().backward()


_Q, _PAGES, _TABLE = torch.ones(2, 1, 1, 8), torch.ones(4, 1, 16, 8), torch.zeros(2, 2, dtype=torch.int32)
_PAGED = {"k": _PAGES, "v": _PAGES, "page_table": _TABLE, "q_offset": torch.tensor([1, 2])}
_BY_ROW = {"k": _PAGES[:2], "v": _PAGES[:2], "q_offset": torch.tensor([1, 2])}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (_PAGED | {"q_offset": None}, "page_table needs q_offset"),
        (_PAGED | {"q_offset": 32}, "every query must have its own key"),
        (_PAGED | {"page_table": _TABLE[:1]}, r"\[batch, pages of a row\]"),
        (_PAGED | {"page_table": _TABLE[:, :0]}, "must hold the keys of its queries"),
        (_PAGED | {"page_table": _TABLE.float()}, "page_table must be an int32 or int64"),
        (_PAGED | {"k": _PAGES[:, :, :8], "v": _PAGES[:, :, :8]}, "multiple of 16"),
        (_PAGED | {"v": _PAGES[:3]}, "page size"),
        (_PAGED | {"backend": "staged"}, "'staged' does not take page_table"),
        (_PAGED | {"pattern": lc.global_(last=1)}, "page_table gives .* `last`"),
        (_BY_ROW | {"q_offset": torch.tensor([1, 16])}, "from q_offset 16, and 16 keys"),
        (_BY_ROW | {"q_offset": torch.tensor([1, 2, 3])}, r"or be \[batch\]"),
        (_BY_ROW | {"q_offset": torch.tensor([1.0, 2.0])}, "int32 or int64"),
        (_BY_ROW | {"backend": "staged"}, "'staged' does not take a q_offset for each row"),
        (_BY_ROW | {"pattern": lc.random(2)}, "for each row gives .* `random` among all"),
        (_BY_ROW | {"pattern": lc.compile(lc.causal(), 1, 1, 16)}, "Pass its pattern"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        lc.attention(_Q, **{"pattern": lc.causal()} | options)


@PAGED
def test_steps_across_the_end_of_a_band(target):
    spec = {"causal": True, "pattern": {"any": [{"window": {"last": 5}}, {"stride": {"every": 200}}]}}
    all_q, k, v = target.inputs(1, 1, 2052, 16, dtype=torch.float16)
    for end in (2046, 2047, 2048, 2049, 2050, 2051, 2052):
        q, keys, values = all_q[:, :, end - 3 : end], k[:, :, :end].clone(), v[:, :, :end].clone()
        out = target.attention(q.clone(), keys, values, to_pattern(spec))
        reference.assert_accurate({"out": out}, q, keys, values, oracle.allowed(spec, 3, end))


def test_a_step_under_scattered_keys_compiles_few_rows(cache_folder):
    (q, k, v), pattern = (
        reference.random_inputs(1, 1, 1, 4, keys=100_000, dtype=torch.float16),
        lc.random(8, among="past"),
    )
    out = lc.attention(q, k, v, pattern)
    of_the_step = set(cache_folder.rglob("*.layout"))
    lc.compile(pattern, 100_000 // 16, 1, 100_000)
    (of_a_sixteenth,) = set(cache_folder.rglob("*.layout")) - of_the_step
    assert 0 < sum(path.stat().st_size for path in of_the_step) < of_a_sixteenth.stat().st_size
    reference.assert_accurate({"out": out}, q, k, v, lc.compile(pattern, 1, 1, 100_000).token_mask())


def test_the_module_takes_pages_and_the_weights_refuse_row_offsets():
    q, pages = reference.random_like(_Q), reference.random_like(_PAGES)
    options = _PAGED | {"k": pages, "v": pages}
    expected = lc.attention(q, pattern=lc.causal(), **options)
    assert torch.equal(lc.nn.SparseSelfAttention(lc.causal())(q, **options), expected)
    with pytest.raises((NotImplementedError, ValueError), match="q_offset"):
        lc.attention_weights(q, pages[:2], lc.causal(), q_offset=_BY_ROW["q_offset"])
