"""Times what a FlexAttention user brings, and checks every result. Exits with 1 if any part fails.

masks     each case of the suite as an imported mask function, against its spec
softcap   a soft cap as a score_mod, against the option
table     a learnt table of relative positions under a window, with its gradient, against Flex best
tiles     sliding tile attention in raster order with text, against tokens that are stored tile by tile
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from benchmarks.arguments import parser_of_parts
from benchmarks.cases import SUITE, Case
from benchmarks.findings import default_device, gather
from benchmarks.functions import duel, masks, scores, tiles

PARTS = ("masks", "softcap", "table", "tiles")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser_of_parts("functions", __doc__, PARTS, rounds=9).parse_args(argv)
    device = default_device()
    jobs = {
        name: partial(duel.prepare, name, lineup, device, arguments.rounds)
        for part in arguments.parts or PARTS
        for name, lineup in lineups(part, arguments.toy).items()
    }
    return gather(jobs, device, arguments.deadline).report()


def lineups(part: str, toy: bool) -> dict[str, duel.Lineup]:
    def sized(case: Case) -> Case:
        return replace(case.resized(320), batch=1, heads=2, head_dim=16) if toy else case

    window = SUITE["window"]
    if part == "masks":
        return {f"mask, {name}": partial(masks.imported, sized(case)) for name, case in SUITE.items()}
    if part == "softcap":
        return {f"softcap, {name}": partial(scores.soft_cap, sized(SUITE[name])) for name in ("window", "longformer")}
    if part == "table":
        cases = {"table, window": window, "table, window, head size 64": replace(window, batch=4, head_dim=64)}
        return {name: partial(scores.learnt_table, sized(case)) for name, case in cases.items()}
    video = tiles.TOY if toy else tiles.FULL
    return {
        "tiles, peers without text": partial(tiles.sliding_tiles, video, 0),
        "tiles, peers with text": partial(tiles.sliding_tiles, video, video.text),
    }


if __name__ == "__main__":
    sys.exit(main())
