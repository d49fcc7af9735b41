"""A score function's tensors have no values while it is traced, so indexing one only notes which elements are meant."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from layoutc.expression.program import Builder


class ScoreBuilder(Builder):
    def __init__(self) -> None:
        super().__init__()
        # What was read of learnt tensors. Autograd takes each for a leaf.
        self.leaves: list[Tensor] = []
        # The operations that are being traced through their definitions.
        self.opened: list[Any] = []


@dataclass(frozen=True)
class View:
    """Of tensor number `slot`. Each axis is a range along one of the tensor's, or along None if it is new."""

    slot: int
    whole: tuple[int, ...]
    axes: tuple[tuple[int | None, range], ...]
    # The tensor's other axes, each with its index.
    chosen: tuple[tuple[int | None, int], ...] = ()

    @classmethod
    def of(cls, slot: int, shape: Sequence[int]) -> View:
        return cls(slot, tuple(shape), tuple(enumerate(map(range, shape))))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(entries) for _, entries in self.axes)

    @property
    def ndim(self) -> int:
        return len(self.axes)

    def __getitem__(self, index: tuple[Any, ...]) -> View:
        if sum(each is not None for each in index) > self.ndim:
            raise IndexError(f"too many indices for a tensor of shape {list(self.shape)}")
        remaining, axes, chosen = iter(self.axes), [], list(self.chosen)
        for each in index:
            axis, entries = (None, range(1)) if each is None else next(remaining)
            if each is None or isinstance(each, slice):
                axes.append((axis, entries[each or slice(None)]))
            else:
                chosen.append((axis, entries[operator.index(each)]))
        return replace(self, axes=(*axes, *remaining), chosen=tuple(chosen))

    def permute(self, order: Sequence[int]) -> View:
        return replace(self, axes=tuple(self.axes[nth] for nth in order))

    def read(self, builder: Builder, *indices: int) -> int:
        """The step of one element."""
        steps = {axis: builder.constant(index) for axis, index in self.chosen}
        for (axis, entries), index in zip(self.axes, indices, strict=True):
            is_whole = axis is None or entries == range(self.whole[axis])
            steps[axis] = index if is_whole else _entry(builder, entries, index, self.whole[axis or 0])
        return builder.add("read", *(steps[axis] for axis in range(len(self.whole))), value=self.slot)


def _entry(builder: Builder, entries: range, index: int, outside: int) -> int:
    add, constant = builder.add, builder.constant
    index = add("if", add("lt", index, constant(0)), add("add", index, constant(len(entries))), index)
    is_inside = add("and", add("ge", index, constant(0)), add("lt", index, constant(len(entries))))
    entry = add("add", constant(entries.start), add("mul", index, constant(entries.step)))
    return add("if", is_inside, entry, constant(outside))
