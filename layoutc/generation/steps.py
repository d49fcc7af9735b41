"""Joins the two replays of a `KVCache`'s step, so that the next like it needs one key and no checks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from layoutc.backends.call import Arguments, split
from layoutc.ops.checks import is_autocast
from layoutc.runtime import replay

if TYPE_CHECKING:
    from layoutc.runtime.recording import Replay


def key_of_step(q: Tensor, k: Tensor, v: Tensor, numbers: tuple[object, ...]) -> replay.Key | None:
    """Of the unchecked arguments of a call without other tensors. None if they need a gradient or a conversion."""
    if (key := replay.key_of((*map(type, numbers), numbers), (q, k, v))) is None or is_autocast(q):
        return None
    return None if torch.is_grad_enabled() and torch._C._any_requires_grad(q, k, v) else key


class Step(NamedTuple):
    """`stored` are the tensors that follow q in the call on the pool."""

    key: replay.Key
    append: Replay
    attend: Replay
    stored: Sequence[Tensor]

    def serves(self, key: replay.Key | None) -> bool:
        return key == self.key and not self.attend.would_hide_launches()


def replay_of(on_pool: Arguments) -> tuple[Replay | None, Sequence[Tensor]]:
    """Of unchecked arguments, and the tensors that it takes. The checks change the form of slopes and of a function."""
    if on_pool.alibi_slopes is not None or on_pool.score_mod is not None:
        return None, ()
    signature, tensors = split(on_pool)
    return replay.find(replay.key_of(signature, tensors)), tensors
