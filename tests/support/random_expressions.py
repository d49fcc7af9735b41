"""Seeded expressions in i, j, h and n: as the text of a `where`, or as the source of a mask function."""

import random

import torch


class Expressions:
    """Most are sums, bands and residues, as people write them. The rest have no structure."""

    def __init__(self, seed):
        self.rng = random.Random(seed)

    def fill(self, forms, depth):
        """In a form, T is a truth, N a number, Q and K are functions of one side, and C is a constant above 0."""
        makers = {
            "T": lambda: self.truth(depth - 1),
            "N": lambda: self.number(depth - 1),
            "Q": lambda: self.one_sided("i", depth - 1),
            "K": lambda: self.one_sided("j", depth - 1),
            "C": lambda: str(self.rng.choice([1, 2, 3, 4, 5, 7, 8, 16, 24, 64, 100])),
            "?": lambda: self.rng.choice(["<", "<=", ">", ">=", "==", "==", "!="]),
        }
        return "(" + "".join(makers[each]() if each in makers else each for each in self.rng.choice(forms)) + ")"

    TRUTHS = ("T and T", "T and T", "T or T", "T or T", "not T", "T if T else T", "T != T", "-C ? N ? C", "N")
    COMPARISONS = ("Q ? K", "K ? Q", "N ? C", "N ? 0", "N ? N", "Q ? C", "K ? C", "(Q - K) % C ? 1")
    NUMBERS = ("abs(N)", "min(N, N)", "max(N, C)", "N if T else N", "T + T", "N or C", "N and N", "N % (h + 2)")
    ARITHMETIC = ("Q - K", "K - Q", "Q + K", "N + N", "N - C", "-N", "N * C", "N * -C", "N // C", "N % C", "N // -C")
    ONE_SIDED = ("@ // C", "@ % C", "@ + C", "@ - C", "@ + h", "n - @", "@ * C", "@ % -C", "min(max(@, C), 40)")

    def truth(self, depth=3):
        return self.fill(self.TRUTHS if depth > 1 and self.rng.random() < 0.7 else self.COMPARISONS, depth)

    def number(self, depth):
        if depth < 0:
            return self.rng.choice(["(i - j)"] * 5 + ["(j - i)", "i", "j", "h", "(i % 9 * (j % 11))"])
        return self.fill(self.ARITHMETIC if self.rng.random() < 0.7 else self.NUMBERS, depth)

    def one_sided(self, position, depth):
        if depth < -1 or self.rng.random() < 0.3:
            return position
        return self.fill(self.ONE_SIDED, 0).replace("@", self.one_sided(position, depth - 1))


class TorchExpressions(Expressions):
    """With floats, bits and captured tensors, which cover so many tokens and heads."""

    TRUTHS = (
        *("T & T", "T & T", "T | T", "T | T", "~T", "T ^ T", "torch.where(T, T, T)", "torch.logical_or(T, N)"),
        *("flags[j] | T", "flags[i] & T", "blocks[h, i // 16, j // 16]", "blocks[0][i // 16][j // 16]"),
        *("N / C ? K", "(Q / C).floor() ? K", "weights[i] ? weights[j]", "N.abs().sqrt() ? 4.5"),
    )
    NUMBERS = (
        *("N.abs()", "torch.minimum(N, N)", "N.clamp(min=C)", "N.clamp(-C, 100)", "torch.where(T, N, N)", "N >> 2"),
        *("T.long() + T.int()", "torch.fmod(N, C)", "torch.div(N, C, rounding_mode='trunc')", "N & C", "Q ^ K"),
        *("ids[(i - j).abs()]", "ids[i - j]", "ids[h] + N", "(N * 0.25).long()", "N.sign()"),
    )
    ONE_SIDED = (
        *("@ // C", "@ % C", "@ + C", "@ - C", "@ + h", "@ * C", "@.clamp(C, 100)", "ids[@ % 50]"),
        *("ids[@.clamp(0, 60)]", "torch.bucketize(@, edges)", "(@ >= edges).sum()"),
    )

    def mask_mod(self, tokens, heads):
        generator = torch.Generator().manual_seed(self.rng.getrandbits(32))
        names = {
            "torch": torch,
            "ids": torch.randint(6, (tokens,), generator=generator, dtype=torch.int32),
            "flags": torch.rand(tokens, generator=generator) < 0.2,
            "weights": torch.randn(tokens, generator=generator),
            "blocks": torch.rand(heads, -(-tokens // 16), -(-tokens // 16), generator=generator) < 0.4,
            "edges": torch.tensor([5, 33, 34, 80]),
        }
        return eval(f"lambda b, h, i, j: {self.truth()}", names)
