"""The Hopper kernels against dense attention: on an sm_90 card, or under `gluon_interpreter`."""

import pytest
import torch

from targets import USUAL, Target

pytest.importorskip("triton")


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton is interpreted only without a GPU")
def test_ragged_lengths():
    target = Target("hopper", "cpu", torch.float16)
    target.check(*target.inputs(1, 2, 330, 64), USUAL)
