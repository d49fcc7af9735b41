"""Seeded mixes of static and run-time nodes, as plain dicts, with valid inputs for them."""

import random
from dataclasses import dataclass, replace

import numpy as np

import oracle
from random_specs import Case, Composer, to_pattern

KINDS = ("columns", "rows", "global", "groups", "matrix", "selected")
_MOST_INPUTS = 4


@dataclass(frozen=True)
class Mix:
    """`inputs` holds NumPy arrays for every layer's nodes. The spec reads at least one of them in `case.layer`."""

    case: Case
    batch: int
    kv_heads: int
    inputs: dict

    @property
    def pattern(self):
        return to_pattern(self.case.spec)

    def sample(self, row):
        """One row's inputs, each with a batch axis of 1."""
        return {name: array[row : row + 1] if len(array) > 1 else array for name, array in self.inputs.items()}

    def mask(self):
        """Boolean [batch, heads, queries, keys]."""
        case = self.case
        given = {"heads": case.heads, "q_offset": case.q_offset, "layer": case.layer, "inputs": self.inputs}
        rows = range(self.batch)
        return np.stack([oracle.allowed(case.spec, case.queries, case.keys, batch_row=row, **given) for row in rows])


def random_mix(
    seed, folder, *, batch=1, heads=1, kv_heads=None, queries, keys=None, q_offset=None, any_length=False, kinds=KINDS
):
    """Static matrices and used specs are written to `folder`. `any_length` leaves out what depends on the length.

    Nodes that read an entry at each query are left out where some query has no key of its own.
    """
    rng = random.Random(seed)
    case = Case(None, queries, keys or queries, heads, q_offset, rng.randint(0, 5))
    while True:
        composer = _MixComposer(rng, case, folder / f"mix-{seed}", batch, kv_heads or heads, any_length, kinds)
        node = composer.node(depth=rng.randint(0, 3), block=1)
        if _reads_an_input(node, case):
            spec = {"causal": rng.random() < 0.25, "pattern": node}
            return Mix(replace(case, spec=spec), batch, kv_heads or heads, composer.inputs)


def _reads_an_input(node, case):
    ((name, value),) = ((name, value) for name, value in node.items() if name != "block")
    if name == "use":
        return _reads_an_input(oracle.read_spec(value)["pattern"], case)
    if name in ("any", "all", "heads", "layers"):
        reached = {"heads": value[: case.heads], "layers": [value[case.layer % len(value)]]}.get(name, value)
        return any(_reads_an_input(part, case) for part in reached)
    return _reads_an_input(value, case) if name == "not" else "input" in value


def _depends_on_length(leaf):
    ((name, options),) = leaf.items()
    return name in ("neighborhood", "matrix") or options.get("among") == "all" or min(options.get("at", [0])) < 0


class _MixComposer(Composer):
    def __init__(self, rng, case, stem, batch, kv_heads, any_length, kinds):
        super().__init__(rng, case, stem)
        self.batch, self.kv_heads, self.any_length = batch, kv_heads, any_length
        has_own_keys = self.queries_end <= case.keys
        self.kinds = [kind for kind in kinds if has_own_keys or kind in ("columns", "matrix", "selected")]
        assert self.kinds, f"{kinds} need a key for each query"
        self.data = np.random.default_rng(rng.getrandbits(32))
        self.inputs, self.leaves = {}, {}

    def leaf(self, block):
        rng, earlier = self.rng, self.leaves.setdefault(block, [])
        if earlier and rng.random() < 0.15:
            return rng.choice(earlier)
        if len(self.inputs) < _MOST_INPUTS and rng.random() < 0.5:
            earlier.append(self.input_leaf(rng.choice(self.kinds), block))
            return earlier[-1]
        leaf = super().leaf(block)
        return self.leaf(block) if self.any_length and _depends_on_length(leaf) else leaf

    def input_leaf(self, kind, block):
        rng, options = self.rng, {"input": f"{kind}{len(self.inputs)}"}
        batch, heads = rng.choice([1, self.batch, self.batch]), rng.choice([1, self.kv_heads, self.case.heads])
        if kind == "selected":
            options |= {"queries": rng.choice([1, 1, 3, 16, 64, 128]), "keys": rng.choice([1, 5, 16, 64, 64, 128])}
        rows = -(-self.case.queries // (block * options.get("queries", 1)))
        columns = -(-self.case.keys // (block * options.get("keys", 1)))
        match kind:
            case "groups":
                array = self.ids(rng.choice([(batch, columns), (batch, heads, columns)]))
            case "matrix":
                array = self.data.random((batch, heads, rows, columns)) < rng.choice([0.002, 0.05, 0.5, 0.98])
            case "selected":
                array = self.lists((batch, heads, rows, rng.choice([1, 2, 3, 8])), columns)
            case _:
                array = self.flags((batch, columns))
        self.inputs[options["input"]] = array
        return {kind: options}

    def flags(self, shape):
        """Each sample's prefix, or scattered tokens."""
        if self.rng.random() < 0.25:
            return np.arange(shape[1]) < self.data.integers(shape[1] + 1, size=(shape[0], 1))
        return self.data.random(shape) < self.rng.choice([0.01, 0.05, 0.3, 0.9])

    def ids(self, shape):
        """Sorted or not. Wide ones differ only above their low 32 bits."""
        rng = self.rng
        ids = self.data.integers(rng.choice([0, -2]), rng.choice([1, 3, 8, 40]), size=shape)
        ids = np.sort(ids) if rng.random() < 0.5 else ids
        return ids << 32 if rng.random() < 0.3 else ids.astype(rng.choice([np.int32, np.int64]))

    def lists(self, shape, blocks):
        """With repeats and gaps, and sometimes a first block that every query shares."""
        rng, lists = self.rng, self.data.integers(blocks, size=shape)
        if rng.random() < 0.3:
            lists[..., -1] = 0
        if rng.random() < 0.5:
            lists[..., 0] = np.where(self.data.random(shape[:-1]) < 0.3, lists[..., -1], lists[..., 0])
        lists[self.data.random(shape) < rng.choice([0, 0.2, 0.7])] = -1
        return lists.astype(rng.choice([np.int32, np.int64]))
