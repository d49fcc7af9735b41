"""Reads lists that give each layer's type."""

from __future__ import annotations

from collections.abc import Collection

from layoutc import limits
from layoutc.importers.values import choice, list_of, whole_number
from layoutc.spec import scalars
from layoutc.spec.values import Value


def grouped_types(listing: Value, num_layers: Value | None, known: Collection[str]) -> list[str]:
    """The shortest list that, repeated, gives each layer's type."""
    layers = None if num_layers is None else whole_number(num_layers, 1)
    items = list_of(listing, "a list of layer types, or of [[types], count] pairs")
    if not any(isinstance(item.content, list) for item in items):
        types = [choice(item, known, "layer type") for item in items]
    else:
        types = []
        for item in items:
            if len(pair := list_of(item, "[[types], count]")) != 2:
                raise item.place.error(f"expected [[types], count], got a list of {len(pair)}")
            group = [choice(each, known, "layer type") for each in list_of(pair[0], "a list of layer types")]
            if isinstance(pair[1].content, str) and scalars.word(pair[1]) == "all":
                if len(items) > 1:
                    raise pair[1].place.error("`all` fills every layer, so it is ambiguous beside other pairs")
                if layers is not None and layers % len(group) != 0:
                    raise item.place.error(f"num_layers={layers} is not a multiple of its {len(group)} types")
                return _period(group)
            count = whole_number(pair[1], 0)
            if len(types) + count * len(group) > limits.MAX_PATTERN_NODES:
                raise item.place.error(f"lists more layers than the limit of {limits.MAX_PATTERN_NODES:,}")
            types += group * count
    if not types or layers not in (None, len(types)):
        raise listing.place.error(f"lists {len(types)} layers" + (f", but num_layers={layers}" if layers else ""))
    return _period(types)


def _period(types: list[str]) -> list[str]:
    lengths = (length for length in range(1, len(types) + 1) if len(types) % length == 0)
    return next(types[:length] for length in lengths if types[length:] == types[:-length])
