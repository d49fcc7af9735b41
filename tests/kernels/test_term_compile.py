"""The kernels of patterns with inputs compile for cards that are not there, and are told apart when they differ."""

import pytest

from compiler_process import run_compiling
from layoutc.schedule.settings import SHARED_MEMORY

pytest.importorskip("triton")

from tritons import EACH_RELEASE, folder_of


def most_shared_memory(release, *calls):
    source = f"""
        from input_calls import launches_of
        launches = {{each.identity(): each for call in {calls!r} for each in launches_of(backend="triton", **call)}}
        print(max(each.compile().metadata.shared for each in launches.values()))
    """
    return run_compiling(source, folder_of(release))


@pytest.mark.long
@EACH_RELEASE
def test_every_planning_kernel_compiles(release):
    assert most_shared_memory(release, {"name": "draws"}, {"name": "by query"}) <= SHARED_MEMORY[90]


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "head_dim", "dtype"),
    [
        ("everything", 128, "float16"),
        ("blocks", 128, "float16"),
        ("by rank", 256, "bfloat16"),
        ("single keys", 128, "bfloat16"),
        ("single keys", 512, "bfloat16"),
        ("single keys", 128, "float32"),
        ("small blocks", 128, "float32"),
    ],
)
def test_terms_fit_the_smallest_card(name, head_dim, dtype):
    call = {"name": name, "head_dim": head_dim, "dtype": dtype, "capability": 86}
    assert most_shared_memory("3.7.1", call) <= SHARED_MEMORY[86]


@pytest.mark.long
@pytest.mark.parametrize("name", ["scored groups", "scored by query"])
def test_terms_compile_with_a_score_function(name):
    assert most_shared_memory("3.6.0", {"name": name}) <= SHARED_MEMORY[90]


@EACH_RELEASE
def test_kernels_that_differ_only_in_their_predicate_have_their_own_builds(release):
    source = """
        import json, input_calls, layoutc as lc
        _, *rest = input_calls._calls(2048)["groups"]
        patterns = [lc.groups(input="ids") & lc.window(last=last) for last in (300, 301)]
        input_calls._calls = lambda _: {nth: (pattern, *rest) for nth, pattern in enumerate(patterns)}
        builds = [{each.identity() for each in input_calls.launches_of(nth, "hopper", tokens=2048)} for nth in (0, 1)]
        print(json.dumps(sorted({name for name, *_ in builds[0] - builds[1]})))
    """
    own = ["hopper_backward_kv", "hopper_backward_q", "hopper_forward", "list_steps", "make_bitmasks"]
    assert run_compiling(source, folder_of(release)) == own


@pytest.mark.long
def test_new_lengths_need_few_builds_and_a_call_can_be_rehearsed_without_memory():
    source = """
        import json
        from input_calls import NAMES, launches_of
        from layoutc.runtime.building import _make_without_memory as hollow
        for name in NAMES:
            assert len(launches_of(name, "triton", tokens=200, make=hollow, allocate=hollow)) > 4
        lengths = range(2100, 4000, 173)
        builds = [{each.identity() for each in launches_of("blocks", "hopper", tokens=n)} for n in lengths]
        print(json.dumps([name for name, *_ in set.union(*builds) - builds[0]]))
    """
    # It takes the strides of the caller's lists.
    assert run_compiling(source) == ["spoil_bad_rows"]
