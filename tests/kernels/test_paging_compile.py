"""The kernels compile for keys in pages and in a cache's slots, and still fetch them asynchronously."""

import pytest

from compiler_process import run_compiling
from layoutc.schedule.settings import SHARED_MEMORY

pytest.importorskip("triton")

from tritons import EACH_RELEASE, folder_of

SOURCE = """
    import json, torch
    import layoutc as lc
    from ahead_of_time import Launch, registers_and_stack
    from layoutc.backends import dispatch
    from layoutc.generation import pool
    from layoutc.runtime.target import Target

    launched = {}
    target = Target(card, 132, launch=lambda *launch: launched.update({Launch(*launch, card).identity(): launch}))
    for module in (dispatch, pool):
        module.runs_kernels, module.target_of = lambda *_: True, lambda _: target
    pattern, empty = lc.load(preset), lambda *shape: torch.empty(shape, dtype=torch.bfloat16)
    cache, pages, table = lc.KVCache(pattern, 4096), empty(9, 48, 2, 128).transpose(1, 2), torch.zeros(2, 40).int()
    for tokens in (1, 100):
        q, k = empty(2, 8, tokens, 128), empty(2, 2, tokens, 128)
        cache.attend(q, k, k.clone())
        lc.attention(q, pages, pages, pattern, page_table=table, q_offset=torch.tensor([5, 900]))
        cache._pool.offsets.zero_()
    compiled = [(launch[0].__name__, Launch(*launch, card).compile()) for launch in launched.values()]
    reports = [(name, registers_and_stack(each), "cp.async.cg" in each.asm["ptx"]) for name, each in compiled]
    print(json.dumps([reports, max(each.metadata.shared for _, each in compiled)]))
"""


def compile_all(card, preset, *folder):
    reports, shared = run_compiling(f"\n    card, preset = {card}, {preset!r}" + SOURCE, *folder)
    assert shared <= SHARED_MEMORY[card]
    return reports


@pytest.mark.long
@pytest.mark.parametrize("card", [86, 90], ids="sm_{}".format)
def test_keys_that_are_both_reordered_and_paged_fit(card):
    assert "attention_decode" in [name for name, *_ in compile_all(card, "strided")]


@pytest.mark.long
@EACH_RELEASE
def test_steps_and_chunks_compile(release):
    reports = compile_all(90, "streaming", folder_of(release))
    attending = [report for report in reports if report[0] in ("attention_decode", "attention_forward")]
    assert len(attending) == 4 and "append_to_slots" in [name for name, *_ in reports]
    assert all(stack == 0 and is_asynchronous for _, (_, stack), is_asynchronous in attending), attending
