"""Configs as people save them, and as nobody should."""

import importlib.util
import json
import random

import pytest

import layoutc as lc
from command_line import fails, run
from layoutc.cli.import_config import import_config
from layoutc.importers.formats import import_file

needs_hjson = pytest.mark.skipif(not importlib.util.find_spec("hjson"), reason="needs hjson")

DS_CONFIG = """{
  "output": "http://example.invalid/*#'",
  "sparse_attention": {
    "mode": "variable",
    "block": 32,
    "local_window_blocks": [2, 4],
    "global_block_end_indices": null,
    "horizontal_global_attention": true
  }
}
"""
MODEL_CONFIG = """{
  "sparse_config_cls": "deepspeed.ops.sparse_attention:BSLongformerSparsityConfig",
  "sparse_attention": {"num_heads": 2, "global_block_indices": [0, -4], "global_block_end_indices": [2, -1]}
}
"""
NEOX_CONFIG = """# It's "sparse"
{
  "num_layers": 4,  # of the model
  "attention_config": [[["sparse_fixed", "global"], 2]],
  "sparsity_config": {"block": 32, "num_local_blocks": 8,},
}
"""


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (tmp_path / "config").write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / "config"

    return save


@pytest.mark.parametrize("text", [DS_CONFIG, MODEL_CONFIG, NEOX_CONFIG], ids=["deepspeed", "model", "neox"])
@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: f"# café “x”\n{text}".encode("cp1252"),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: f"---\n{text}",
        lambda text: text.replace("  ", "\t"),
        lambda text: text.replace("32", '"32"').replace("true", "Yes").replace("null", "None"),
        lambda text: text.replace("32", "32.0").replace("sparse_", "Sparse_").replace("block", "BLOCK"),
        lambda text: "// it's {\n" + text.replace(",\n", ', /* "a"\n*/ // b\n').replace("\n}", "\n}#"),
        lambda text: text.replace('"block": ', "block:"),
        lambda text: text.replace("]", ",]").replace("  ", "\t"),
        lambda text: text.replace('"', "'") if "'" not in text else text,
    ],
)
def test_a_file_reads_like_the_clean_one(saved, text, change):
    assert import_file(saved(change(text))) == import_file(saved(text))


@pytest.mark.parametrize(
    "text",
    [
        "sparse_attention:\n  mode: variable\n  block: 32\n  local_window_blocks: [2, 4]\n"
        "  horizontal_global_attention: on\n",
        pytest.param(DS_CONFIG.replace(",\n", "\n").replace("null", "None,"), marks=needs_hjson),
        pytest.param(DS_CONFIG.replace('"output"', '"labels": {"a": 0, "A": 1}, "output"'), marks=needs_hjson),
        pytest.param(
            DS_CONFIG.replace('"output"', '"a": 0, "A": 1, "output"').replace("true", "1.0"), marks=needs_hjson
        ),
    ],
    ids=["yaml", "hjson", "labels that differ in case", "Hjson's numbers in JSON"],
)
def test_other_syntaxes(saved, text):
    assert import_file(saved(text)) == import_file(saved(DS_CONFIG))


def test_a_false_that_deepspeed_takes_for_true_is_noted(saved):
    found = import_file(saved(DS_CONFIG.replace("true", "False")))
    assert found.pattern == import_file(saved(DS_CONFIG.replace("true", "false"))).pattern
    assert ["which is true" in note for note in found.notes] == [True]


def section(**entries):
    return json.dumps({"sparse_attention": entries}, indent=1)


def model(name, **entries):
    return json.dumps({"sparse_config_cls": f"deepspeed:{name}SparsityConfig", "sparse_attention": entries})


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
REFUSED = [
    ("", "the config is empty"),
    ("// nothing\n{}", "no sparse attention settings"),
    ("[1]", "expected a mapping"),
    ("a: &a [*a]", "refers to a value that contains it"),
    (ALIASES, "passes the limit"),
    ("{a: " + "[" * 100_000, "nests deeper"),
    ("#" * (2 << 20), "larger than the limit of 1 MiB"),
    ("a: !!python/object/apply:os.getcwd []", "has no meaning in a config"),
    (b"\x00\x01\x02\x03\x04", "UTF-16"),
    ("{a: t" + "," * 500_000, "not valid YAML or JSON"),
    pytest.param(DS_CONFIG[:-10], "not valid YAML or JSON", marks=needs_hjson),
    pytest.param(
        '{"sparse_attention": {"block": 16,\n"block": 32}}', ":2: sparse_attention.block: dup", marks=needs_hjson
    ),
    (section(mode="big_bird"), ":3: sparse_attention.mode: there is no pattern for the mode 'big_bird'. Did you mean"),
    (section(block="auto"), "expected a whole number, got 'auto'"),
    (section(block=0), "from 1 to"),
    (section(block="1,024"), "is ambiguous"),
    (section(num_heads=12), "no sparse_config_cls"),
    (section(num_global_blocks=3), "num_global_blocks=3 must divide num_local_blocks=4"),
    (section(attention="causal"), "expected 'unidirectional' or 'bidirectional'"),
    (section(mode="variable", local_window_blocks=[]), "must end in a positive size"),
    (section(mode="variable", global_block_indices=[-(10**7)], global_block_end_indices=[-1]), "limit of 100,000"),
    (section(num_local_blocks=10**7, different_layout_per_head=True, num_different_global_patterns=10**6), "limit of"),
    (model("Strided"), "no code is imported"),
    (model("Fixed", num_local_block=2), "Did you mean `num_local_blocks`?"),
    (model("BigBird", attention="unidirectional", num_random_blocks=2), "Use 0 or 1"),
    (model("BSLongformer", attention="Unidirectional"), "takes it for 'bidirectional'"),
    ("attention_config: [local]\nsparse_attention: {}", "is ambiguous beside"),
    ("attention_config: [gmlp]", "no pattern for the layer type 'gmlp'"),
    ("attention_config: [[[local], 3]]\nnum_layers: 4", "lists 3 layers, but num_layers=4"),
    ("attention_config: [[[local, global], all]]\nnum_layers: 3", "not a multiple of its 2 types"),
    ("attention_config: [[[local], 1], [[global], all]]", "fills every layer"),
    ("attention_config: [[[local], 10000000]]", "limit of 100,000"),
]


@pytest.mark.parametrize(("content", "message"), REFUSED, ids=range(len(REFUSED)))
def test_a_refusal_names_the_file_and_the_cause(saved, content, message):
    path = saved(content)
    said = fails(path, command=import_config)
    assert said.startswith(f"error: {path}") and message in said


def test_what_is_no_file(tmp_path):
    assert "not a regular file" in fails(tmp_path, command=import_config)
    assert "no such file" in fails(tmp_path / "missing", command=import_config)


@pytest.mark.parametrize(
    "build", [lambda text: section(mode="bigbird", **{text: 1}), lambda text: section(mode=text), model]
)
def test_text_from_a_config_stays_text(saved, build):
    outcome = run(saved(build("[bold]\x1b]0;x\x07\npattern: full")), command=import_config)
    assert outcome.err.count("\n") == 1 and outcome.err.strip().isprintable()
    assert "full" not in outcome.out


@needs_hjson
@pytest.mark.parametrize("text", [DS_CONFIG, MODEL_CONFIG, NEOX_CONFIG], ids=["deepspeed", "model", "neox"])
def test_a_damaged_file_gives_a_spec_or_a_refusal(saved, text):
    rng, outcomes = random.Random(0), set()
    scraps = [
        *"{}[],:\"'#-\\\n\t &*!0",
        "//",
        "/*",
        "'''",
        "null",
        "1e999",
        "9" * 30,
        "-1",
        "[]",
        "{}",
        "\\ud800",
        "all",
    ]
    for _ in range(250):
        damaged = text
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(damaged))
            damaged = damaged[:at] + rng.choice(scraps) + damaged[at + rng.choice([0, 1, 2, 8]) :]
        path = saved(damaged)
        try:
            pattern = import_file(path).pattern
        except lc.SpecError as error:
            assert error.file == str(path) and str(error).isprintable(), damaged
            outcomes.add("refused")
        else:
            assert lc.loads(lc.dumps(pattern)) == pattern, damaged
            outcomes.add("read")
    assert outcomes == {"read", "refused"}
