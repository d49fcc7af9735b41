"""The kernels compile for keys in pages and in a cache's slots, and still fetch them asynchronously."""

import pytest

from compiler_process import run_compiling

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
    target = Target(90, 132, launch=lambda *launch: launched.update({Launch(*launch, 90).identity(): launch}))
    for module in (dispatch, pool):
        module.runs_kernels, module.target_of = lambda *_: True, lambda _: target
    pattern, empty = lc.load("streaming"), lambda *shape: torch.empty(shape, dtype=torch.bfloat16)
    cache, pages, table = lc.KVCache(pattern, 4096), empty(9, 48, 2, 128).transpose(1, 2), torch.zeros(2, 40).int()
    for tokens in (1, 100):
        q, k = empty(2, 8, tokens, 128), empty(2, 2, tokens, 128)
        cache.attend(q, k, k.clone())
        lc.attention(q, pages, pages, pattern, page_table=table, q_offset=torch.tensor([5, 900]))
        cache._pool.offsets.zero_()
    compiled = [(launch[0].__name__, Launch(*launch, 90).compile()) for launch in launched.values()]
    print(json.dumps([(name, registers_and_stack(each), "cp.async.cg" in each.asm["ptx"]) for name, each in compiled]))
"""


@pytest.mark.long
@EACH_RELEASE
def test_steps_and_chunks_compile(release):
    reports = run_compiling(SOURCE, folder_of(release))
    attending = [report for report in reports if report[0] in ("attention_decode", "attention_forward")]
    assert len(attending) == 4 and "append_to_slots" in [name for name, *_ in reports]
    assert all(stack == 0 and is_asynchronous for _, (_, stack), is_asynchronous in attending), attending
