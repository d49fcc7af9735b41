"""The nodes that name inputs, in spec files."""

import pytest

import layoutc as lc
from random_inputs import random_mix


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        ("columns: {input: g}", lc.columns(input="g")),
        ("rows: {input: g}", lc.rows(input="g")),
        ("Global: {INPUT: isGlobal}", lc.global_(input="isGlobal")),
        ("groups: {input: no}", lc.groups(input="no")),
        ("matrix: {input: 'null'}", lc.matrix(input="null")),
        ("selected: {input: top}", lc.selected(input="top", queries=1, keys=64)),
        ("selected: {input: top, queries: 128, keys: 1}", lc.selected(input="top", queries=128, keys=1)),
    ],
)
def test_each_node_is_read_and_written(node, expected):
    assert lc.loads(f"pattern: {{{node}}}") == expected == lc.loads(lc.dumps(expected))


@pytest.mark.parametrize("name", ["spec.yaml", "spec.json"])
def test_random_mixes_are_saved_and_loaded(name, tmp_path):
    for seed in range(20):
        pattern = random_mix(seed, tmp_path, heads=2, queries=20).pattern
        lc.save(pattern, tmp_path / name)
        assert lc.load(tmp_path / name) == pattern


def test_parameters_give_names_and_sizes():
    text = """
        params: {name: top, mask: m, side: 32}
        pattern:
          any:
            - selected: {input: $name, queries: $side, keys: $side + $side}
            - matrix: {input: $mask}
    """
    assert lc.loads(text, name="Best") == lc.selected(input="Best", queries=32, keys=64) | lc.matrix(input="m")


@pytest.mark.parametrize(
    ("node", "field", "words"),
    [
        ("groups: {}", "pattern.groups", "`input` is missing"),
        ("groups: ids", "pattern.groups", "`groups: {input: ids}`"),
        ("groups: {input: ids.npy}", "pattern.groups.input", "letters, digits and underscores"),
        ("groups: {input: [a]}", "pattern.groups.input", "expected text"),
        ("global: {input: true}", "pattern.global.input", "Name the tensor"),
        ("global: {input: g, first: 2}", "pattern.global", "exactly one of"),
        ("rows: {input: g, width: 2}", "pattern.rows.width", "goes with `every`"),
        ("matrix: {input: m, file: m.npy}", "pattern.matrix", "not both"),
        ("matrix: {}", "pattern.matrix", "`matrix: {input: mask}`"),
        ("selected: {input: top, keys: 0}", "pattern.selected.keys", "at least 1"),
        ("selected: {inputs: top}", "pattern.selected.inputs", "Did you mean `input`?"),
        (f"any: [{', '.join(f'groups: {{input: {name}}}' for name in 'abcde')}]", "pattern.any", "5 inputs"),
    ],
)
def test_mistakes_are_placed_and_explained(node, field, words):
    with pytest.raises(lc.SpecError) as caught:
        lc.loads(f"pattern:\n  {node}")
    assert (caught.value.line, caught.value.field) == (2, field)
    assert words in str(caught.value)
