"""What release 0.1.0 wrote or read, in data/stored/. Users hold such files: add samples, and never rewrite one."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import layoutc as lc
import reference
from layoutc.compat import deepspeed, torch_blocksparse
from processes import ROOT

FOLDER = ROOT / "tests" / "data" / "stored"


def stored_mask(name):
    with np.load(FOLDER / "masks.npz") as masks:
        return masks[name]


@pytest.mark.parametrize("name", ["every_node.yaml", "saved.yaml", "saved.json"])
def test_a_spec_allows_the_same_pairs(name):
    """`lc.save` wrote the last two from the first."""
    pattern, expected = lc.load(FOLDER / name), stored_mask("every_node")
    for layer, mask in enumerate(expected):
        np.testing.assert_array_equal(lc.compile(pattern, 60, heads=2, layer=layer).token_mask(), mask, f"{layer=}")


def test_presets_keep_their_meaning_and_defaults():
    for name, spec in json.loads((FOLDER / "presets.json").read_text()).items():
        assert lc.load(name) == lc.loads(spec), name


def test_a_layout_file_allows_the_same_pairs_and_serves_attention():
    """It has two plans, reordered passes, a matrix, a layer and fewer queries than keys."""
    layout, mask = lc.Layout.load(FOLDER / "reordered.layout"), stored_mask("reordered")
    assert (layout.seq_len, layout.kv_len, layout.q_offset, layout.heads, layout.layer) == (130, 150, 20, 2, 1)
    np.testing.assert_array_equal(layout.token_mask(), mask)
    np.testing.assert_array_equal(lc.compile(layout.pattern, 130, 2, 150, layer=1).token_mask(), mask)
    q, k, v = reference.random_inputs(1, 2, 130, 16, keys=150)
    reference.check_attention(q, k, v, layout, mask)


def bert():
    sparsity = deepspeed.BigBirdSparsityConfig(2, block=4, different_layout_per_head=True)
    config = SimpleNamespace(hidden_size=8, num_attention_heads=2)
    return deepspeed.BertSparseSelfAttention(config, sparsity, max_seq_length=32)


def blocksparse():
    return torch_blocksparse.MultiheadAttention(8, 2, torch.eye(2, dtype=torch.int64).repeat(2, 1, 1), 16)


# How to build each module, and how to call it.
MODULES = {
    "multihead": (lambda: lc.nn.MultiheadAttention(8, 2, lc.random(4, seed=1)), lambda f, x: f(x, x, x)[0]),
    "multihead_kdim": (
        lambda: lc.nn.MultiheadAttention(8, 2, lc.window(last=5), kdim=4, vdim=4),
        lambda f, x: f(x, x[..., :4], x[..., 4:])[0],
    ),
    "deepspeed_bert": (bert, lambda f, x: f(x.transpose(0, 1), None)),
    "torch_blocksparse": (blocksparse, lambda f, x: f(x, x, x, need_weights=False)[0]),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", MODULES)
def test_a_state_dict_loads_and_gives_the_same_output(name):
    stored, (build, call) = torch.load(FOLDER / f"{name}.pt", weights_only=True), MODULES[name]
    module = build()
    module.load_state_dict(stored["state_dict"], strict=True)
    torch.testing.assert_close(call(module, stored["input"]), stored["output"])
