"""Every kernel compiles for each supported card, and fits its shared memory. Needs no GPU."""

import pytest

from compiler_process import run_compiling
from layoutc.schedule.settings import SHARED_MEMORY
from score_functions import FUNCTIONS
from sweeps import sweep

pytest.importorskip("triton")

LOOPS = {"attention_forward", "attention_backward_q", "attention_backward_kv"}
JOINS = {"combine_forward_splits", "combine_gradient_splits"}
CARDS = pytest.mark.parametrize("capability", sweep([80, 86, 90], quick=0), ids="sm_{}".format)
# In 16 bits sm_80 gets the kernels of sm_86, and has more room for them.
UNLIKE_CARDS = pytest.mark.parametrize("capability", sweep([86, 90], quick=0), ids="sm_{}".format)


def compile_calls(capability, calls, expected=LOOPS, **variables):
    """Reports for each call."""
    source = f"""
        import json
        from ahead_of_time import compile_call
        print(json.dumps([compile_call({capability}, **call) for call in {calls!r}]))
    """
    reports = run_compiling(source, **variables)
    for call, kernels in zip(calls, reports, strict=True):
        assert {kernel["kernel"] for kernel in kernels} >= expected
        for kernel in kernels:
            assert kernel["shared"] <= SHARED_MEMORY[capability], (call, kernel)
    return reports


def assert_sm_80_gets_the_kernels_of_sm_86(calls):
    """Such calls need compiling only for sm_86, which has the same instructions and less room."""
    source = f"""
        import json
        from ahead_of_time import kernels_of_call
        print(json.dumps([call for call in {calls!r} if kernels_of_call(80, **call) != kernels_of_call(86, **call)]))
    """
    assert run_compiling(source) == []


@CARDS
def test_the_tuned_head_sizes_use_tensor_cores_and_asynchronous_copies(capability):
    calls = [
        {"layout": layout, "dtype": "bfloat16", "head_dim": head_dim}
        for layout in ("window", "blocks")
        for head_dim in (64, 128)
    ]
    if capability == 80:
        assert_sm_80_gets_the_kernels_of_sm_86(calls)
        calls = calls[:1]
    wanted = {"wgmma", "cp.async.bulk"} if capability == 90 else {"mma.sync", "cp.async.cg"}
    for kernels in compile_calls(capability, calls):
        for kernel in kernels:
            assert wanted <= set(kernel["uses"]), kernel


@pytest.mark.parametrize("capability", sweep([90, 80, 86]), ids="sm_{}".format)
@pytest.mark.parametrize("size", sweep([80, 256]))
def test_every_feature_compiles_together(capability, size):
    features = {"layout": "passes", "kv_heads": 2, "padded": True, "scale": -1.0}
    for kernels in compile_calls(capability, [{"dtype": "float16", "head_dim": size, **features}]):
        assert {kernel["kernel"] for kernel in kernels} == LOOPS | JOINS


@UNLIKE_CARDS
def test_each_class_of_head_size_fits_in_16_bits(capability):
    compile_calls(
        capability, [{"layout": "window", "dtype": "float16", "head_dim": size} for size in (1, 24, 192, 512)]
    )


@CARDS
def test_each_class_of_head_size_fits_in_float32(capability):
    first, *others = ({"layout": "window", "dtype": "float32", "head_dim": size} for size in (64, 128, 512))
    compile_calls(capability, [first])
    # LLVM's optimiser is slow on these unrolled products, and shared memory is allotted before it runs.
    compile_calls(capability, others, DISABLE_LLVM_OPT="1")


@UNLIKE_CARDS
def test_inputs_whose_head_size_is_strided_compile(capability):
    compile_calls(capability, [{"layout": "window", "dtype": "float16", "head_dim": 128, "transposed": True}])


@UNLIKE_CARDS
def test_the_options_compile_and_fit(capability):
    options = ["softcap", "alibi", "dropout", "key bias", "learned"]
    calls = [
        {"layout": "fixed", "head_dim": 64, "features": [*options, "matrix", "matrix", "full bias"], "padded": True},
        {"layout": "window", "head_dim": 256, "features": [*options, "matrix", "starts"], "padded": True},
        {"layout": "causal", "head_dim": 128, "features": ["packed"], "kv_heads": 2},
        {"layout": "window", "head_dim": 64, "features": ["packed", "regions"]},
    ]
    for kernels in compile_calls(capability, [{"dtype": "bfloat16", **call} for call in calls])[1:]:
        assert "fit_items" in {kernel["kernel"] for kernel in kernels}


@pytest.mark.parametrize("name", sweep(list(FUNCTIONS), quick=0))
def test_each_score_function_compiles_and_fits(name):
    compile_calls(90, [{"layout": "window", "dtype": "float16", "head_dim": 64, "features": [name]}])


@UNLIKE_CARDS
def test_a_learnt_table_compiles_with_orders_in_float32_and_for_decoding(capability):
    calls = [
        {"layout": "strided", "dtype": "bfloat16", "head_dim": 128, "features": ["positions"]},
        {"layout": "window", "dtype": "float32", "head_dim": 32, "features": ["nested lookups", "softcap"]},
        {"layout": "causal", "dtype": "bfloat16", "head_dim": 128, "features": ["positions", "decoding"]},
    ]
    compile_calls(capability, calls, expected=set())


def test_a_cap_as_a_score_function_gets_the_kernels_of_the_option():
    source = """
        import json
        from ahead_of_time import kernels_of_call
        call = {"layout": "window", "dtype": "bfloat16", "head_dim": 128, "backend": "hopper"}
        calls = [kernels_of_call(90, features=[name], **call) for name in ("cap", "softcap")]
        print(json.dumps([[digest for digest, _ in kernels] for kernels in calls]))
    """
    function, option = run_compiling(source)
    assert function == option and len(option) == 3


@CARDS
def test_decoding_compiles_and_fits(capability):
    features = ["decoding", "starts", "softcap", "alibi", "dropout", "key bias"]
    calls = [
        {"layout": "causal", "dtype": "bfloat16", "head_dim": 128, "features": ["decoding"], "kv_heads": 1},
        {"layout": "passes", "dtype": "float16", "head_dim": 256, "features": features, "padded": True},
        {"layout": "causal", "dtype": "float32", "head_dim": 128, "features": ["decoding"]},
        {"layout": "blocks", "dtype": "bfloat16", "head_dim": 256, "features": ["decoding"], "padded": True},
        {"layout": "strided", "dtype": "bfloat16", "head_dim": 128, "features": ["decoding"], "padded": True},
    ]
    if capability == 80:
        assert_sm_80_gets_the_kernels_of_sm_86(calls[3:])
        calls = calls[:3]
    reports = compile_calls(capability, calls, expected={"attention_decode"})
    assert all("combine_decode_splits" in {kernel["kernel"] for kernel in kernels} for kernels in reports[:3])


@pytest.mark.parametrize("capability", sweep([80, 90], quick=0), ids="sm_{}".format)
def test_float32_compiles_beside_narrower_masks_and_terms(capability):
    call = {"layout": "window", "dtype": "float32", "head_dim": 32, "padded": True}
    features = [["matrix"], ["key bias", "dropout", "alibi"], ["decoding"]]
    compile_calls(capability, [call | {"features": each} for each in features], expected=set())
