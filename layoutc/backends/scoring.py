"""A call's soft cap, `score_mod` and ALiBi, as the one function that every backend runs."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from layoutc.backends.call import Call
from layoutc.expression.scoring import Request, Scoring, scoring_for


def scoring_of(call: Call, **wishes: Any) -> Scoring | None:
    """None if the call has none of them. `wishes` are the further fields of a `Request`."""
    given, slopes = call.given, call.given.alibi_slopes
    if given.score_mod is None and given.softcap is None and slopes is None:
        return None
    scoring = scoring_for(
        Request(
            None if given.score_mod is None else given.score_mod.text,
            given.softcap,
            0 if slopes is None else min(len(slopes), 2),
            **wishes,
        )
    )
    # Only a graph that was traced with other tensors can fail these.
    for tensor, form in zip(given.captured, scoring.tensors, strict=False):
        if (tensor.shape, str(tensor.dtype)) != (form.shape, f"torch.{form.dtype}"):
            raise ValueError(
                f"layoutc traced score_mod for a {form.dtype} tensor of shape {list(form.shape)}, "
                f"but this call has {tensor.dtype} and {list(tensor.shape)}"
            )
    if any(
        total is not None and not form.is_learnt
        for total, form in zip(call.captured_gradients, scoring.tensors, strict=False)
    ):
        raise ValueError("layoutc traced score_mod while one of its tensors needed no gradient, but now it does")
    return scoring


def document_starts(cu_seqlens: Tensor, tokens: Tensor) -> Tensor:
    """Where the document of each token begins."""
    return cu_seqlens[torch.searchsorted(cu_seqlens, tokens.contiguous(), right=True).sub_(1).clamp_(min=0)]
