"""What the ranks settle among themselves before any tensor moves, so that a mistake on one raises on all."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
import xxhash

from layoutc.inspection.words import describe_numbers
from layoutc.language.nodes import Pattern
from layoutc.spec import to_plain

T = TypeVar("T")
_LONGEST_SPEC_SHOWN = 300


class Peers:
    """The ranks of a group. Small messages go by the CPU if the group has a backend for it: that waits for no GPU."""

    def __init__(self, group: Any) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(
                "layoutc.distributed needs a process group: start the script with torchrun, "
                "and call torch.distributed.init_process_group() first"
            )
        if group is dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError(f"rank {dist.get_rank()} is not a member of the group that it passed")
        group = dist.group.WORLD if group is None else group
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group must be a process group or None, got {type(group).__name__}")
        self.group, self.rank, self.count = group, group.rank(), group.size()
        self.device_types = [entry.partition(":")[0] for entry in dist.get_backend_config(group).split(",")]
        self._device = "cpu" if "cpu" in self.device_types else self.device_types[0]

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.count
        dist.all_gather_object(values, value, group=self.group)
        return values

    def deliver(self, lists: list[np.ndarray]) -> list[np.ndarray]:
        """Sends each rank its int64 list, and returns the one that each has for this rank."""
        sizes = [of_rank[self.rank] for of_rank in self.gather([len(entries) for entries in lists])]
        outgoing = torch.tensor(np.concatenate(lists), dtype=torch.int64, device=self._device)
        incoming = outgoing.new_empty(sum(sizes))
        dist.all_to_all_single(incoming, outgoing, sizes, [len(entries) for entries in lists], group=self.group)
        return [entries.numpy() for entries in incoming.cpu().split(sizes)]

    def together(self, step: Callable[[], T]) -> T:
        """Runs a step that has no collective. If it raises on any rank, it raises on all."""
        try:
            result = step()
        except Exception as error:
            self.gather(_worded(error))
            raise
        _raise_for_others(self.gather(None))
        return result

    def agree(self, facts: Mapping[str, object], is_prepared: bool) -> bool:
        """Raises on every rank unless all have these facts. Says whether all are prepared. One small all-reduce."""
        digest = xxhash.xxh3_64_intdigest(repr([_identity(value) for value in facts.values()]).encode()) >> 2
        highest, negated_lowest, any_unprepared = self._highest(digest, -digest, not is_prepared)
        if highest != -negated_lowest:
            _raise_for_others(self.gather(None))
            told = self.gather({name: (_identity(value), _shown(value)) for name, value in facts.items()})
            differences = filter(None, (_difference(name, [of_rank[name] for of_rank in told]) for name in facts))
            raise ValueError(f"the ranks disagree on {'; and on '.join(differences)}")
        return not any_unprepared

    @contextmanager
    def before_agreeing(self) -> Iterator[None]:
        """An error in here is told to the other ranks, which are waiting in `agree`."""
        try:
            yield
        except Exception as error:
            # No digest is this high or this low, so the others see a difference.
            self._highest(1 << 62, 1, True)
            self.gather(_worded(error))
            raise

    def _highest(self, *numbers: int) -> list[int]:
        highest = torch.tensor(numbers, dtype=torch.int64, device=self._device)
        dist.all_reduce(highest, dist.ReduceOp.MAX, group=self.group)
        return highest.tolist()


def _worded(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def _raise_for_others(errors: list[str | None]) -> None:
    if failures := [f"{ranks} raised {error}" for error, ranks in _ranks_with(errors).items() if error is not None]:
        raise ValueError("; ".join(failures))


def _identity(value: object) -> str:
    return value.digest if isinstance(value, Pattern) else str(value)


def _shown(value: object) -> str:
    if not isinstance(value, Pattern):
        return str(value)
    text = json.dumps(to_plain(value, lambda matrix: f"<{matrix.digest[:12]}>")).replace('"', "")
    return text if len(text) <= _LONGEST_SPEC_SHOWN else f"{text[:_LONGEST_SPEC_SHOWN]}... (digest {value.digest[:12]})"


def _difference(name: str, told: list[tuple[str, str]]) -> str | None:
    holders, shown = _ranks_with([identity for identity, _ in told]), dict(told)
    if len(holders) == 1:
        return None
    return f"{name}: " + ", ".join(f"{shown[identity]} on {ranks}" for identity, ranks in holders.items())


def _ranks_with(values: list[T]) -> dict[T, str]:
    holders = defaultdict(list)
    for rank, value in enumerate(values):
        holders[value].append(rank)
    return {value: f"rank{'s' * (len(ranks) > 1)} {describe_numbers(ranks)}" for value, ranks in holders.items()}
