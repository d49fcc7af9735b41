"""The backend and device pairs that the attention tests run on."""

import importlib.util
from dataclasses import dataclass

import pytest
import torch

import layoutc as lc
import oracle
import reference
from random_specs import to_pattern

# Has full and partial tiles from 65 tokens on, and no symmetry. Tests share it, and so share compiled kernels.
USUAL = {"any": [{"chunks": {"size": 64}}, {"window": {"before": 20, "after": 3}}, {"columns": {"first": 3}}]}


@dataclass(frozen=True)
class Target:
    """`dtype` serves the tests that are not about dtypes. Compiled kernels use float16, which builds sooner."""

    backend: str
    device: str
    dtype: torch.dtype = torch.float32

    @property
    def is_interpreted(self):
        return self.backend != "torch" and self.device == "cpu"

    @property
    def tokens(self):
        """A ragged length of several tiles. The interpreter takes a twentieth of a second for each pair of tiles."""
        return 70 if self.is_interpreted else 200

    def inputs(self, *shape, dtype=None, **sizes):
        return reference.random_inputs(*shape, dtype=dtype or self.dtype, device=self.device, **sizes)

    def attention(self, q, k, v, pattern, **options):
        return lc.attention(q, k, v, pattern, backend=self.backend, **options)

    def check(self, q, k, v, spec, *, layout=None, **options):
        """Runs `spec`, or a `layout` of it, and holds the results to dense attention under the oracle's mask."""
        q_offset = options.get("q_offset", None if layout is None else layout.q_offset)
        mask = oracle.allowed(
            spec,
            q.shape[-2],
            k.shape[-2],
            heads=q.shape[1] if q.ndim == 4 else 1,
            q_offset=None if q_offset is None else int(q_offset),
            layer=options.get("layer"),
        )
        return reference.check_attention(q, k, v, layout or to_pattern(spec), mask, backend=self.backend, **options)


_can_interpret = not torch.cuda.is_available() and importlib.util.find_spec("triton") is not None
_has_hopper = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
_INTERPRETED = pytest.mark.skipif(not _can_interpret, reason="needs Triton, and no GPU")

TORCH_CPU = pytest.param(Target("torch", "cpu"), id="torch-cpu")
TRITON_INTERPRETED = pytest.param(Target("triton", "cpu"), id="triton-interpreted", marks=_INTERPRETED)
TORCH_CUDA = pytest.param(Target("torch", "cuda"), id="torch-cuda", marks=pytest.mark.gpu)
TRITON_CUDA = pytest.param(Target("triton", "cuda", torch.float16), id="triton-cuda", marks=pytest.mark.gpu)
HOPPER_CUDA = pytest.param(
    Target("hopper", "cuda", torch.float16),
    id="hopper-cuda",
    marks=[pytest.mark.gpu, pytest.mark.skipif(not _has_hopper, reason="needs an sm_90 card")],
)
# Too slow to be among TARGETS.
HOPPER_INTERPRETED = pytest.param(Target("hopper", "cpu", torch.float16), id="hopper-interpreted", marks=_INTERPRETED)
TARGETS = [TORCH_CPU, TRITON_INTERPRETED, TORCH_CUDA, TRITON_CUDA, HOPPER_CUDA]
# For tests that take an interpreter seconds.
QUICK_OR_LONG = [
    pytest.param(*each.values, id=each.id, marks=[*each.marks, *[pytest.mark.long] * each.values[0].is_interpreted])
    for each in (*TARGETS, HOPPER_INTERPRETED)
]


def only_on(*targets):
    """Narrows the `target` fixture for one test."""
    return pytest.mark.parametrize("target", targets, indirect=True)
