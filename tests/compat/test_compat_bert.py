"""DeepSpeed's BERT layer and the helpers that put it into a model."""

import copy
import random
import runpy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from compat_reference import assert_same, dense_attention, precise, token_mask
from layoutc.compat import deepspeed as ds
from layoutc.compat.deepspeed import SparseAttentionUtils as Utils
from processes import ROOT

CONFIG = SimpleNamespace(hidden_size=12, num_attention_heads=3)


def dense_layer(layer, x, layout, *terms):
    q, k, v = (part(x).view(*x.shape[:2], 3, 4).transpose(1, 2) for part in (layer.query, layer.key, layer.value))
    return dense_attention(q, k, v, layout, 16, *terms).transpose(1, 2).reshape(x.shape)


def test_the_default_layer_has_the_models_heads_and_deepspeeds_keys():
    layer, x, mask = ds.BertSparseSelfAttention(CONFIG).double(), precise(2, 128, 12), precise(2, 1, 1, 128)
    keys = [f"{part}.{name}" for part in ("query", "key", "value") for name in ("weight", "bias")]
    assert list(layer.state_dict()) == [*keys, "sparse_self_attention.master_layout"]
    assert layer.sparse_self_attention.master_layout.shape == (3, 128, 128)
    expected = dense_layer(layer, x, ds.FixedSparsityConfig(3).make_layout(128), mask)
    assert_same(layer(x, mask), expected, list(layer.parameters()))


def test_the_heads_must_divide_the_width():
    with pytest.raises(ValueError, match=r"=12.*=5"):
        ds.BertSparseSelfAttention(SimpleNamespace(hidden_size=12, num_attention_heads=5))


def test_an_input_longer_than_the_buffer_gets_the_configs_layout():
    config, x = ds.VariableSparsityConfig(3, global_block_indices=[-1]), precise(1, 160, 12)
    layer = ds.BertSparseSelfAttention(CONFIG, config, max_seq_length=96).double()
    assert_same(layer(x, None), dense_layer(layer, x, config.make_layout(160)))
    assert layer.sparse_self_attention.master_layout.shape == (3, 6, 6)


def test_a_random_layout_is_extended_alike_in_every_run():
    first, second = (
        ds.BertSparseSelfAttention(CONFIG, ds.BigBirdSparsityConfig(3), max_seq_length=96).sparse_self_attention
        for _ in range(2)
    )
    second.load_state_dict(first.state_dict())
    state = random.getstate()
    longer = first.get_layout(320)
    assert random.getstate() == state
    assert torch.equal(longer[:, :6, :6], first.master_layout)
    random.seed(5)
    assert torch.equal(second.get_layout(320), longer)


def test_every_draw_keeps_its_corner():
    """A buffer of 4 blocks has so few draws that some equal any other."""
    for seed in range(40):
        random.seed(seed)
        layer = ds.BertSparseSelfAttention(CONFIG, ds.BigBirdSparsityConfig(3), max_seq_length=64).sparse_self_attention
        for blocks in range(5, 10):
            assert torch.equal(layer.get_layout(16 * blocks)[:, :4, :4], layer.master_layout), (seed, blocks)


def toy_model(name, rows):
    embeddings = SimpleNamespace(position_embeddings=nn.Embedding(rows, 2))
    layers = [SimpleNamespace(attention=SimpleNamespace(self=ds.BertSparseSelfAttention(CONFIG))) for _ in range(2)]
    backbone = SimpleNamespace(embeddings=embeddings, encoder=SimpleNamespace(layer=layers))
    return SimpleNamespace(config=copy.copy(CONFIG), **{name: backbone}), backbone


@pytest.mark.parametrize(("name", "rows"), [("bert", [0, 1, 2, 3, 4, 0, 1]), ("roberta", [0, 1, 2, 3, 4, 2, 3, 4, 2])])
def test_every_new_position_is_initialised(name, rows):
    model, backbone = toy_model(name, 5)
    table = backbone.embeddings.position_embeddings
    old = table.weight.detach().clone()
    assert Utils.extend_position_embedding(model, 7) is model
    assert torch.equal(table.weight, old[rows])
    assert model.config.max_position_embeddings == len(rows)
    with pytest.raises(AssertionError, match=r"=7.* 7 positions"):
        Utils.extend_position_embedding(model, 7)


def test_replaced_layers_share_the_old_projections():
    (model, backbone), config = toy_model("roberta", 5), ds.BSLongformerSparsityConfig(3)
    old = backbone.encoder.layer[1].attention.self
    assert Utils.replace_model_self_attention_with_sparse_self_attention(model, 64, config) is model
    new = backbone.encoder.layer[1].attention.self
    assert (new.query, new.key, new.value) == (old.query, old.key, old.value)
    assert (new.sparse_self_attention.sparsity_config, model.config.max_position_embeddings) == (config, 66)
    with pytest.raises(ValueError, match="`bert` or a `roberta`"):
        Utils.replace_model_self_attention_with_sparse_self_attention(nn.Linear(1, 1), 64)


@pytest.mark.parametrize(("name", "implementation"), [("Bert", "sdpa"), ("Roberta", "eager")])
def test_a_transformers_model_is_made_long_and_sparse(name, implementation):
    transformers = pytest.importorskip("transformers")
    sizes = {"num_hidden_layers": 1, "intermediate_size": 8, "vocab_size": 20, "max_position_embeddings": 34}
    config = getattr(transformers, f"{name}Config")(**vars(CONFIG), **sizes, attn_implementation=implementation)
    dense = Utils.extend_position_embedding(getattr(transformers, f"{name}ForMaskedLM")(config).double().eval(), 96)
    sparsity = ds.BSLongformerSparsityConfig(3)
    sparse = Utils.replace_model_self_attention_with_sparse_self_attention(copy.deepcopy(dense), 96, sparsity)
    ids, is_real = torch.randint(2, 20, (2, 96)), torch.arange(96) < torch.tensor([[96], [70]])
    past = torch.ones(2, 1, 96, 96, dtype=torch.bool).tril()
    for mask, visible in ((is_real.long(), is_real[:, None, None]), (past, past), (None, True)):
        allowed = (token_mask(sparsity.make_layout(96), 16) & visible).expand(2, -1, -1, -1)
        expected = dense(ids, attention_mask=~allowed * torch.tensor(-1e30, dtype=torch.float64)).logits
        assert_same(sparse(ids, attention_mask=mask).logits, expected)


def test_padding_and_unpadding():
    ids, embed = torch.tensor([[4, 5, 6]]), nn.Embedding(8, 2)
    pad_len, *padded, embeds = Utils.pad_to_block_size(4, ids, ids, ids, ids, embed(ids), 7, embed)
    assert (pad_len, [tensor[0, 3].item() for tensor in padded]) == (1, [7, 0, 0, 7])
    assert torch.equal(embeds, embed(padded[0]))
    assert torch.equal(Utils.unpad_sequence_output(1, embeds), embed(ids))
    assert Utils.unpad_sequence_output(0, embeds) is embeds
    assert Utils.pad_to_block_size(4, None, None, None, None, embed(ids), 7, embed)[:5] == (1, None, None, None, None)


def test_the_tokenizers_limit():
    tokenizer = Utils.update_tokenizer_model_max_length(SimpleNamespace(init_kwargs={}), 64)
    assert vars(tokenizer) == {"model_max_length": 64, "init_kwargs": {"model_max_length": 64}}


def test_the_example_loads_its_checkpoint_and_its_check_can_fail(monkeypatch, capsys):
    example = runpy.run_path(str(ROOT / "examples" / "port_deepspeed_bert.py"))
    example["main"]()
    assert "error" in capsys.readouterr().out
    monkeypatch.setattr(ds.SparseSelfAttention, "_load_from_state_dict", lambda *_: None)
    with pytest.raises(SystemExit, match="FAILED"):
        example["main"]()
