"""Training on packed documents follows the loss curve of dense attention on a padded batch."""

import functools
import itertools

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, pad, scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

import oracle
import reference
from layoutc.nn import SparseSelfAttention
from random_specs import to_pattern
from targets import TORCH_CPU, TRITON_CUDA, only_on

SPEC = {"all": ["causal", {"any": [{"window": {"last": 24}}, {"columns": {"first": 2}}]}]}
LETTERS, WIDTH, HEADS, LAYERS = 16, 32, 2, 2
STEPS, TOKENS, DOCUMENTS, LONGEST = 60, 192, 5, 128
DROPOUT = 0.3
IGNORED = -100

# Runs that drop the same weights differ by float32 rounding, which training carries from step to step.
ROUNDING = 1e-4


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.letters, self.positions = nn.Embedding(LETTERS, WIDTH), nn.Embedding(LONGEST, WIDTH)
        self.into = nn.ModuleList(nn.Linear(WIDTH, 3 * WIDTH, bias=False) for _ in range(LAYERS))
        self.out_of = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, LETTERS)

    def forward(self, letters, positions, attend):
        x = self.letters(letters) + 0.1 * self.positions(positions)
        for into, out_of in zip(self.into, self.out_of, strict=True):
            q, k, v = into(self.norm(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
            x = x + out_of(attend(q, k, v).transpose(1, 2).flatten(2))
        return self.head(self.norm(x))


def batches():
    """Each document is written in two letters of its own, which only attention within it can find out."""
    generator = torch.Generator().manual_seed(0)
    while True:
        cuts = (torch.randperm(TOKENS - 1, generator=generator)[: DOCUMENTS - 1] + 1).sort().values
        lengths = torch.tensor([0, *cuts, TOKENS]).diff().tolist()
        alphabets = torch.randint(LETTERS, (DOCUMENTS, 2), generator=generator)
        if max(lengths) <= LONGEST:
            picks = (torch.randint(2, (length + 1,), generator=generator) for length in lengths)
            yield [alphabet[pick] for alphabet, pick in zip(alphabets, picks, strict=True)]


def loss_curve(loss_of, device, first_seed=0):
    """Each call of attention starts from a seed of its own, so another run can recover what it dropped."""
    torch.manual_seed(0)
    model, seeds, losses = Model().to(device), itertools.count(first_seed), []
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for documents in itertools.islice(batches(), STEPS):
        loss = loss_of(model, [document.to(device) for document in documents], seeds)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses)


def packed_curve(target, dropout, fault=None):
    module = SparseSelfAttention(to_pattern(SPEC), dropout=dropout, backend=target.backend)

    def loss_of(model, documents, seeds):
        positions = torch.cat([torch.arange(len(each) - 1, device=target.device) for each in documents])
        cu_seqlens = pad((positions == 0).nonzero()[:, 0], (0, 1), value=TOKENS)

        def attend(*qkv):
            torch.manual_seed(next(seeds))
            if fault == "leak":
                return module(*qkv)
            out = module(*qkv, cu_seqlens=cu_seqlens, max_seqlen=LONGEST)
            if fault == "another mask in the backward pass":
                other = module(*qkv, cu_seqlens=cu_seqlens, max_seqlen=LONGEST)
                return out.detach() + (other - other.detach())
            return out

        logits = model(torch.cat([each[:-1] for each in documents])[None], positions[None], attend)
        return cross_entropy(logits[0], torch.cat([each[1:] for each in documents]))

    return loss_curve(loss_of, target.device)


@functools.cache
def padded_curve(device, dropout, own_seed=None):
    """With `own_seed`, torch draws the dropout. Otherwise it drops what the packed run drops."""
    allowed = torch.tensor(oracle.allowed(SPEC, LONGEST), device=device)

    def loss_of(model, documents, seeds):
        lengths = [len(each) - 1 for each in documents]
        longest = max(lengths)
        # The pattern is causal, so no real token sees the padding on its right.
        mask = allowed[:, :longest, :longest]

        def attend(q, k, v):
            if own_seed is not None or not dropout:
                torch.manual_seed(next(seeds))
                return scaled_dot_product_attention(q, k, v, mask, dropout)
            packed = q.new_empty(1, HEADS, TOKENS, 1)
            packed_kept = reference.recover_dropout(packed, packed, dropout, next(seeds))[0]
            kept = q.new_zeros(DOCUMENTS, HEADS, longest, longest)
            for row, (begin, end) in enumerate(itertools.pairwise([0, *itertools.accumulate(lengths)])):
                kept[row, :, : end - begin, : end - begin] = packed_kept[:, begin:end, begin:end]
            return reference.dense_attention(q, k, v, mask, q.shape[3] ** -0.5, kept=kept / (1 - dropout))[0]

        letters = pad_sequence([each[:-1] for each in documents], batch_first=True)
        targets = pad_sequence([each[1:] for each in documents], batch_first=True, padding_value=IGNORED)
        logits = model(letters, torch.arange(longest, device=device), attend)
        return cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=IGNORED)

    return loss_curve(loss_of, device, own_seed or 0)


def largest_gap(curve, other):
    return (curve - other).abs().max().item()


@pytest.mark.long
@only_on(TORCH_CPU, TRITON_CUDA)
@pytest.mark.parametrize("dropout", [DROPOUT, 0.0])
def test_every_step_has_the_loss_of_the_padded_run_that_drops_the_same_weights(target, dropout):
    packed, padded = packed_curve(target, dropout), padded_curve(target.device, dropout)
    print(f"loss {padded[0]:.3f} to {padded[-10:].mean():.3f}, largest gap {largest_gap(packed, padded):.1e}")
    assert padded[-10:].mean() < padded[0] / 2
    assert largest_gap(packed, padded) < ROUNDING


@pytest.mark.long
@only_on(TORCH_CPU, TRITON_CUDA)
def test_with_torch_s_own_dropout_the_gap_is_that_between_two_of_its_seeds(target):
    padded = torch.stack([padded_curve(target.device, DROPOUT, own_seed) for own_seed in (1000, 2000, 3000)])
    gap, noise = ((curves - padded).abs().mean() for curves in (packed_curve(target, DROPOUT), padded.roll(1, 0)))
    print(f"mean gap {gap:.4f}, and {noise:.4f} between two seeds")
    assert gap < 2 * noise


@pytest.mark.long
@only_on(TORCH_CPU)
@pytest.mark.parametrize(("fault", "dropout"), [("leak", 0.0), ("another mask in the backward pass", DROPOUT)])
def test_a_fault_leaves_the_curve(target, fault, dropout):
    gap = largest_gap(packed_curve(target, dropout, fault), padded_curve(target.device, dropout))
    print(f"largest gap {gap:.1e}")
    assert gap > 10 * ROUNDING
