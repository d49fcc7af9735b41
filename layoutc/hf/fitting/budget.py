"""What patterns cost in a `KVCache`, and how to spend a share of the dense cache on them."""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence

import numpy as np
import torch

from layoutc.generation.cache import KVCache
from layoutc.hf.fitting.subject import Form
from layoutc.hf.layers import Layer
from layoutc.language import constructors
from layoutc.language.narrowing import in_layer
from layoutc.language.nodes import Pattern
from layoutc.ops.checks import finite_number

SINKS = 4
# The narrowest window takes at most this much of the budget. A narrower one frees little more, and its harm is
# far from linear.
_SHARE_OF_THE_NARROWEST = 0.25


def checked_share(budget: object) -> float:
    if not 0 < (share := finite_number(budget, "budget")) <= 1:
        raise ValueError(f"budget is a share of the dense cache, above 0 and at most 1, such as 0.25; got {budget}")
    return share


def streaming(keys: int) -> Pattern:
    return constructors.window(last=keys) | constructors.columns(first=SINKS)


class Budget:
    """Sizes are those of real caches, in elements of one row."""

    def __init__(self, share: float, forms: Sequence[Form], tokens: int) -> None:
        self._forms, self._tokens = forms, tokens
        self._sizes: dict[tuple[Form, Pattern], int] = {}
        # A layer with a window of its own never needed all the tokens.
        self.dense = sum(
            min(self._size(form, constructors.full()), form.kv_heads * tokens * (form.head_dim + form.value_dim))
            for form in forms
        )
        # A KVCache has a spare slot, which must not keep a whole budget from buying dense attention.
        self.limit = self.size(constructors.full()) if share == 1 else math.floor(share * self.dense)
        if (least := self.size(streaming(1))) > self.limit:
            raise ValueError(
                f"a budget of {share:g} is too small for rows of {tokens} tokens: the smallest cache takes "
                f"{math.ceil(least / self.dense * 1000) / 1000:g} of the dense one. Raise the budget, or the length."
            )
        self._share = share

    def size(self, pattern: Pattern) -> int:
        return sum(self._size(form, in_layer(pattern, index)) for index, form in enumerate(self._forms))

    def _size(self, form: Form, pattern: Pattern) -> int:
        if (form, pattern) not in self._sizes:
            cache = KVCache(Layer(pattern, 0, "auto").within(form.reach), self._tokens)
            shapes = (form.heads, form.head_dim), (form.kv_heads, form.head_dim), (form.kv_heads, form.value_dim)
            q, k, v = (torch.zeros(1, heads, 1, dim, dtype=torch.float32, device="cpu") for heads, dim in shapes)
            with torch.autocast("cpu", enabled=False):
                cache.attend(q, k, v)
            self._sizes[form, pattern] = cache.nbytes // k.element_size()
        return self._sizes[form, pattern]

    def widest_window(self) -> int:
        """The most keys that every head can have at once."""
        return bisect.bisect(range(1, self._tokens + 1), self.limit, key=lambda keys: self.size(streaming(keys)))

    def choices(self) -> list[Pattern]:
        """Windows that double, from one that all heads can afford, and then dense attention."""
        keys = 1 << max(int(self._share * self._tokens * _SHARE_OF_THE_NARROWEST).bit_length() - 1, 0)
        while self.size(streaming(keys)) > self.limit:
            keys //= 2
        widths = [keys << step for step in range((self._tokens // 2 // keys).bit_length())]
        return [*map(streaming, widths), constructors.full()]

    def spend(self, choices: Sequence[Pattern], chosen: np.ndarray, harm: np.ndarray, part: float) -> np.ndarray:
        """Widens the KV heads' choices with a part of what is left. `harm` is [all layers' KV heads, choices]."""
        by_layer = [[self._size(form, choice) / form.kv_heads for choice in choices] for form in self._forms]
        sizes = np.repeat(by_layer, [form.kv_heads for form in self._forms], axis=0)
        left = self.limit - sizes[np.arange(len(sizes)), chosen].sum()
        return widened(chosen, harm, sizes, left, part)

    def pattern_of(self, choices: Sequence[Pattern], chosen: np.ndarray) -> Pattern:
        numbers = iter(chosen)
        return constructors.layers(
            constructors.heads(
                [
                    each
                    for _ in range(form.kv_heads)
                    for each in [choices[next(numbers)]] * (form.heads // form.kv_heads)
                ]
            )
            for form in self._forms
        )


def widened(chosen: np.ndarray, harm: np.ndarray, sizes: np.ndarray, room: float, part: float) -> np.ndarray:
    """Keeps taking the step to a later choice that saves the most harm for its size, among those that fit.

    It stops once `part` of the room is spent. Were it given only that part, it might waste it for want of a large step.
    """
    # More keys bring a head nearer to the dense model, whatever a noisy estimate says.
    harm = np.maximum.accumulate(harm[:, ::-1], axis=1)[:, ::-1]
    rows, chosen = np.arange(len(harm)), chosen.copy()
    kept = (1 - part) * room
    while part == 1 or room > kept:
        extra, saved = sizes - sizes[rows, chosen, None], harm[rows, chosen, None] - harm
        is_open = (np.arange(harm.shape[1]) > chosen[:, None]) & (extra <= room + 1e-6)
        if not is_open.any():
            break
        worth = np.divide(saved, extra, out=np.full_like(saved, np.inf), where=extra > 0)
        row, choice = np.unravel_index(np.where(is_open, worth, -1).argmax(), worth.shape)
        chosen[row], room = choice, room - extra[row, choice]
    return chosen
