"""All the launches of one kernel in one call: those of the layout's passes, and then those of the terms."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from layoutc.backends.call import Call
from layoutc.backends.portable.by_query import QueryLaunch, settings_by_query
from layoutc.backends.portable.launch import Launch
from layoutc.backends.portable.plans import LaunchPlan, most_launches
from layoutc.backends.portable.terms import TermPlanner
from layoutc.runtime.target import Target
from layoutc.schedule.launches import NEVER_SPLIT
from layoutc.schedule.routes import Way, for_route, most_roundings
from layoutc.schedule.settings import HopperSettings, Kernel


class Sweep:
    """`plans` are the layout's, which the caller may replace by their fitted forms."""

    def __init__(
        self,
        kernel: Kernel,
        call: Call,
        target: Target,
        launch_type: type[Launch],
        planner: TermPlanner | None,
        splits: bool = True,
    ) -> None:
        self._kernel, self._call, self._target, self._launch_type = kernel, call, target, launch_type
        self._planner, self._splits = planner, splits
        self.plans = launch_type.plans(kernel, call, target, None if splits else NEVER_SPLIT)
        may_add = kernel != "forward" and splits and not torch.are_deterministic_algorithms_enabled()
        self._routes = [] if planner is None else planner.routes(kernel == "dkv", may_add)
        self.adds_to_keys = any(route.adds_to_keys for route in self._routes)

    def __len__(self) -> int:
        return len(self.plans) + len(self._routes)

    @property
    def most_roundings(self) -> int:
        """Of one token's result."""
        return most_launches(self.plans) + most_roundings(self._routes)

    def launches(self, ends: Tensor | None) -> Iterator[tuple[type[Launch], LaunchPlan]]:
        """A term's work is listed only when its turn comes, so that its lists can share their memory."""
        yield from ((self._launch_type, plan) for plan in self.plans)
        for nth, route in enumerate(self._routes, len(self.plans)):
            assert self._planner is not None
            launch_type = QueryLaunch if route.way is Way.BY_QUERY else self._launch_type
            choices = launch_type.choices(self._kernel, self._call, self._target, for_term=True)
            settings = choices if isinstance(choices, HopperSettings) else for_route(choices[0], route)
            if route.way is Way.BY_QUERY:
                settings = settings_by_query(choices[0], route, self._call)
            yield launch_type, self._planner.plan(route, settings, nth > 0, ends, self._splits)
