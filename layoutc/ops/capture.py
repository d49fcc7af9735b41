"""Which traced calls must stay out of a CUDA graph. Importing this imports Dynamo."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from layoutc import registry
from layoutc.backends.availability import runs_kernels
from layoutc.backends.call import Arguments
from layoutc.backends.prepare import obstacle_to_sequences
from layoutc.language.drawing import drawn_on_device
from layoutc.language.nodes import Pattern
from layoutc.schedule.policy import MOST_DECODING_QUERIES


def needs_the_host(given: Arguments) -> bool:
    """Whether a call may read a tensor's values on the host, or plan there each time. It adds no guard on a size."""
    queries, keys, offset = given.q.shape[2], given.k.shape[2], given.q_offset_tensor
    if given.cu_seqlens is not None and given.max_seqlen is None:
        return True
    if offset is not None and (
        offset.is_cpu
        or not statically_known_true(queries <= keys)
        or _is_for_one_length(given.digest, given.starts is not None)
    ):
        return True
    if not _is_plain_torch(given.backend, given.q.device, given.q.dtype):
        return False
    may_decode = not (statically_known_true(queries > MOST_DECODING_QUERIES) or statically_known_true(queries >= keys))
    return may_decode or any(each is not None for each in (offset, given.cu_seqlens, given.starts, *given.inputs))


@torch.compiler.assume_constant_result
def _is_for_one_length(digest: str, draws_on_device: bool) -> bool:
    source: Any = registry.lookup(digest)
    if draws_on_device and isinstance(source, Pattern):
        source = drawn_on_device(source)
    return obstacle_to_sequences(source) is not None


@torch.compiler.assume_constant_result
def _is_plain_torch(backend: str, device: torch.device, dtype: torch.dtype) -> bool:
    return not runs_kernels(backend, device, dtype)
