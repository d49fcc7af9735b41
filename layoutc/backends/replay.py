"""Repeats a launcher's work on new tensors without running the launcher, which takes most of a call's host time.

All that a launcher decides follows from the call's *signature*: its layout, its numbers, and each tensor's form. When
a signature comes a second time, the run is recorded. For that, a launcher must make every tensor through `Target.make`
and launch through `Target.launch`.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TypeVar, cast

from torch import Tensor

from layoutc.backends import signatures
from layoutc.backends.call import Call, is_exact_float32
from layoutc.backends.launching import on_device
from layoutc.backends.recording import Recorder, Replay
from layoutc.backends.target import Target, target_of

Results = TypeVar("Results", bound=tuple[Tensor, ...])

_MOST_SIGNATURES = 64


def run(launcher: Callable[..., Results], call: Call, *tensors: Tensor | None, target: Target | None) -> Results:
    """`launcher(call, *tensors, target)`. A target that the caller brings sees every launch, so nothing is replayed."""
    device = call.q.device
    if target is None and not Replay.would_hide_launches():
        slots, numbers = _parts(call)
        slots += tensors
        inputs = [tensor for tensor in slots if tensor is not None]
        signature = (launcher, *numbers, *[None if x is None else signatures.form_of(x) for x in slots])
        known = call.layout.derived("replays", _Replays).by_signature
        if (replay := known.get(signature)) is not None:
            results = cast(Results, replay.run(*inputs))
        # A tensor that is given twice would have two names.
        elif signature in known and len(set(map(id, inputs))) == len(inputs):
            with on_device(device):
                recorder = Recorder(inputs, target_of(device))
                results = launcher(call, *tensors, recorder.target)
            replay = known[signature] = recorder.finish(results)
        else:
            if len(known) >= _MOST_SIGNATURES:
                known.clear()
            known[signature] = None
        if replay is not None:
            signatures.report(signatures.Run(replay, inputs, results))
            return results
    with on_device(device):
        return launcher(call, *tensors, target or target_of(device))


def _parts(call: Call) -> tuple[list[Tensor | None], list[Hashable]]:
    """Every tensor of a call, and all else that tells it from another on the same layout."""
    tensors = [call.q, call.k, call.v, call.key_padding_mask]
    numbers: list[Hashable] = [call.backend, call.scale, is_exact_float32(call.q)]
    if (scoring := call.scoring) is not None:
        dropout = scoring.dropout
        tensors += (scoring.alibi_slopes, *scoring.bias, *scoring.bias_gradients)
        tensors += () if dropout is None else (dropout.query_words, dropout.key_words)
        numbers += ("scoring", scoring.softcap, len(scoring.bias), dropout and dropout.probability)
    if (sequences := call.sequences) is not None:
        offset = sequences.q_offset
        tensors += (sequences.cu_seqlens, sequences.starts, offset if isinstance(offset, Tensor) else None)
        numbers += ("sequences", sequences.longest, None if isinstance(offset, Tensor) else offset)
    return tensors, numbers


class _Replays:
    """One layout's. None marks a signature that has come once."""

    nbytes = 0

    def __init__(self) -> None:
        self.by_signature: dict[Hashable, Replay | None] = {}
