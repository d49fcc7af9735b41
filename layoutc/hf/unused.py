"""Finds what a model leaves unused of a pattern: heads and layers that it lacks, and keys that lie ahead."""

from __future__ import annotations

import sys
from collections import defaultdict
from typing import Any, NamedTuple

from torch import nn

from layoutc.hf.layers import Layer
from layoutc.language.nodes import Pattern
from layoutc.language.unused import look_ahead, warn_of_look_ahead, warn_of_unused_entries


class Site(NamedTuple):
    """A self-attention module, with its place in its stack and that stack's config."""

    module: nn.Module
    number: int
    config: Any
    layer: Layer


def warn_of_unused_parts(pattern: Pattern, sites: list[Site]) -> None:
    """An encoder and a decoder share the pattern, and a layer or a look ahead that either has is in use."""
    if not sites:
        return
    warn_of_unused_entries([pattern], "layers", max(site.number for site in sites) + 1)

    by_heads = defaultdict(list)
    for site in sites:
        if heads := _heads_of(site):
            by_heads[heads].append(site.layer.pattern)
    for heads, patterns in by_heads.items():
        warn_of_unused_entries(patterns, "heads", heads)

    seeing_ahead = {site.layer.pattern for site in sites if not _is_causal(site)}
    for site in sites:
        if site.layer.pattern not in seeing_ahead and (part := look_ahead(pattern, site.number)):
            warn_of_look_ahead(pattern.digest, part, "the model is causal")


def _heads_of(site: Site) -> int | None:
    """The module comes first: BART's config gives the encoder's heads for the decoder too."""
    places = [(site.module, name) for name in ("num_heads", "n_heads", "num_attention_heads")]
    # A config whose layers differ raises if it is asked.
    counts = (getattr(owner, name, None) for owner, name in (*places, (site.config, "num_attention_heads")))
    return next((count for count in counts if isinstance(count, int)), None)


def _is_causal(site: Site) -> bool:
    """Gemma 3's layers say that they are, and only the code beside them shows that images see ahead."""
    if hasattr(sys.modules.get(type(site.module).__module__), "blockwise_overlay"):
        return False
    return bool(getattr(site.module, "is_causal", False) and getattr(site.config, "is_causal", True))
