"""Counts the work that the compiler's plans save: `python -m benchmarks.plans`. Needs neither torch nor a GPU."""

import layoutc as lc
from benchmarks.cases import EXTRA, SUITE, Case
from benchmarks.table import table
from layoutc.compiler.table import TILE


def describe(case: Case) -> dict[str, str]:
    layout = lc.compile(case.pattern(), case.tokens, case.heads)
    plans = [layout.contents.plan_of(head) for head in range(case.heads)]
    planned = sum(int(part.table.full_per_row().sum()) + len(part.table.partials) for plan in plans for part in plan)
    allowed_tiles = layout.density * case.heads * (case.tokens / TILE) ** 2
    return {
        "case": case.name,
        "density": f"{layout.density:.1%}",
        "natural order": f"{layout.block_mask(TILE).sum() / allowed_tiles:.2f}",
        "planned": f"{planned / allowed_tiles:.2f}",
        "passes": str(max(map(len, plans))),
    }


if __name__ == "__main__":
    print(table("Visited pairs for each allowed pair", [describe(case) for case in (SUITE | EXTRA).values()]))
