"""Score functions for the tests. Each is made from its tensors, and works on single pairs and on vectors of them."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F

import reference

HEADS = 2
# No test has more tokens.
TOKENS = 1100


class Function(NamedTuple):
    make: object
    # A float tensor is learnt. Any other is given by its values.
    tensors: tuple = ()

    def options(self, device, dtype=torch.float32):
        """For `reference.check_attention`."""

        def made(nth, form):
            if isinstance(form, torch.Tensor):
                return form.to(device)
            return reference.random_like(torch.empty(form, dtype=dtype, device=device), seed=10 + nth).requires_grad_()

        return {"make_score_mod": self.make, "captured": [made(*each) for each in enumerate(self.tensors)]}


def _whole(most, *shape, dtype=torch.int64):
    return torch.randint(most, shape, generator=torch.Generator().manual_seed(5)).to(dtype)


def _buckets(table):
    """Logarithmic ones, whose edges lie exactly on powers of two."""

    def score_mod(score, b, h, i, j):
        distance = (i - j).abs()
        far = 4 + (torch.log(distance.clamp(min=1).float() / 4) / math.log(64) * 6).long()
        return score + table[torch.where(distance < 4, distance, far.clamp(max=9)) + 10 * (j > i), h]

    return score_mod


def _divisions(score, b, h, i, j):
    d, divisor = i - j, 2 * h - 3 - j % 4 * 2
    whole = d // 7 + d % 5 + torch.div(d, divisor, rounding_mode="trunc") % 3 + d // divisor % 4 + torch.fmod(d, 6)
    bits = (d >> 2) % 3 + ((i ^ j) & 3) + (1 << j % 3) + 2 ** (i % 3) + (i * j * i * 4099) % 5 + d.sign()
    return score + (whole + bits) % 9 / 4


def _roundings(score, b, h, i, j):
    x = (i - j) / 4
    return score + (x.round() + x.trunc() + x.ceil() + x % 1.5 + x // 0.75 + ((i - j).double() * 0.1).floor()) % 3


def _smooth(score, b, h, i, j, activation=F.softplus, other=F.relu):
    positive = activation(score) + other(score) + 0.5
    return F.gelu(score) + torch.sigmoid(score) * positive.log() - positive**-0.7 + positive.rsqrt() + score.sin() ** 2


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.tanh()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def _in_place(table):
    def score_mod(score, b, h, i, j):
        term = table[h, j]
        term *= 0.5
        score += term
        return score

    return score_mod


FUNCTIONS = {
    # It tells every argument from the others, and a position from a distance.
    "positions": Function(
        lambda by_query, by_key, table: (
            lambda s, b, h, i, j: s * (1 + by_query[b, i] / 4) + by_key[h, j] + table[h, (i - j).clamp(-40, 9) + 40]
        ),
        ((3, TOKENS), (HEADS, TOKENS), (HEADS, 50)),
    ),
    "negative indices": Function(lambda table: lambda s, b, h, i, j: s + table[h, i - j], ((HEADS, 2 * TOKENS),)),
    "nested lookups": Function(
        lambda table, kinds, ids: lambda s, b, h, i, j: s + table[h, kinds[b, ids[i], ids[j]].long()],
        ((HEADS, 5), _whole(5, 3, 7, 7, dtype=torch.uint8), _whole(7, TOKENS, dtype=torch.int32)),
    ),
    "cap": Function(lambda: lambda s, b, h, i, j: 2 * torch.tanh(s / 2)),
    "learnt numbers": Function(
        lambda warmth, slopes: lambda s, b, h, i, j: s / warmth.exp() - slopes[h].abs() * (i - j).abs() / 64,
        ((), (HEADS,)),
    ),
    "buckets": Function(_buckets, ((20, HEADS),)),
    "rows": Function(
        lambda left, right: lambda s, b, h, i, j: s + (left[b, i] * right[j]).sum(-1) / 2,
        ((3, TOKENS, 3), (TOKENS, 3)),
    ),
    "rows by distance": Function(
        lambda table: lambda s, b, h, i, j: s * table[i - j, 1:].sum(-1).cos() + table[i - j].square().sum(-1) / 4,
        ((2 * TOKENS, 4),),
    ),
    "views": Function(
        lambda table: lambda s, b, h, i, j: s + table[1:, 3::2].T[j % 4 - 2, h] * table.float()[0][i % 11],
        ((HEADS + 1, 11),),
    ),
    "flags": Function(
        lambda flags: lambda s, b, h, i, j: torch.where(flags[j] & (i != j), -math.inf, s.clamp(-1, 1.5)),
        (_whole(2, TOKENS, dtype=torch.bool),),
    ),
    "divisions": Function(lambda: _divisions),
    "roundings": Function(lambda: _roundings),
    "smooth": Function(lambda: _smooth),
    "own derivative": Function(lambda: lambda s, b, h, i, j: _StraightThrough.apply(s) + s.detach().relu()),
    "in place": Function(_in_place, ((HEADS, TOKENS),)),
    "no score": Function(lambda: lambda s, b, h, i, j: 2.0 ** (-(h + 1) / 2) * (j % 3)),
    "edges": Function(
        lambda table, edges: lambda s, b, h, i, j: s + table[torch.bucketize(i - j, edges)],
        ((4,), torch.tensor([-2, 0, 9])),
    ),
}
POSITIONS = FUNCTIONS["positions"]
