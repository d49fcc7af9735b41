"""Seeded, randomly composed specs over every node of the language, as plain dicts."""

import json
import random
from dataclasses import dataclass, replace

import numpy as np

import layoutc as lc
import oracle


def to_pattern(spec):
    return lc.loads(json.dumps(oracle.as_spec(spec)))


@dataclass(frozen=True)
class Case:
    spec: object
    queries: int
    keys: int | None = None
    heads: int = 1
    q_offset: int | None = None
    layer: int | None = None

    def arguments(self):
        """Those of `lc.compile`, in order."""
        return to_pattern(self.spec), self.queries, self.heads, self.keys, self.q_offset, self.layer

    def compile(self):
        return lc.compile(*self.arguments())

    def mask(self):
        sizes = {"heads": self.heads, "q_offset": self.q_offset, "layer": self.layer}
        return oracle.allowed(self.spec, self.queries, self.keys, **sizes)


def random_case(seed, folder, longest=400):
    """Matrices and used specs are written to `folder`."""
    rng = random.Random(seed)

    def length():
        tiles = 64 * rng.randint(1, longest // 64)
        return rng.choice([rng.randint(1, longest), rng.randint(longest // 2, longest), tiles, tiles + 1, tiles - 1])

    queries = length()
    keys = queries if rng.random() < 0.6 else length()
    q_offset = None if rng.random() < 0.7 else rng.choice([0, 64, rng.randint(1, longest)])
    case = Case(None, queries, keys, rng.choice([1, 2, 3, 4]), q_offset, rng.randint(0, 5))
    composer = Composer(rng, case, folder / f"case-{seed}")
    return replace(
        case, spec={"causal": rng.random() < 0.25, "pattern": composer.node(depth=rng.randint(1, 3), block=1)}
    )


class Composer:
    def __init__(self, rng, case, stem):
        self.rng, self.case, self.stem = rng, case, stem
        self.files = 0
        first_query = max(case.keys - case.queries, 0) if case.q_offset is None else case.q_offset
        self.queries_end = first_query + case.queries

    def node(self, depth, block):
        rng = self.rng
        own_block = rng.choice([2, 3, 8, 12, 16, 24, 64, 100]) if rng.random() < 0.25 / block**0.5 else 1
        block *= own_block
        if depth == 0:
            node = self.leaf(block)
        else:
            name = rng.choice(["any"] * 6 + ["all", "all", "not", "heads", "heads", "layers", "use"])
            if name == "not":
                node = {name: self.node(depth - 1, block)}
            elif name == "use":
                path = self.new_file(".json")
                path.write_text(json.dumps({"causal": rng.random() < 0.7, "pattern": self.node(depth - 1, block)}))
                node = {name: str(path)}
            else:
                count = 2 if name == "all" else rng.randint(2, 3)
                node = {name: [self.node(rng.randint(0, depth - 1), block) for _ in range(count)]}
        return node if own_block == 1 else {"block": own_block} | node

    def leaf(self, block):
        rng = self.rng
        keys, rows = -(-self.case.keys // block), -(-self.queries_end // block)

        def size(least=1):
            return rng.choice([rng.randint(least, 8), rng.randint(least, max(keys // 3, 1)), rng.choice([16, 32, 64])])

        names = ["causal", "window", "window", "chunks", "stride", "stride", "columns", "rows", "global", "random"]
        names += ["matrix", "full"] if rng.random() < 0.3 else ["matrix"]
        name = rng.choice([*names, "neighborhood", "neighborhood"] if rows <= keys else names)
        match name:
            case "full" | "causal":
                options = {}
            case "window":
                options = rng.choice([{"last": size()}, {"before": size(0), "after": size(0)}, {"after": size(0)}])
                options["dilation"] = rng.choice([1, 1, 2, 3, 4, 7])
            case "chunks":
                options = {"size": size()}
            case "stride":
                options = {"every": size()}
            case "random":
                options = {
                    "per_row": rng.choice([0, 1, 2, 3, 5, min(keys * 2 // 3, 40)]),
                    "seed": rng.choice([0, rng.getrandbits(64)]),
                    "per_head": rng.random() < 0.5,
                    "among": rng.choice(["all", "past"]),
                }
            case "neighborhood":
                options = self.neighborhood(keys)
            case "matrix":
                options = self.matrix(rows, keys)
            case _:
                every = size()
                periodic = {
                    "every": every,
                    "offset": rng.randint(-every, 2 * every),
                    "width": rng.choice([1, rng.randint(0, every // 2 + 1)]),
                    "shift_per_head": rng.choice([0, 0, 1, -1, 5]),
                }
                listed = {"at": [rng.randint(-keys - 3, keys + 3) for _ in range(rng.randint(1, 5))]}
                options = rng.choice([{"first": size(0)}, listed, periodic, periodic])
        return {name: options}

    def neighborhood(self, cells):
        rng, grid = self.rng, []
        for _ in range(rng.randint(0, 2)):
            grid.append(rng.choice([side for side in range(1, cells + 1) if cells % side == 0]))
            cells //= grid[-1]
        grid.append(cells)
        return {
            "grid": grid,
            "size": [rng.choice([1, 3, 5, 7, 13]) for _ in grid],
            "dilation": [rng.choice([1, 1, 2, 3]) for _ in grid],
            "edges": rng.choice(["shift", "clip"]),
        }

    def matrix(self, rows, columns):
        """Scattered entries, or shuffled groups that a reordering can pack."""
        rng = np.random.default_rng(self.rng.getrandbits(32))
        heads = self.rng.choice([(), (self.case.heads,)])
        if self.rng.random() < 0.5:
            data = rng.random((*heads, rows, columns)) < self.rng.choice([0.002, 0.05, 0.9])
        else:
            data = rng.integers(4, size=(*heads, rows, 1)) == rng.integers(4, size=(*heads, 1, columns))
        path = self.new_file(".npy")
        np.save(path, data)
        return {"file": str(path)}

    def new_file(self, suffix):
        self.files += 1
        return self.stem.with_name(f"{self.stem.name}-{self.files}{suffix}")
