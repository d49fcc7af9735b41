"""Everything that a layout holds, and its flat form: a JSON manifest beside named arrays."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from layoutc.compiler.cost import MODELS, Kernels
from layoutc.compiler.table import TILE, TileTable
from layoutc.language.nodes import Pattern
from layoutc.layout.passes import Pass, Plan, slots
from layoutc.layout.request import Request, whole_number

_SIZES = ("seq_len", "kv_len", "q_offset", "heads", "layer")
_TABLE_ARRAYS = ("runs", "partials", "masks")


@dataclass(frozen=True, eq=False)
class Contents:
    """`plans` are distinct. `head_plans` gives each head's, and is None if the pattern ignores the head."""

    request: Request
    plans: tuple[Plan, ...]
    head_plans: tuple[int, ...] | None

    def plan_index(self, head: int) -> int:
        return 0 if self.head_plans is None else self.head_plans[head]

    def plan_of(self, head: int) -> Plan:
        return self.plans[self.plan_index(head)]

    @property
    def nbytes(self) -> int:
        passes = [part for plan in self.plans for part in plan]
        orders = {id(order): order.nbytes for part in passes for order in part.orders() if order is not None}
        return sum(part.nbytes for part in passes) + sum(orders.values())

    def digest(self) -> str:
        manifest, arrays = self.flatten()
        return checksum(json.dumps(manifest) + self.request.pattern.digest, arrays)

    def flatten(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """All but the pattern."""
        arrays: dict[str, np.ndarray] = {}
        names: dict[int, str] = {}

        def store(kind: str, array: np.ndarray | None) -> str | None:
            if array is None:
                return None
            if id(array) not in names:
                names[id(array)] = f"{kind}.{len(names)}"
                arrays[names[id(array)]] = np.ascontiguousarray(array)
            return names[id(array)]

        def describe(part: Pass) -> dict[str, str | None]:
            orders = {"query_order": store("order", part.query_order), "key_order": store("order", part.key_order)}
            return orders | {name: store(name, getattr(part.table, name)) for name in _TABLE_ARRAYS}

        manifest = {name: getattr(self.request, name) for name in _SIZES}
        if self.request.kernels != Kernels():
            manifest["kernels"] = self.request.kernels._asdict()
        manifest["head_plans"] = self.head_plans
        manifest["plans"] = [[describe(part) for part in plan] for plan in self.plans]
        return manifest, arrays

    @classmethod
    def unflatten(cls, pattern: Pattern, manifest: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Contents:
        sizes = {name: manifest[name] for name in _SIZES}
        family, group = Kernels(**manifest.get("kernels", {}))
        if family not in MODELS:
            raise ValueError(f"it is planned for an unknown family of kernels, {family!r}")
        kernels = Kernels(family, whole_number(group, "its kernels' group", 1))
        request = Request.checked(pattern, **sizes, kernels=kernels)

        def restore(names: Mapping[str, Any]) -> Pass:
            query_order, key_order = (
                None if names[n] is None else arrays[names[n]] for n in ("query_order", "key_order")
            )
            rows = len(slots(query_order, request.seq_len)) // TILE
            columns = len(slots(key_order, request.kv_len)) // TILE
            table = TileTable(TILE, TILE, rows, columns, *(arrays[names[name]] for name in _TABLE_ARRAYS))
            return Pass(query_order, key_order, table)

        plans = tuple(tuple(map(restore, plan)) for plan in manifest["plans"])
        return cls(request, plans, None if manifest["head_plans"] is None else tuple(manifest["head_plans"]))


def checksum(text: str, arrays: Mapping[str, np.ndarray]) -> str:
    digest = xxhash.xxh3_128(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"\n{name} {array.dtype.name} {' '.join(map(str, array.shape))}\n".encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
