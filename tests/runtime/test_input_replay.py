"""Which calls with inputs share a recording."""

import numpy as np
import pytest
import torch

import reference
import with_inputs
from input_kinds import DRAWS, KINDS, LONGFORMER, call_of, flags
from layoutc.backends import dispatch
from random_specs import to_pattern
from sweeps import sweep
from targets import (
    HOPPER_CUDA,
    TORCH_CPU,
    TRITON_CUDA,
    TRITON_INTERPRETED,
    only_on,
)

pytestmark = pytest.mark.usefixtures("poisoned_memory")


@only_on(TORCH_CPU, TRITON_INTERPRETED, TRITON_CUDA, HOPPER_CUDA)
@pytest.mark.parametrize("kind", sweep(KINDS, 1))
def test_new_data_compiles_nothing_and_is_followed_by_a_replay(target, kind, cache_folder, monkeypatch):
    spec, inputs, q, k, v = call_of(target, kind, dtype=torch.float16)
    pattern, tensors = to_pattern(spec), with_inputs.tensors_of(inputs, q.device)

    def run():
        return reference.differentiate(lambda *qkv: target.attention(*qkv, pattern, inputs=tensors), q, k, v, q)

    run(), run()
    files = sorted(cache_folder.rglob("*"))
    inputs = {name: np.roll(array, 1, axis=min(array.ndim - 1, 2)) for name, array in inputs.items()}
    tensors = with_inputs.tensors_of(inputs, q.device)
    for launcher in ("fused_forward", "fused_backward"):
        monkeypatch.setattr(dispatch, launcher, lambda *_: pytest.fail("the launcher ran"))
    reference.assert_accurate(run(), q, k, v, with_inputs.mask_of(spec, inputs, q, k), q)
    assert sorted(cache_folder.rglob("*")) == files


@only_on(TRITON_INTERPRETED, TRITON_CUDA, HOPPER_CUDA)
@pytest.mark.parametrize("kind", sweep([*KINDS, "draws", "packed draws", "a chunk"], 1))
def test_a_recording_serves_nearby_lengths(target, kind, cache_folder, monkeypatch):
    def check(tokens):
        if kind == "a chunk":
            spec, qkv = {"causal": True, "pattern": LONGFORMER}, target.inputs(1, 1, 33 + tokens % 4, 16, keys=tokens)
            return with_inputs.check(target, spec, flags(1, tokens), *qkv, q_offset=tokens - 60)
        if "draws" not in kind:
            return with_inputs.check(target, *call_of(target, kind, tokens))
        q, k, v = target.inputs(1, 2, tokens, 16)
        bounds = [0, *range(20, 35 + tokens % 2), tokens] if kind == "packed draws" else [0, tokens]
        mask = with_inputs.mask_of_sequences(DRAWS["blocks"], {}, q, k, with_inputs.documents(bounds))
        packing = {"cu_seqlens": torch.tensor(bounds, device=q.device), "max_seqlen": 64} if len(bounds) > 2 else {}
        return with_inputs.check(target, DRAWS["blocks"], {}, q, k, v, mask, **packing)

    check(65), check(67)
    for launcher in ("fused_forward", "fused_backward"):
        monkeypatch.setattr(dispatch, launcher, lambda *_: pytest.fail("the launcher ran"))
    check(71)


@pytest.mark.long
@only_on(TRITON_INTERPRETED, TRITON_CUDA)
def test_inputs_whose_rows_are_aligned_differently_share_no_recording(target, cache_folder, monkeypatch):
    for tokens in (73, 75):
        with_inputs.check(target, *call_of(target, "groups", tokens))
    monkeypatch.setattr(dispatch, "fused_forward", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        with_inputs.check(target, *call_of(target, "groups", 80))
