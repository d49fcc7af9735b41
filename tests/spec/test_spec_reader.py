"""What a correct spec means, however it was saved."""

import codecs
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

import layoutc as lc
from layoutc import spec

NODES = {
    "full": lc.full(),
    "causal": lc.causal(),
    "{block: 4, full: }": lc.block(4, lc.full()),
    "{block: 4, causal: {}}": lc.block(4, lc.causal()),
    "{block: 4, causal: {tokens: true}}": lc.block(4, lc.causal(tokens=True)),
    "window: {last: 5}": lc.window(last=5),
    "window: {after: 2}": lc.window(before=0, after=2),
    "window: {before: 1, after: 2, dilation: 3}": lc.window(before=1, after=2, dilation=3),
    "chunks: {size: 8}": lc.chunks(8),
    "stride: {every: 8}": lc.stride(8),
    "columns: {first: 2}": lc.columns(first=2),
    "rows: {at: [3, -1]}": lc.rows(at=[-1, 3]),
    "global: {every: 8, offset: 3, width: 2, shift_per_head: -1}": lc.global_(
        every=8, offset=3, width=2, shift_per_head=-1
    ),
    "random: {per_row: 2, seed: 18446744073709551615, per_head: true, among: past}": lc.random(
        2, seed=2**64 - 1, per_head=True, among="past"
    ),
    "neighborhood: {grid: [9, 8], size: [3, 1], dilation: [2, 1], edges: clip}": lc.neighborhood(
        [9, 8], [3, 1], dilation=[2, 1], edges="clip"
    ),
    "any: [causal, full]": lc.causal() | lc.full(),
    "all: [causal, not: full]": lc.causal() - lc.full(),
    "heads: [causal, full]": lc.heads(lc.causal(), lc.full()),
    "layers: [causal, full]": lc.layers(lc.causal(), lc.full()),
    "{use: local, with: {keys: 3}, block: 2}": lc.block(2, lc.window(last=3)),
    "any: [&near {window: {last: 2}}, not: *near, {<<: *near, block: 2}]": lc.any(
        lc.window(last=2), ~lc.window(last=2), lc.block(2, lc.window(last=2))
    ),
}


@pytest.mark.parametrize("node", NODES)
def test_each_node_equals_its_constructor(node):
    assert spec.loads(f"pattern:\n  {node}") == NODES[node]


CLEAN = """\
# Fenêtre récente
name: streaming \N{SLIGHTLY SMILING FACE}
version: 1
params: {keys: 32}
causal: true
pattern:
  any:
    - window: {last: $keys}
    - random: {per_row: 1, among: past}
"""
MEANING = (lc.window(last=32) | lc.random(1, among="past")) & lc.causal()
AS_DATA = yaml.safe_load(CLEAN)
SAVED = {
    "utf-8 with a mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 big-endian": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
    "utf-16 without a mark": CLEAN.encode("utf-16-le"),
    "windows-1252": CLEAN.encode("cp1252", errors="ignore"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "document markers": f"---\n{CLEAN}---\n".encode(),
    "Yes": CLEAN.replace("true", "Yes").encode(),
    "quoted boolean": CLEAN.replace("true", "'TRUE'").encode(),
    "quoted number": CLEAN.replace("32", '"32"').encode(),
    "float": CLEAN.replace("32", "32.0").encode(),
    "exponent": CLEAN.replace("32", "3.2e1").encode(),
    "hexadecimal": CLEAN.replace("32", "0x20").encode(),
    "capitals": CLEAN.upper().encode(),
    "json": json.dumps(AS_DATA).encode(),
    "json with tabs": json.dumps(AS_DATA, indent="\t", ensure_ascii=False).encode(),
    "json without spaces": json.dumps(AS_DATA, separators=(",", ":")).encode(),
    "json with colons on the next line": json.dumps(AS_DATA, separators=(",", "\n:")).encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_files_as_people_save_them(form, tmp_path):
    (tmp_path / "model.yaml").write_bytes(SAVED[form])
    assert spec.load(tmp_path / "model.yaml") == MEANING


def test_causal_switch_stays_on_tokens_and_binds_its_own_spec():
    used = spec.loads("pattern: {block: 4, any: [{use: chunked, with: {size: 2}}, rows: {first: 1}]}")
    assert used == lc.block(4, lc.chunks(2) & lc.causal(tokens=True) | lc.rows(first=1))
    assert used != lc.block(4, lc.chunks(2) & lc.causal() | lc.rows(first=1))
    assert spec.loads("{causal: no, pattern: full}") == lc.full()


def test_parameters_of_every_type():
    text = """
    params: {side: 8, size: [3, 3], edges: shift, masked: false, block: 1}
    causal: $masked
    pattern:
      block: $block
      neighborhood: {grid: [$side, $side + 1], size: $size, edges: $edges}
    """
    assert spec.loads(text) == lc.neighborhood([8, 9], [3, 3])
    overridden = spec.loads(text, side=np.int64(4), size=np.array([1, 3]), edges="clip", masked=True, block="2")
    assert overridden == lc.block(2, lc.neighborhood([4, 5], [1, 3], edges="clip")) & lc.causal()


@pytest.mark.parametrize(("written", "offset"), [("-$a", -7), ("$a-$b", 10), ("1 - $a + $b - 2", -11)])
def test_sums(written, offset):
    text = f"params: {{a: 7, b: -3}}\npattern:\n  columns: {{every: 64, offset: {written}}}"
    assert spec.loads(text) == lc.columns(every=64, offset=offset)


def test_parameters_may_share_the_name_of_an_argument():
    assert spec.loads("{params: {text: 1}, pattern: {chunks: {size: $text}}}", text=5) == lc.chunks(5)


def test_paths_start_from_the_spec_that_holds_them(tmp_path):
    (tmp_path / "parts").mkdir()
    np.save(tmp_path / "parts" / "a$b.npy", np.eye(3))
    (tmp_path / "parts" / "part.yaml").write_text(
        "params: {n: 1}\npattern: {any: [matrix: {file: a$b.npy}, chunks: {size: $n}]}"
    )
    (tmp_path / "model.yaml").write_text(
        "params: {n: 4}\npattern: {heads: [{use: parts/part.yaml, with: {n: $n + 1}}, use: parts/part.yaml]}"
    )
    eye = lc.matrix(np.eye(3))
    assert spec.use(tmp_path / "model.yaml") == lc.heads(eye | lc.chunks(5), eye | lc.chunks(1))


def test_a_preset_wins_over_a_file_unless_a_path_is_given(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("local").write_text("pattern: full")
    assert spec.load("local", keys=2) == lc.window(last=2)
    assert spec.load("./local") == spec.load(Path("local")) == lc.full()


def test_each_load_sees_the_files_as_they_are_now(tmp_path):
    (tmp_path / "model.yaml").write_text("pattern: {matrix: {file: mask.npy}}")
    np.save(tmp_path / "mask.npy", np.eye(3))
    before = spec.load(tmp_path / "model.yaml")
    np.save(tmp_path / "mask.npy", np.ones((3, 3)))
    assert spec.load(tmp_path / "model.yaml") == lc.matrix(np.ones((3, 3)))
    assert np.array_equal(before.data.heads[0].toarray(), np.eye(3))


def test_reading_imports_neither_torch_nor_triton():
    script = "import sys, layoutc.spec as s; s.dumps(s.load('bigbird')); print({'torch', 'triton'} & set(sys.modules))"
    run = subprocess.run([sys.executable, "-c", script], cwd=Path(lc.__file__).parents[1], capture_output=True)
    assert run.stdout.strip() == b"set()", run.stderr


def test_k_and_m_are_powers_of_two(tmp_path):
    text = "params: {keys: 4k}\npattern: {any: [window: {last: $keys - 1K + 1}, columns: {at: [-1k, 1M]}]}"
    assert spec.loads(text) == lc.window(last=3073) | lc.columns(at=[-1024, 1 << 20])
    assert spec.load("local", keys="2k") == spec.load("local", keys=2048)
    (tmp_path / "4k").write_text("pattern: full")
    (tmp_path / "model.yaml").write_text("params: {part: 4k}\npattern: {use: $part}")
    assert spec.load(tmp_path / "model.yaml") == lc.full()
    for unclear in ("1.5k", "4 k", "4kb", "04k"):
        with pytest.raises(lc.SpecError, match="as in 4k"):
            spec.load("local", keys=unclear)
