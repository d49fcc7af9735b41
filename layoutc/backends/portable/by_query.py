"""The launch of a term in which the rows of a tile are heads of one query. See `kernels.by_query`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch import Tensor

from layoutc.backends.call import Call
from layoutc.backends.portable.launch import Launch
from layoutc.compiler.table import TILE
from layoutc.kernels.records import NO_GRADIENT, QUERY_AXIS, Strided, strided_of
from layoutc.layout.reads import Picked
from layoutc.schedule.routes import Route, bundle_of, power_of_two
from layoutc.schedule.settings import Settings, Slicing, slicing_for

_FEWEST_ROWS = 16
_BY_KEY = ("k", "v", "added_dk", "added_dv")


def settings_by_query(usual: Settings, route: Route, call: Call) -> Settings:
    height = max(power_of_two(_bundle(route, call, usual.height)), _FEWEST_ROWS)
    # A whole tile's dQ, dK and dV do not fit the registers of four warps.
    warps = 8 if route.adds_to_keys and height == TILE else usual.warps
    return replace(usual, height=height, warps=warps, descriptors=False, registers=None)


def _bundle(route: Route, call: Call, most: int) -> int:
    return bundle_of(route, call.q.shape[1] // call.k.shape[1], most)


def _with_heads_as_tokens(tensor: Tensor) -> Strided:
    usual = strided_of(tensor)
    return usual._replace(head_stride=usual.token_stride, token_stride=usual.head_stride)


class QueryLaunch(Launch):
    def _slicing(self) -> Slicing:
        return slicing_for(
            "dkv" if self.plan.adds_to_keys else self.kernel, *self.call.dims, self.call.q.element_size()
        )

    def _strided(self, name: str, tensor: Tensor) -> Any:
        return self.target.derive(strided_of if name in _BY_KEY else _with_heads_as_tokens, tensor)

    def _amended(self, variant: dict[str, Any]) -> dict[str, Any]:
        assert self.plan.term is not None
        route, heads = self.plan.term.route, self.call.q.shape[1]
        driver = route.term.driver
        assert isinstance(driver, Picked)
        bundle = _bundle(route, self.call, self.plan.tiling.height)
        # The rows of a tile may have gradients of their own, so none are added up.
        axes = (
            each if each == NO_GRADIENT.value else each | QUERY_AXIS.value for each in variant["bias_gradient_axes"]
        )
        return variant | {
            "bundle": bundle,
            "bundles": heads // bundle,
            "bundles_per_list": route.head_step // bundle,
            "bundles_per_kv_head": heads // self.call.k.shape[1] // bundle,
            "query_block": driver.block,
            "key_block": driver.key_block,
            "adds_to_keys": route.adds_to_keys,
            "bias_gradient_axes": tuple(axes),
        }
