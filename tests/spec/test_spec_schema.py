"""The JSON Schema takes what the reader takes, and refuses what it refuses."""

import json
from importlib import resources

import pytest
import yaml

import layoutc as lc
from command_line import succeeds
from layoutc.spec import grammar, scalars, to_plain
from processes import ROOT
from random_inputs import random_mix
from random_specs import random_case, to_pattern

jsonschema = pytest.importorskip("jsonschema")

SHIPPED = json.loads(resources.files("layoutc.spec").joinpath("schema.json").read_text())
VALIDATOR = jsonschema.Draft7Validator(SHIPPED)
SPECS = sorted([*ROOT.glob("patterns/*.yaml"), *ROOT.glob("benchmarks/suite/*.yaml")])


def reader_takes(document):
    try:
        lc.loads(json.dumps(document))
    except lc.SpecError:
        return False
    return True


def test_the_shipped_copy_is_current():
    assert json.loads(succeeds("schema")) == SHIPPED, "run: layoutc schema > layoutc/spec/schema.json"
    jsonschema.Draft7Validator.check_schema(SHIPPED)
    assert set(SHIPPED["properties"]) == set(grammar._TOP_KEYS)
    assert set(SHIPPED["definitions"]["node"]["anyOf"][1]["properties"]) == set(grammar._NODE_KEYS)


@pytest.mark.parametrize("path", SPECS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_our_own_specs_are_valid(path):
    VALIDATOR.validate(yaml.safe_load(path.read_text()))


def test_random_and_written_specs_are_valid(tmp_path):
    for seed in range(60):
        spec = random_case(seed, tmp_path, longest=64).spec
        VALIDATOR.validate(spec)
        VALIDATOR.validate(to_plain(to_pattern(spec), lambda matrix: "mask.npz"))


def test_specs_with_inputs_are_valid(tmp_path):
    for seed in range(20):
        VALIDATOR.validate(to_plain(random_mix(seed, tmp_path, queries=8).pattern, lambda matrix: "mask.npz"))
    assert VALIDATOR.is_valid({"pattern": {"matrix": {"input": "$name"}}})
    for options in ({}, {"input": "m", "file": "m.npy"}, {"input": "m.npy"}):
        assert not VALIDATOR.is_valid({"pattern": {"matrix": options}})


@pytest.mark.parametrize("name", [name for name in grammar.LEAVES if name != "matrix"])
def test_schema_and_reader_agree_on_every_option(name):
    leaf = grammar.LEAVES[name]
    example = {"grid": [9], "size": [3]} if name == "neighborhood" else yaml.safe_load(leaf.example.replace("N", "4"))
    nodes = [name, {name: None}, {name: {}}, {name: 4}, {name: example | {"unknown": 1}}]
    for option, read in leaf.options.items():
        # The reader also takes 0 and 1 for a boolean.
        numbers = [-1, 2] if read is scalars.boolean else [-1, 0, 1, 2]
        for value in [
            *numbers,
            "4k",
            "-1M",
            ["2k"],
            "1.5k",
            1.5,
            True,
            None,
            "all",
            "past",
            "shift",
            "clip",
            [],
            [-1],
            [0],
            [1],
            [2],
            {},
        ]:
            nodes += [{name: others | {option: value}} for others in ({}, example, {"every": 4})]
    for node in nodes:
        assert VALIDATOR.is_valid({"pattern": node}) == reader_takes({"pattern": node}), node


@pytest.mark.parametrize(
    ("text", "is_valid"),
    [
        ("{params: {a: 8, b: yes}, causal: $b, pattern: {block: $a, window: {last: $a - 1}}}", True),
        ("{params: {a: 1, g: [9]}, pattern: {neighborhood: {grid: $g, size: [$a + 2]}}}", True),
        ("{$schema: a.json, version: 1, name: a, pattern: {use: local, with: {keys: 4}}}", True),
        ("{params: {a: 8}, pattern: {window: {last: $a * 2}}}", False),
        ("{params: {a: 8}, pattern: {window: {last: a}}}", False),
        ("{params: {$a: 8}, pattern: full}", False),
        ("{params: {a: {b: 1}}, pattern: full}", False),
        ("{version: 2, pattern: full}", False),
        ("{casual: true, pattern: full}", False),
        ("{window: {last: 4}}", False),
        ("{pattern: [causal, full]}", False),
        *((f"{{pattern: {node}}}", False) for node in ("bigbird", "{}", "{windwo: {last: 4}}", "{causal: true}")),
        *((f"{{pattern: {node}}}", False) for node in ("{any: []}", "{any: causal}", "{not: [full]}", "{block: 4}")),
        ("{pattern: {full: {}, causal: {}}}", False),
        ("{pattern: {full: {}, with: {keys: 4}}}", False),
        ("{pattern: {full: {}, block: 0}}", False),
        ("{pattern: {heads: [full, {not: {chunks: 64}}]}}", False),
        ("{pattern: {matrix: mask.npy}}", False),
    ],
)
def test_typical_specs_and_mistakes(text, is_valid):
    document = yaml.safe_load(text)
    assert (VALIDATOR.is_valid(document), reader_takes(document)) == (is_valid, is_valid)
