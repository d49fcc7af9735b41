"""What the tuner launches, on a card that only takes note."""

from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from benchmarks import tune
from layoutc.runtime.target import Target
from layoutc.schedule.settings import HopperSettings


def bench_for(name, launches, dtype=None, runs_gluon=True):
    case = replace(tune.case_for(name, dtype), batch=1, tokens=256)
    target = Target(90, 132, runs_gluon=runs_gluon, launch=lambda *launch: launches.append(launch))
    return tune.Bench(case, torch.device("cpu"), target)


@pytest.mark.parametrize("kernel", ["forward", "dq", "dkv"])
@pytest.mark.parametrize("name", ["window:64", "window"])
def test_each_cta_is_launched_as_listed_and_replayed_with_fresh_tickets(name, kernel):
    launches = []
    bench = bench_for(name, launches)
    tried = [settings for settings in bench.candidates(kernel) if isinstance(settings, HopperSettings)]
    assert len(tried) >= 3
    for cta in tried:
        _, replays = bench.run(kernel, cta)
        if cta.adds_dq:
            # Its counters must be cleared for each replay, and its totals rounded.
            begin, replay, finish = replays
            for other, expected in ((begin, "begin_dq_totals"), (finish, "finish_dq_totals")):
                other()
                assert launches[-1][0].__name__ == expected
        else:
            (replay,) = replays
        replay()
        function, _, arguments = launches[-1]
        assert tune.KERNELS[function.__name__] == kernel
        assert (arguments["C"].consumers, arguments["C"].walked_slots) == (cta.consumers, cta.walked_slots)
        arguments["tickets_taken"].fill_(9)
        replay()
        assert arguments["tickets_taken"] == 0


def test_variants_are_honoured_and_ctas_are_tried_only_where_they_run():
    assert bench_for("causal_gqa", []).call.k.shape[1] == 8
    assert bench_for("causal_fp16", []).call.q.dtype == torch.float16
    assert bench_for("window_views", []).call.q.transpose(1, 2).is_contiguous()
    for bench in (bench_for("window", [], "float32"), bench_for("window", [], runs_gluon=False)):
        assert set(map(tune.backend_of, bench.candidates("dq"))) == {"triton"}
    for name, message in {"causal_fp16": "is in float16", "casual": "no case", "causal:0": "head size"}.items():
        with pytest.raises(ValueError, match=message):
            tune.case_for(name, "bfloat16")


def test_ctas_are_printed_beside_the_best_portable_settings():
    slow, quick, *_, cta = bench_for("window", []).candidates("dq")
    first, second = tune.summary(tune.Task("window", "dq", "bfloat16"), {slow: 4, quick: 3, cta: 2}).splitlines()
    assert "triton  3.000 ms" in first and "hopper  2.000 ms  1.50x portable" in second
