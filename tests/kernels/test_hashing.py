"""What a process compiles is found in Triton's disk cache by any other."""

import pytest

from compiler_process import run_compiling

pytest.importorskip("triton")

from tritons import EACH_RELEASE, folder_of

SOURCE = """
    import json
    from ahead_of_time import _launches
    from input_calls import launches_of

    calls = [
        lambda: _launches(90, "window", "float16", 64, features=["positions"]),
        lambda: _launches(90, "strided", "float16", 64, backend="hopper", features=["softcap", "packed"]),
        lambda: _launches(90, "causal", "float16", 64, features=["decoding"]),
        lambda: launches_of("flags", "hopper"),
    ]
    keys = []
    for call in calls[::order]:
        for launch in call()[::order]:
            keys.append(launch.identity())
            # Otherwise their order follows addresses, which differ only now and then.
            assert len({module for _, module in launch.kernel.used_global_vals}) <= 1
    print(json.dumps(keys[::order]))
"""


@pytest.mark.long
@EACH_RELEASE
def test_a_kernel_s_key_does_not_depend_on_what_came_before(release):
    forwards, backwards = (run_compiling(f"\n    order = {order}" + SOURCE, folder_of(release)) for order in (1, -1))
    assert len(forwards) > 10 and forwards == backwards
