"""A wrong spec is refused quickly, with its file, line, field and the likely fix."""

import copy
import random
import time

import numpy as np
import pytest
from scipy import sparse

import layoutc as lc
from layoutc import limits, spec


def refusal(read, *arguments, **keywords):
    with pytest.raises(lc.SpecError) as caught:
        read(*arguments, **keywords)
    return caught.value


# A node, the field at fault within it, and words of the message.
WRONG_NODES = [
    ("windwo: {last: 4}", ".windwo", "Did you mean `window`?"),
    ("casual", "", "Did you mean `causal`?"),
    ("bigbird", "", "`use: bigbird`"),
    ("window: {lats: 4}", ".window.lats", "Did you mean `last`?"),
    ("window: {last: 4, Last: 5}", ".window.Last", "duplicate key 'last', first given on line 5"),
    ("window: 256", ".window", "`window: {last: 256}`"),
    ("window: 256", ".window", "`window: {before: 256, after: 256}`"),
    ("window: {last: 4, after: 1}", ".window", "either `last`"),
    ("window: {last: 0}", ".window.last", "at least 1"),
    ("window: {last: }", ".window.last", "got nothing"),
    ("window: {last: true}", ".window.last", "whole number"),
    ("window: {last: 2.5}", ".window.last", "whole number"),
    ("window: {last: 010}", ".window.last", "octal"),
    ("window: {last: 1:30}", ".window.last", "base 60"),
    ("window: {last: 1.000}", ".window.last", "thousands"),
    ("window: {last: 1,024}", ".window.'024'", "comma"),
    ("columns: {at: [1,000]}", ".columns.at[1]", "leading zero"),
    ("window: {last:4}", ".window.'last:4'", "space after the colon"),
    ("window: {last: 4, block: 2}", ".window.block", "beside a node"),
    ("window: {last: keys}", ".window.last", "write $keys"),
    ("window: {last: $kyes}", ".window.last", "Did you mean `keys`?"),
    ("window: {last: $keys * 2}", ".window.last", "Only + and -"),
    ("window: {last: $keys - 8}", ".window.last", "at least 1, got 0"),
    ("{window: , last: 4}", ".last", "Indent it under `window:`"),
    ("chunks: 64", ".chunks", "`chunks: {size: 64}`"),
    ("chunks", "", "`size` is missing"),
    ("columns: {at: 3}", ".columns.at", "brackets"),
    ("columns: {first: 3, width: 2}", ".columns.width", "goes with `every`"),
    ("random: {per_row: 1, among: future}", ".random.among", "'all' or 'past'"),
    ("random: {per_row: 1, per_head: maybe}", ".random.per_head", "true or false"),
    ("neighborhood: {grid: [8], size: [0]}", ".neighborhood.size", "at least 1"),
    ("matrix: {file: absent.npy}", ".matrix.file", "there is no file"),
    ("causal: true", ".causal", "`causal: {tokens: true}`"),
    ("{full: {}, causal: {}}", ".causal", "two nodes"),
    ("block: 4", "", "no node beside it"),
    ("{block: 0, full: {}}", ".block", "at least 1"),
    ("any: []", ".any", "at least one"),
    ("heads: causal", ".heads", "a list of nodes"),
    ("not: [causal]", ".not", "one node"),
    ("{full: {}, with: {keys: 1}}", ".with", "goes with `use`"),
    ("use: longformr", ".use", "Did you mean `longformer`?"),
    ("{use: local, with: {key: 1}}", ".with.key", "Did you mean `keys`?"),
    ("{use: local, with: {keys: 0}}", ".with.keys", "at least 1"),
    ("!!python/name:os.getcwd ''", "", "tag"),
    ("*absent", "", "no anchor"),
    ("&self {not: *self}", ".not", "contains it"),
]


@pytest.mark.parametrize(("node", "field", "words"), WRONG_NODES)
def test_wrong_nodes(node, field, words, tmp_path):
    path = tmp_path / "model.yaml"
    path.write_text(f"params: {{keys: 8}}\npattern:\n  any:\n    - full\n    - {node}\n")
    error = refusal(spec.load, path)
    assert (error.file, error.line, error.field) == (str(path), 5, f"pattern.any[1]{field}")
    assert words in str(error)


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("", 1, "empty"),
        ("# nothing yet\n---\n", 1, "empty"),
        ("- causal", 1, "a mapping with the key `pattern`"),
        ("name: x", 1, "pattern: is missing"),
        ("name: x\npatern: full", 2, "Did you mean `pattern`?"),
        ("name: x\nwindow: {last: 4}", 2, "Indent it under `pattern:`"),
        ("pattern: full\nversion: 2", 2, "version 1"),
        ("pattern: full\nname: [x]", 2, "expected text"),
        ("pattern: full\n---\npattern: causal", 2, "second YAML document"),
        ("pattern:\n\tcausal:", 2, "Indent with spaces"),
        ("pattern:\n  not:\n    full:\n  \xa0\xa0block: 2", 4, "no-break space"),
        ("```yaml\npattern: full\n```", 1, "Markdown fence"),
        ('{\n  // why\n  "pattern": "full"\n}', 3, "Comments start with #"),
        ('// why\n{\n  "pattern": "full"\n}', 3, "Comments start with #"),
        ("pattern:\n  any: [causal\n", 2, "brackets"),
        ("pattern: full\n\x00", 2, "control character"),
        ("pattern:\n  window:\n    before: 1\n    after: -1", 4, "at least 0"),
        ("params: {a: 1, b: $a}\npattern: full", 1, "cannot refer"),
        ("params: {a: }\npattern: {chunks: {size: $a}}", 1, "no value"),
        ('{\n\t"pattern": "full",\n\t"pattern": "causal"\n}', 3, "duplicate key"),
    ],
)
def test_wrong_documents(text, line, words):
    error = refusal(spec.loads, text)
    assert (error.file, error.line) == ("<string>", line)
    assert words in str(error)


def test_undecodable_text():
    assert "not valid UTF-16" in str(refusal(spec.loads, "pattern: full".encode("utf-16")[:-1]))
    assert refusal(spec.loads, "pattern: !%ed%a0%80 full").file == "<string>"


def test_wrong_keywords():
    assert "Did you mean `keys`?" in str(refusal(spec.load, "local", kyes=3))
    assert "params.keys: must be at least 1" in str(refusal(spec.load, "local", keys=0))
    assert "whole number" in str(refusal(spec.load, "local", keys=True))
    assert "never uses it" in str(refusal(spec.loads, "{params: {keys: 1}, pattern: full}", keys=2))


def test_wrong_paths(tmp_path):
    (tmp_path / "model.yaml").write_text("pattern: full")
    assert "Did you mean `model.yaml`?" in str(refusal(spec.load, tmp_path / "modle.yaml"))
    assert "Did you mean `gemma3`?" in str(refusal(spec.load, "gemma"))
    assert "not a regular file" in str(refusal(spec.load, tmp_path))
    assert "lc.loads" in str(refusal(spec.load, "pattern: full"))
    assert "there is no" in str(refusal(spec.load, "x" * 5000))


def test_an_error_in_a_used_file_names_that_file(tmp_path):
    (tmp_path / "part.yaml").write_text("\npattern: {chunks: {size: 0}}")
    (tmp_path / "model.yaml").write_text("pattern: {use: part.yaml}")
    error = refusal(spec.load, tmp_path / "model.yaml")
    assert (error.file, error.line, error.field) == (str(tmp_path / "part.yaml"), 2, "pattern.chunks.size")


def test_text_from_a_spec_reaches_no_terminal_as_control_codes():
    for node in (r'{"\e[2J": 1}', r'{use: "\e[2J"}', r'{matrix: {file: "\e[2J.npy"}}', r'{window: "\e[2J"}'):
        assert str(refusal(spec.loads, f"pattern: {node}")).isprintable()


def doubling_aliases(levels):
    doublings = "".join(f"    - &n{n + 1} {{heads: [*n{n}, *n{n}]}}\n" for n in range(levels))
    return {"0.yaml": f"pattern:\n  heads:\n    - &n0 full\n{doublings}"}


def chain_of_files(length, node):
    files = {f"{n}.yaml": "pattern: " + node.replace("NEXT", f"{n + 1}.yaml") for n in range(length)}
    return files | {f"{length}.yaml": "pattern: full"}


OVER_LIMITS = {
    "bytes": ({"0.yaml": "pattern: full\n#" + "x" * limits.MAX_SPEC_BYTES}, "1 MiB"),
    "brackets": ({"0.yaml": "[" * 500_000}, "64 levels"),
    "nested nodes": ({"0.yaml": "pattern: " + "{not: " * 64 + "full" + "}" * 64}, "64 levels"),
    "aliases past the values": (doubling_aliases(50), "100,000 nodes"),
    "aliases past the nodes": (doubling_aliases(16), "100,000 nodes"),
    "a list parameter used often": (
        {"0.yaml": f"params: {{p: [{'1,' * 50_000}]}}\npattern: {{any: [{'{use: 1.yaml, with: {p: $p}},' * 30}]}}"}
        | {"1.yaml": "{params: {p: [1]}, pattern: {rows: {at: $p}}}"},
        "100,000 nodes",
    ),
    "aliases of long text": ({"0.yaml": f"name: &a {'x' * 400_000}\npattern: [{'*a,' * 1000}]"}, "100,000 nodes"),
    "doubling uses": (chain_of_files(30, "{any: [use: NEXT, use: NEXT]}"), "100,000 nodes"),
    "a chain of uses": (chain_of_files(200, "{use: NEXT}"), "64 levels"),
    "a cycle": ({"0.yaml": "pattern: {use: 1.yaml}", "1.yaml": "pattern: {use: ./0.yaml}"}, "0.yaml -> 1.yaml -> 0"),
}


@pytest.mark.parametrize("case", OVER_LIMITS)
def test_runaway_specs_are_refused_at_once(case, tmp_path):
    files, words = OVER_LIMITS[case]
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    start = time.process_time()
    error = refusal(spec.load, tmp_path / "0.yaml")
    assert time.process_time() - start < 5
    assert error.file.startswith(str(tmp_path))
    assert words in str(error)


SAMPLE = """\
params: {keys: 8, grid: [4, 4]}
causal: true
pattern:
  block: 2
  any:
    - &near {window: {last: $keys - 1}}
    - not: *near
    - {use: local, with: {keys: $keys}}
    - heads: [full, columns: {at: [0, -1]}, random: {per_row: 2, among: past}]
    - neighborhood: {grid: $grid, size: [3, 3]}
"""
SAMPLE_JSON = (
    '{\n\t"name": "\\ud83d\\ude42",\n\t"pattern": {"block": 2, "any": ["causal", {"rows": {"at": [1, 2]}}]}\n}'
)
SPLICES = [bytes([byte]) for byte in b"{}[],:-&*!$#?|>%'\"\\\n\t 019\x00\xff"] + [b"---\n", b"<<: ", b"null", b"1e99"]


def damaged(saved, rng):
    for _ in range(rng.randint(1, 3)):
        start, elsewhere = rng.randrange(len(saved) + 1), rng.randrange(len(saved) + 1)
        splice = rng.choice([b"", rng.choice(SPLICES), saved[elsewhere : elsewhere + rng.randint(1, 12)]])
        saved = saved[:start] + splice + saved[start + rng.choice([0, 1, len(splice)]) :]
    return saved


def test_damaged_specs_are_read_or_refused_with_their_place():
    rng, read = random.Random(0), 0
    for _ in range(3000):
        saved = damaged(rng.choice([SAMPLE, SAMPLE_JSON]).encode(), rng)
        try:
            pattern = spec.loads(saved)
        except lc.SpecError as error:
            assert error.file and (error.line or "UTF-" in error.problem), saved
        else:
            assert spec.loads(spec.dumps(pattern)) == pattern, saved
            read += 1
    assert 100 < read < 2000


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["dense.npy", "sparse.npz", "heads.npz"])
def test_damaged_matrix_files_are_refused_by_name(name, tmp_path):
    np.save(tmp_path / "dense.npy", np.eye(3, dtype=bool))
    sparse.save_npz(tmp_path / "sparse.npz", sparse.eye_array(3, format="csr"))
    np.savez(tmp_path / "heads.npz", format=b"coo", shape=(2, 3, 3), coords=[[1], [2], [0]], data=[1])
    (tmp_path / "model.yaml").write_text(f"pattern:\n  matrix: {{file: {name}}}")
    spec.load(tmp_path / "model.yaml")
    intact, rng, refused = (tmp_path / name).read_bytes(), random.Random(0), 0
    for saved in [b"", intact[:-1], *(damaged(intact, rng) for _ in range(150))]:
        (tmp_path / name).write_bytes(saved)
        try:
            spec.load(tmp_path / "model.yaml")
        except lc.SpecError as error:
            assert (error.line, error.field) == (2, "pattern.matrix.file") and name in error.problem
            refused += 1
    assert refused > 50


@pytest.mark.parametrize(
    ("node", "line", "field", "words"),
    [
        ("neighborhood:\n        size: [3]\n        grid: [9]", 7, "pattern.any[1].neighborhood.grid", "holds 9"),
        ("neighborhood: {size: [3], grid: $grid}", 1, "params.grid", "holds 7"),
        ("use: natten\n      with: {grid: [8, 8]}", 6, "pattern.any[1].with.grid", "holds 64"),
        ("matrix: {file: flat.npy}", 5, "pattern.any[1].matrix", "it is 3 x 3"),
        ("matrix: {file: heads.npy}", 5, "pattern.any[1].matrix", "it has 2 heads"),
    ],
)
def test_a_node_that_does_not_fit_the_call_names_its_place(node, line, field, words, tmp_path):
    np.save(tmp_path / "flat.npy", np.eye(3))
    np.save(tmp_path / "heads.npy", np.ones((2, 5, 5)))
    path = tmp_path / "model.yaml"
    path.write_text(f"params: {{grid: [7]}}\npattern:\n  any:\n    - causal\n    - {node}\n")
    pattern = spec.load(path)
    assert spec.loads(spec.dumps(pattern)).digest == pattern.digest
    for each in (pattern, copy.deepcopy(pattern)):
        with pytest.raises(lc.SpecError, match=words) as caught:
            lc.compile(each, 5)
        assert (caught.value.file, caught.value.line, caught.value.field) == (str(path), line, field)
