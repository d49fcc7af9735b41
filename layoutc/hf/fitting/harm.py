"""How much each window would harm each KV head.

One pass tells it for all of them. Every head attends through a blend of its pattern so far and dense attention, and
the loss is the divergence from the dense model's predictions. Its gradient at a head's output, times the error that a
window makes there, is that window's harm to first order. The blend matters: the dense model is at a minimum, where
all gradients vanish, and a fully windowed one has lost the chains of heads that recall needs.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from layoutc.hf.attention import attend_under
from layoutc.hf.fitting.samples import Sample, spread
from layoutc.hf.fitting.subject import Form, Subject
from layoutc.hf.layers import Layer
from layoutc.language.nodes import Pattern

# The repeat's mean loss beside the plain text's. It is more than the repeat's share of the tokens.
_WEIGHT_OF_RECALL = 0.3
# Logits are the largest tensors of a pass.
_PLAIN_POSITIONS, _RECALLED_POSITIONS = 384, 128


def harm_in(
    subject: Subject, sample: Sample, so_far: Pattern, choices: Sequence[Pattern], forms: Sequence[Form], gate: float
) -> np.ndarray:
    """[all layers' KV heads, choices]. The choices widen, and the last is dense, which does no harm.

    `gate` is dense attention's share of the blend. The result is scaled to one size, or passes at low gates,
    with their large losses, would outvote the others.
    """
    layers = [Layer(choice, 0, "auto") for choice in choices]
    plain, recalled = spread(sample.plain, _PLAIN_POSITIONS), spread(sample.recalled, _RECALLED_POSITIONS)
    positions = torch.cat([plain, recalled])
    wanted = subject.log_probabilities(sample.ids, positions, [layers[-1]] * len(forms))
    with torch.enable_grad():
        doses = [torch.zeros(form.kv_heads, len(choices) - 1, requires_grad=True) for form in forms]
        pairs = zip(subject.layers_under(so_far), doses, strict=True)
        got = subject.log_probabilities(sample.ids, positions, [partial(_blend, layers, gate, *pair) for pair in pairs])
        divergence = (wanted.exp() * (wanted - got).where(wanted.isfinite(), 0)).sum(-1)
        # A sum's size, where a mean's gradients would underflow in float16.
        loss = divergence[: len(plain)].sum() + _WEIGHT_OF_RECALL * len(plain) * divergence[len(plain) :].mean()
        harm = torch.cat(torch.autograd.grad(loss, doses)).double().numpy()
    if not (np.isfinite(harm).all() and wanted.exp().isfinite().all()):
        raise ValueError("the model's predictions or their gradients are not finite. Try it in float32 or bfloat16.")
    return np.pad(harm / (np.abs(harm[:, 0]).sum() or 1), ((0, 0), (0, 1)))


def _blend(
    layers: Sequence[Layer], gate: float, own: Layer, dose: Tensor, module: nn.Module, *arguments: Any, **options: Any
) -> tuple[Tensor, None]:
    """Adds `dose`, which is zero, of each window's error. Its gradient is then the harm."""
    sparse, dense = (attend_under(layer, module, *arguments, **options)[0] for layer in (own, layers[-1]))
    with torch.no_grad():
        errors = torch.stack([attend_under(each, module, *arguments, **options)[0] for each in layers[:-1]]).sub_(dense)
    by_head = dose.to(dense.device).repeat_interleave(dense.shape[2] // len(dose), 0).T
    dosed = (errors * by_head[:, None, None, :, None]).sum(0)
    return torch.lerp(sparse, dense, gate) + dosed.to(dense.dtype), None
