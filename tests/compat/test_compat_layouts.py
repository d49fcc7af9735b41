"""The config classes give the layouts of DeepSpeed and torch_blocksparse, and read ds_config.json as DeepSpeed does."""

import base64
import builtins
import json
import random
import zlib

import numpy as np
import pytest
import torch

from layoutc.compat import deepspeed as ds
from layoutc.compat import torch_blocksparse as tb
from processes import ROOT, run_python

# Recorded by running the two libraries' own layout code.
RECORDED = json.loads((ROOT / "tests" / "data" / "compat_layouts.json").read_text())


def construct(case):
    """A function from a length to the layout."""
    keywords = dict(case["kwargs"])
    if case["library"] == "deepspeed":
        return getattr(ds, case["config"])(**keywords).make_layout
    heads = keywords.pop("num_heads")
    if case["config"] == "SparsityConfig":
        module = tb.DeepSpeedSparseSelfAttention(tb.SparsityConfig(**keywords))
        return lambda length: module.get_ops(heads, length)[0].layout
    module = tb.MultiheadAttention(heads, heads, tb.MultiheadAttention.SparsityInfo(**keywords))
    return lambda length: module.get_ops(length)[0].layout


@pytest.mark.filterwarnings("ignore:attention=", "ignore:vertsize=")
@pytest.mark.parametrize("case", RECORDED, ids=[f"{nth}-{case['config']}" for nth, case in enumerate(RECORDED)])
def test_recorded_case(case):
    error = ValueError if case.get("accidental") else getattr(builtins, case.get("raises", "None"))
    if case.get("stage") == "init":
        with pytest.raises(error):
            construct(case)
        return
    before = random.getstate()
    make_layout = construct(case)
    if case["random_seed"] is not None:
        assert random.getstate() == before
        random.seed(case["random_seed"])
    if error:
        with pytest.raises(error):
            make_layout(case["seq_len"])
        return

    layout = make_layout(case["seq_len"])
    assert (layout.dtype, list(layout.shape)) == (torch.int64, case["shape"])
    bits = np.unpackbits(np.frombuffer(zlib.decompress(base64.b64decode(case["bits"])), np.uint8))
    assert np.array_equal(layout.flatten(), bits[: layout.numel()])
    if case["random_seed"] is None:
        assert random.getstate() == before
    else:
        assert random.random() == case["next_random"]


@pytest.mark.parametrize(
    ("starts", "ends", "columns"),
    [([-9], [-4], [0, 1]), ([-9], [-7], []), ([-2], [3], []), ([-2], [9], [4, 5]), ([-6, 6], None, [0])],
)
def test_listed_spans_wrap_once_and_are_clipped(starts, ends, columns):
    config = ds.VariableSparsityConfig(1, 1, False, 0, [1], starts, ends)
    expected = torch.eye(6, dtype=torch.int64)
    expected[:, columns] = 1
    assert torch.equal(config.make_layout(6)[0], expected)


def test_unidirectional_windows_keep_the_random_blocks_above_the_diagonal():
    config = ds.VariableSparsityConfig(1, 1, num_random_blocks=4, attention="unidirectional")
    assert config.make_layout(4).all()


def test_a_subclass_overrides_a_part():
    class WithoutGlobals(ds.FixedSparsityConfig):
        def set_global_layout(self, h, layout):
            return layout

    expected = torch.block_diag(torch.ones(4, 4), torch.ones(2, 2)).long().expand(3, 6, 6)
    assert torch.equal(WithoutGlobals(3).make_layout(96), expected)


def test_instances_share_no_default_list():
    ds.VariableSparsityConfig(1).global_block_indices.append(3)
    assert ds.VariableSparsityConfig(1).global_block_indices == [0]


@pytest.mark.parametrize(
    ("kind", "acts_as"),
    [(ds.BSLongformerSparsityConfig, "bidirectional"), (ds.LocalSlidingWindowSparsityConfig, "unidirectional")],
)
def test_a_misspelt_direction_is_kept_with_a_warning(kind, acts_as):
    with pytest.warns(UserWarning, match=f"'causal'.*acts as '{acts_as}'"):
        assert torch.equal(kind(1, attention="causal").make_layout(96), kind(1, attention=acts_as).make_layout(96))


def test_narrow_stripes_are_kept_with_a_warning():
    with pytest.warns(UserWarning, match="one block wide"):
        tb.MultiheadAttention.SparsityInfo("fixed", 16, vertsize=2)
    with pytest.warns(UserWarning, match="one block wide"):
        assert tb.attention.make_layout(1, 8, "fixed", 4, False, 1, 2)[0, 0].tolist() == [1, 1, 1, 1, 0, 0, 1, 0]


@pytest.mark.parametrize("arguments", [(6, "fixed", 4, True, 1, 1), (8, "fixed", 4, True, 5, 1), (8, None, 4, 0, 1, 1)])
def test_what_corrupted_memory_is_refused(arguments):
    with pytest.raises(ValueError, match=r"stride|mode"):
        tb.MultiheadAttention._make_layout(2, *arguments)


@pytest.mark.long
def test_configs_need_no_torch_until_a_layout_is_made_and_never_triton():
    assert run_python("""
        import json, sys
        sys.modules["triton"] = None
        from layoutc.compat.deepspeed import FixedSparsityConfig
        config = FixedSparsityConfig(2)
        print(json.dumps(["torch" in sys.modules, config.make_layout(64).shape]))
    """) == [False, [2, 4, 4]]


@pytest.mark.parametrize(
    ("section", "expected"),
    [
        ({"mode": "dense", "different_layout_per_head": True}, {}),
        (
            {"mode": "bigbird", "num_global_blocks": 2, "num_local_blocks": 9},
            {
                "different_layout_per_head": False,
                "num_random_blocks": 0,
                "num_sliding_window_blocks": 3,
                "num_global_blocks": 2,
            },
        ),
        (
            {"mode": "bslongformer", "attention": "bidirectional"},
            {
                "different_layout_per_head": False,
                "num_sliding_window_blocks": 3,
                "global_block_indices": [0],
                "global_block_end_indices": None,
            },
        ),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_section_gets_its_modes_keys_and_defaults(section, expected):
    found = ds.DeepSpeedConfig({"sparse_attention": section}).sparse_attention
    assert found == {"mode": section["mode"], "block": 16} | expected


def test_a_dropped_direction_is_reported():
    with pytest.warns(UserWarning, match="drops attention='unidirectional'"):
        config = ds.DeepSpeedConfig({"sparse_attention": {"mode": "bigbird", "attention": "unidirectional"}})
    assert config.sparsity_config(2).attention == "bidirectional"


def test_a_missing_section_and_an_unknown_mode():
    assert ds.DeepSpeedConfig({}).sparse_attention is None
    with pytest.raises(NotImplementedError, match="'Fixed'"):
        ds.DeepSpeedConfig({"sparse_attention": {"mode": "Fixed"}})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_is_read_as_hjson(tmp_path, encoding):
    pytest.importorskip("hjson")
    path = tmp_path / "ds_config.json"
    path.write_text('{ // café\n"sparse_attention": {"block": 32,\n"global_block_end_indices": None,\n},\n}', encoding)
    config = ds.DeepSpeedConfig(path).sparsity_config(2)
    assert vars(config) == vars(ds.FixedSparsityConfig(2, 32))


@pytest.mark.parametrize("text", ['{"a": 1, "a": 2}', '{"a": 1, "a": 2,}', "{ /* ", "[1]", "[" * 100_000], ids=range(5))
def test_a_bad_file_is_refused_by_name(tmp_path, text):
    pytest.importorskip("hjson")
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(ValueError, match=r"bad\.json"):
        ds.DeepSpeedConfig(tmp_path / "bad.json")
