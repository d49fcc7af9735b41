"""The staged kernels compile for each supported card, fit it, and move whole vectors. Needs no GPU."""

import pytest

from compiler_process import run_compiling
from layoutc.schedule.settings import SHARED_MEMORY
from sweeps import sweep

pytest.importorskip("triton")

PRODUCTS = {"sampled_product", "sparse_product"}
CALLS = [
    {"layout": "random", "block": 16, "dtype": "bfloat16"},
    {"layout": "random", "block": 64, "dtype": "bfloat16"},
    # Grouped tiles, several slices, and every kind of mask.
    {"layout": "window", "block": 16, "dtype": "float16", "dim": 144, "with_terms": True},
    # Blocks that are cut into cells.
    {"layout": "window", "block": 128, "dtype": "float32", "dim": 144, "with_terms": True},
    # Scores wider than the weights, grouped heads, padding and the normaliser.
    {"layout": "window", "block": 64, "dtype": "bfloat16", "as_attention": True},
]


@pytest.mark.parametrize("capability", sweep([90, 80, 86], quick=0), ids="sm_{}".format)
def test_every_kernel_fits_and_moves_whole_vectors(capability):
    source = f"""
        import json
        from tests.kernels.staged_ahead_of_time import compile_stages
        print(json.dumps([compile_stages({capability}, **call) for call in {CALLS!r}]))
    """
    for call, kernels in zip(CALLS, run_compiling(source), strict=True):
        assert {kernel["kernel"] for kernel in kernels} == PRODUCTS | {"softmax_forward", "softmax_backward"}
        for kernel in kernels:
            assert kernel["shared"] <= SHARED_MEMORY[capability], (call, kernel)
            assert kernel["stack"] == 0, (call, kernel)
            stores_lse = "as_attention" in call and kernel["kernel"] == "softmax_forward"
            assert kernel["stores"] == ["b32"] * stores_lse + ["v4.b32"], (call, kernel)
            assert "b16" not in kernel["loads"], (call, kernel)
            if kernel["kernel"] == "sparse_product":
                assert "cp.async.cg" in kernel["uses"], (call, kernel)
            if kernel["kernel"] in PRODUCTS and call["dtype"] != "float32":
                assert "mma" in kernel["uses"], (call, kernel)
