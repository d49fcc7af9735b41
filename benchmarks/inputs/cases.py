"""Every case, at full size and at a size for a CPU."""

from __future__ import annotations

from dataclasses import replace

from benchmarks.inputs.bigbird import ChangingLengths, PackedDocuments
from benchmarks.inputs.selections import BlockSelection, NsaSelection, Selection
from benchmarks.inputs.sides import Case, Shape
from benchmarks.inputs.tokens import GlobalTokens, SortedGroups, UnsortedGroups

_LONG = Shape(batch=1, heads=16, tokens=32768, head_dim=128)
_BATCHED = Shape(batch=4, heads=16, tokens=16384, head_dim=64)
_NSA = replace(_LONG, heads=64, kv_heads=4, tokens_first=True)

FULL: dict[str, Case] = {
    "top128": BlockSelection(_LONG, queries=128, keys=128, top=32),
    "top64": BlockSelection(_LONG, queries=64, keys=64, top=64),
    "nsa": NsaSelection(_NSA, queries=1, keys=64, top=16, first=1, nearest=2),
    "nsa_unshared": NsaSelection(_NSA, queries=1, keys=64, top=16),
    "moba": Selection(replace(_LONG, tokens=65536), queries=1, keys=128, top=8),
    "single_keys": Selection(replace(_LONG, heads=64, kv_heads=1), queries=1, keys=1, top=2048),
    "longformer": GlobalTokens(_BATCHED, radius=256, count=32),
    "documents": SortedGroups(_LONG),
    "groups": UnsortedGroups(_LONG),
    "bigbird_packed": PackedDocuments(_BATCHED),
    "bigbird_lengths": ChangingLengths(replace(_BATCHED, tokens=16000), spacing=16),
}

_TINY = Shape(batch=1, heads=2, tokens=256, head_dim=16)
_TINY_NSA = replace(_TINY, heads=32, kv_heads=2, tokens_first=True)
_TOY_CHANGES = {
    "top128": {"shape": replace(_TINY, tokens=512), "top": 2},
    "top64": {"shape": _TINY, "top": 2},
    "nsa": {"shape": _TINY_NSA, "keys": 32, "top": 4},
    "nsa_unshared": {"shape": _TINY_NSA, "keys": 32, "top": 4},
    "moba": {"shape": _TINY, "keys": 32, "top": 2},
    "single_keys": {"shape": replace(_TINY, kv_heads=1), "top": 16},
    "longformer": {"shape": replace(_TINY, batch=2), "radius": 16, "count": 4},
    "documents": {"shape": _TINY},
    "groups": {"shape": replace(_TINY, tokens=640)},
    "bigbird_packed": {"shape": replace(_TINY, batch=2, tokens=768)},
    "bigbird_lengths": {"shape": replace(_TINY, tokens=576), "spacing": 1},
}
TOY = {name: replace(case, **_TOY_CHANGES[name]) for name, case in FULL.items()}
