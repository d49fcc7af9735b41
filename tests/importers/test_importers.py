"""An imported spec allows what the config classes build, but for the differences that it reports."""

import json
import random
import re

import numpy as np
import pytest
import torch

import layoutc as lc
from command_line import facts, run, succeeds
from layoutc.cli.import_config import import_config
from layoutc.compat import deepspeed as ds
from processes import ROOT, run_python

HEADS = 5


@pytest.fixture
def imported(tmp_path):
    def import_settings(**settings):
        (tmp_path / "config.json").write_text(json.dumps(settings))
        found = facts(tmp_path / "config.json", command=import_config)
        return lc.loads(found["spec"]), found

    return import_settings


def tokens_of(config, length):
    return config.make_layout(length).numpy().repeat(config.block, 1).repeat(config.block, 2).astype(bool)


def random_options(rng, kind):
    """For a class's constructor, without random blocks."""
    options = {"block": rng.choice([1, 2, 3])}
    if kind != "Dense":
        options["attention"] = rng.choice(["unidirectional", "bidirectional"])
    if kind in ("Fixed", "Variable"):
        options["horizontal_global_attention"] = options["attention"] == "bidirectional" and rng.random() < 0.5
    if kind == "Fixed":
        width, groups = rng.randint(1, 3), rng.randint(1, 4)
        options |= {"num_global_blocks": width, "num_local_blocks": width * groups, "different_layout_per_head": True}
        options["num_different_global_patterns"] = rng.randint(1, groups)
    if kind == "Variable":
        options["local_window_blocks"] = [*rng.choices([0, 1, 2, 3, 18], k=rng.randint(0, 3)), rng.randint(1, 4)]
    if kind in ("Variable", "BSLongformer"):
        starts = options["global_block_indices"] = rng.choices([-9, -3, -1, 0, 0, 1, 5, 60], k=rng.randint(0, 3))
        if rng.random() < 0.6:
            options["global_block_end_indices"] = [start + rng.choice([1, 3, 18, 40]) for start in starts]
    if kind in ("BigBird", "BSLongformer", "LocalSlidingWindow"):
        options["num_sliding_window_blocks"] = rng.randint(0, 6)
    if kind == "BigBird":
        options |= {"num_random_blocks": 0, "num_global_blocks": rng.randint(0, 3)}
    return options


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "trials"),
    [("Dense", 1), ("Fixed", 50), ("Variable", 60), ("BigBird", 10), ("BSLongformer", 30), ("LocalSlidingWindow", 8)],
)
def test_the_spec_is_the_layout_but_for_what_is_reported(imported, kind, trials):
    rng = random.Random(kind)
    for _ in range(trials):
        options, blocks = random_options(rng, kind), rng.randint(9, 40)
        pattern, found = imported(sparse_config_cls=f"deepspeed:{kind}SparsityConfig", sparse_attention=options)
        config, differences = getattr(ds, f"{kind}SparsityConfig")(HEADS, **options), found["differences"]
        length = blocks * config.block
        longer = length * config.num_local_blocks if "last_window" in differences else length
        expected = tokens_of(config, longer)[:, :length, :length]
        layout = lc.compile(pattern, length, heads=HEADS)
        assert np.array_equal(layout.token_mask(), np.tril(expected) if "causal" in differences else expected), options
        if "later blocks" not in differences.get("causal", ""):
            assert np.array_equal(layout.block_mask(config.block), expected[:, :: config.block, :: config.block])


def test_the_usual_bert_config_is_the_suites_spec(imported):
    section = {"different_layout_per_head": True, "num_different_global_patterns": 4, "num_random_blocks": 1}
    pattern, found = imported(train_batch_size=8, sparse_attention=section)
    assert pattern == lc.load(ROOT / "benchmarks" / "suite" / "ds_fixed.yaml")
    assert (found["format"], list(found["differences"])) == ("deepspeed", ["last_window"])
    assert found["notes"] == ["in mode fixed, DeepSpeed ignores 'num_random_blocks', and so does the spec."]


def test_a_mode_and_a_class_have_different_defaults(imported):
    plain = lc.window(before=1, after=1) | lc.global_(first=1)
    pattern, found = imported(sparse_attention={"mode": "bigbird", "attention": "unidirectional"})
    assert (pattern, found["differences"]) == (lc.block(16, plain), {})
    assert "is bidirectional" in found["notes"][1]

    section = {"num_heads": 12, "different_layout_per_head": True}
    pattern, found = imported(sparse_config_cls="nowhere.at_all:BigBirdSparsityConfig", sparse_attention=section)
    assert pattern == lc.block(16, plain | lc.random(1, per_head=True))
    assert (found["format"], list(found["differences"])) == ("model_config", ["random"])
    assert "'nowhere.at_all' is not imported" in found["notes"][0]


def test_neox_layers_are_their_classes_under_a_causal_mask(imported):
    section = {"block": 2, "num_local_blocks": 6, "num_global_blocks": 2, "num_random_blocks": 0}
    listing = [[["global", "local"], 2], [["sparse_fixed", "sparse_variable", "bigbird", "bslongformer"], 1]]
    ignored = {"attention": "bidirectional", "horizontal_global_attention": True}
    pattern, found = imported(**{"attention-config": listing, "num-layers": 8, "sparsity_config": section | ignored})
    shared = {"num_heads": 1, "block": 2, "attention": "unidirectional"}
    configs = [
        ds.DenseSparsityConfig(1),
        ds.LocalSlidingWindowSparsityConfig(num_sliding_window_blocks=6, **shared),
    ] * 2
    configs += [
        ds.FixedSparsityConfig(num_local_blocks=6, num_global_blocks=2, **shared),
        ds.VariableSparsityConfig(**shared),
        ds.BigBirdSparsityConfig(num_random_blocks=0, num_global_blocks=2, **shared),
        ds.BSLongformerSparsityConfig(**shared),
    ]
    for layer, config in enumerate(configs):
        assert np.array_equal(lc.compile(pattern, 48, layer=layer).token_mask(), np.tril(tokens_of(config, 48))), layer
    assert (found["format"], list(found["differences"])) == ("gpt_neox", ["last_window"])
    assert "'attention', 'horizontal_global_attention'" in found["notes"][0]


@pytest.mark.parametrize(
    ("section", "blocks"),
    [
        (None, 3),
        ({}, 3),
        ({"num_sliding_window_blocks": 8}, 5),
        ({"num_sliding_window_blocks": 8, "num_local_blocks": 2}, 2),
    ],
)
@pytest.mark.parametrize(
    "listing", [[[["local", "global"], "all"]], [[["local", "global"], 3]], ["local", "global"] * 2]
)
def test_neox_repeats_are_folded_and_local_finds_its_width(imported, listing, section, blocks):
    pattern, found = imported(attention_config=listing, sparsity_config=section)
    assert pattern == lc.layers(lc.block(16, lc.window(last=blocks)), lc.full()) & lc.causal(tokens=True)
    assert found["differences"] == {}


def test_neox_bigbird_draws_from_the_past(imported):
    pattern, found = imported(attention_config=["bigbird"], sparsity_config={"block": 1})
    parts = lc.window(last=2) | lc.global_(first=1) | lc.random(1, among="past")
    assert (pattern, list(found["differences"])) == (parts & lc.causal(tokens=True), ["random"])


def test_the_fix_for_random_blocks_gives_the_modules_layout():
    master_layout = ds.BigBirdSparsityConfig(2, different_layout_per_head=True).make_layout(128)
    layout = lc.compile(lc.block(16, lc.matrix(master_layout)), 128, heads=2)
    assert torch.equal(torch.tensor(layout.block_mask(16)).long(), master_layout)


def test_the_spec_goes_to_stdout_and_the_differences_to_stderr(tmp_path):
    path = tmp_path / "ds_config.json"
    path.write_text('{"sparse_attention": {"mode": "variable", "attention": "unidirectional", "num_random_blocks": 1}}')
    outcome = run(path, command=import_config)
    assert outcome.out == facts(path, command=import_config)["spec"]
    assert re.fullmatch(r"warning: .*random blocks.*\nwarning: .*token by token.*later blocks\.\n", outcome.err)


def test_the_manuals_example_is_what_the_command_prints(tmp_path):
    page = (ROOT / "docs" / "migration.md").read_text()
    config, spec = re.search(r"\$ cat ds_config.json\n(.*?)\$ layoutc import .*?\n(.*?)```", page, re.DOTALL).groups()
    (tmp_path / "ds_config.json").write_text(config)
    assert succeeds("import", tmp_path / "ds_config.json") == spec
    assert (
        run_python(f"""
        import json, sys
        from command_line import succeeds
        assert succeeds("import", {str(tmp_path / "ds_config.json")!r}) == {spec!r}
        print(json.dumps([name for name in ("torch", "triton", "hjson") if name in sys.modules]))
    """)
        == []
    )
