"""`lc.attention` passes on the estimator's warnings."""

import warnings

import pytest
import torch

import layoutc as lc
from targets import TORCH_CPU, TRITON_CUDA, only_on


@only_on(TORCH_CPU, TRITON_CUDA)
def test_a_staged_call_that_needs_more_memory_than_dense_warns_once_at_the_caller_s_line(target):
    q, pattern = torch.zeros(1, 4, 4099, 16, device=target.device, dtype=target.dtype), lc.window(last=2001)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            lc.attention(q, q, q, pattern, backend="staged")
    assert [warning.filename for warning in caught if warning.category is lc.SparseMemoryWarning] == [__file__]


@only_on(TORCH_CPU, TRITON_CUDA)
def test_a_pattern_that_touches_every_tile_warns_of_its_speed(target):
    # At other lengths a GPU draws the keys itself, and visits no tiles.
    shape = (4, 16, 4096, 64) if target.device == "cuda" else (1, 1, 4000, 64)
    q = torch.zeros(shape, device=target.device, dtype=target.dtype)
    with pytest.warns(lc.SparseSpeedWarning):
        lc.attention(q, q, q, lc.random(20, seed=7))


@only_on(TORCH_CPU, TRITON_CUDA)
@pytest.mark.filterwarnings("error")
def test_the_default_path_on_an_ordinary_pattern_is_silent(target):
    q = torch.zeros(1, 4, 8192, 64, device=target.device, dtype=target.dtype, requires_grad=True)
    assert lc.attention(q, q, q, lc.load("streaming")).shape == q.shape
