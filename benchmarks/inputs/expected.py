"""What each mask should give, from predicates that follow docs/language.md and share no code with layoutc."""

from __future__ import annotations

import itertools
from functools import cache, partial

import torch
from torch import Tensor

from benchmarks.inputs.sides import Judge
from layoutc.bench.masks import Index, MaskMod
from layoutc.bench.reference import Inputs, Reference, dense_head


def judge(inputs: Inputs, allowed: MaskMod) -> Judge:
    """The reference is worked out at the first check, and serves all later ones."""
    kind = Reference if inputs.q.shape[1] == inputs.k.shape[1] else _LastGroup
    reference = cache(partial(kind, inputs, allowed))
    return lambda results: reference().check(results)


class _LastGroup(Reference):
    """The last head, and the dK and dV that its group adds up to. Each further group would take seconds."""

    def _dense(self, inputs: Inputs, allowed: MaskMod, dtype: torch.dtype) -> list[Tensor]:
        q, k, v, grad_out = (tensor.detach()[-1] for tensor in inputs)
        dk, dv = torch.zeros_like(k[-1], dtype=dtype), torch.zeros_like(v[-1], dtype=dtype)
        for head in range(len(q) - len(q) // len(k), len(q)):
            in_head = partial(allowed, len(inputs.q) - 1, head)
            out, dq, its_dk, its_dv = dense_head([q[head], k[-1], v[-1], grad_out[head]], in_head, dtype)
            dk += its_dk
            dv += its_dv
        return [tensor[None] for tensor in (out, dq, dk, dv)]

    def _sampled(self, result: Tensor) -> Tensor:
        return result.detach()[-1, -1:]


def causal(b: Index, h: Index, i: Tensor, j: Tensor) -> Tensor:
    return j <= i


def selected(top: Tensor, queries: int, keys: int, heads: int) -> MaskMod:
    """Causal. It takes `i` as a column and `j` as a row of all keys, as the reference gives them."""

    def allowed(b: Index, h: Index, i: Tensor, j: Tensor) -> Tensor:
        listed = top[b, h * top.shape[1] // heads][i[:, 0] // queries].long()
        # Column 0 takes the entries of -1.
        is_listed = torch.zeros(len(listed), j.shape[1] // keys + 2, dtype=torch.bool, device=top.device)
        return is_listed.scatter_(1, listed + 1, True)[:, j[0] // keys + 1] & (j <= i)

    return allowed


def window_and_global(radius: int, flags: Tensor) -> MaskMod:
    return lambda b, h, i, j: ((i - j).abs() <= radius) | flags[b][i] | flags[b][j]


def same_group(ids: Tensor) -> MaskMod:
    return lambda b, h, i, j: ids[b][i] == ids[b][j]


def bigbird(tokens: int, device: torch.device) -> MaskMod:
    """The pattern of suite/bigbird.yaml, whose draws depend on the length."""
    blocks = -(-tokens // 64)

    @cache
    def drawn(head: int) -> Tensor:
        rows = [_drawn_keys(head, row, blocks, min(3, blocks)) for row in range(blocks)]
        return torch.tensor([[column in row for column in range(blocks)] for row in rows], device=device)

    def allowed(b: Index, h: Index, i: Tensor, j: Tensor) -> Tensor:
        row, column = i // 64, j // 64
        return ((row - column).abs() <= 1) | (row < 2) | (column < 2) | drawn(h)[row, column]

    return allowed


def _drawn_keys(head: int, row: int, candidates: int, count: int) -> set[int]:
    """With seed 0."""
    is_inverted = 2 * count > candidates
    stream = (_mix(_mix(_mix(_mix(0) ^ head) ^ row) ^ nth) % candidates for nth in itertools.count())
    drawn: set[int] = set()
    while len(drawn) < (candidates - count if is_inverted else count):
        drawn.add(next(stream))
    return set(range(candidates)) - drawn if is_inverted else drawn


def _mix(state: int) -> int:
    state = (state + 0x9E3779B97F4A7C15) % 2**64
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ state >> shift) * multiplier % 2**64
    return state ^ state >> 31
