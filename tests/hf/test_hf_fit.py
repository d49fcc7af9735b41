"""`layoutc.hf.fit`."""

import copy
import itertools

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

import layoutc as lc
from hf_models import CACHE, VOCABULARY, build, hf
from layoutc.hf.fitting.budget import widened
from layoutc.hf.fitting.samples import with_repeats
from layoutc.language import nodes
from sweeps import sweep

TOKENS = 128


def text(rows=2, tokens=TOKENS, seed=0):
    return torch.randint(3, VOCABULARY, (rows, tokens), generator=torch.Generator().manual_seed(seed))


def cache_bytes(model, pattern):
    model = hf.apply(copy.deepcopy(model), pattern)
    model(text(1, 1), **{CACHE: (cache := hf.Cache(model, TOKENS))})
    return cache.nbytes


def dense_heads(pattern):
    return {(n, h) for n, layer in enumerate(pattern.parts) for h, part in enumerate(layer.parts) if part == lc.full()}


@pytest.mark.parametrize("place", sweep([(1, 0), (0, 1), (0, 0), (1, 1)]))
def test_the_head_that_matters_stays_dense(place):
    layer, kv_head = place
    model = build("llama")
    with torch.no_grad():
        for index, head in set(itertools.product(range(2), range(2))) - {(layer, kv_head)}:
            model.model.layers[index].self_attn.o_proj.weight[:, 16 * head : 16 * head + 16] *= 0.02
    pattern = hf.fit(model, [text()], 0.5)
    assert isinstance(pattern, nodes.Layers) and all(isinstance(part, nodes.Heads) for part in pattern.parts)
    assert dense_heads(pattern) == {(layer, 2 * kv_head), (layer, 2 * kv_head + 1)}


@pytest.mark.gpu
def test_a_model_on_a_gpu_gets_the_pattern_and_scores_that_it_gets_on_a_cpu():
    reports = []
    on_cpu, on_gpu = (
        hf.fit(build("llama").to(each), [text(3)], 0.5, report=reports.append) for each in ("cpu", "cuda")
    )
    assert on_gpu == on_cpu
    for expected, found in zip(*(report.scores for report in reports), strict=True):
        assert found[1:] == pytest.approx(expected[1:], rel=1e-4)


@pytest.mark.parametrize("case", sweep(list(itertools.product((0.3, 0.12, 0.55, 0.99), ("llama", "gpt2"))), quick=2))
def test_the_real_cache_keeps_to_the_budget(case):
    budget, model = case[0], build(case[1])
    dense = sum(layer.keys.nbytes + layer.values.nbytes for layer in model(text(1), use_cache=True)[CACHE].layers)
    assert 0.7 * budget * dense < cache_bytes(model, hf.fit(model, text(1), budget)) <= budget * dense


@pytest.mark.parametrize("name", sweep(["gemma2", "gpt_oss", "llama4", "deepseek"], quick=1))
def test_the_budget_is_a_share_of_what_the_model_itself_needs(name):
    model = build(name)
    assert cache_bytes(model, hf.fit(model, [text(1)], 0.5)) <= 0.5 * cache_bytes(model, lc.full())


def test_a_whole_budget_buys_dense_attention():
    assert len(dense_heads(hf.fit(build("llama"), [text(1, 32)], 1))) == 8


def test_the_report_is_on_rows_that_the_fit_did_not_see():
    model, rows, reports = build("llama"), text(3), []
    pattern = hf.fit(model, [rows[:1], rows[1:]], 0.5, report=reports.append)
    assert pattern == hf.fit(model, [rows[:2]], 0.5)
    ((held_back, tokens, distance, scores),) = reports
    assert (held_back, tokens, distance) == (1, TOKENS, 100)
    ids = torch.cat([rows[2, :112], rows[2, 12:28]])
    keys = int(scores[1].attention.split()[1])
    window, wider = (lc.window(last=last) | lc.columns(first=4) for last in (keys, keys + 1))
    dense = 2 * 2 * TOKENS * 16 * 4
    assert cache_bytes(model, window) <= 0.5 * dense < cache_bytes(model, wider)
    for score, expected in zip(scores, (lc.full(), window, pattern), strict=True):
        nats = cross_entropy(hf.apply(model, expected)(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        share = min(cache_bytes(model, expected) / dense, 1)
        assert score[1:] == pytest.approx((share, nats[:111].mean().item(), nats[112:].mean().item()), rel=1e-5)
        assert f"{score.recall:.3f}" in str(reports[0])


@pytest.mark.parametrize("tokens", [32, 33, 100, 1024, 5000])
def test_repeats_come_from_beyond_the_widest_window(tokens):
    for ids, plain, recalled in with_repeats([torch.arange(tokens)] * 4):
        assert len(ids) == tokens and torch.equal(ids[plain + 1], plain + 1)
        assert (recalled - ids[recalled + 1] >= tokens // 2).all() and (ids[recalled + 1] == ids[recalled] + 1).all()


def test_the_budget_goes_where_it_saves_the_most():
    sizes = np.array([[1, 2, 8]] * 3, float)
    # The first row gains only from its last choice, and the second's estimates are out of order.
    harm = np.array([[9, 9, 0], [-1, 0.5, 0], [3, 1, 0]])
    spent = {room: widened(np.zeros(3, int), harm, sizes, room, 1).tolist() for room in (0, 1, 8, 14, 21)}
    assert spent == {0: [0, 0, 0], 1: [0, 0, 1], 8: [2, 0, 1], 14: [2, 0, 2], 21: [2, 2, 2]}
    assert widened(np.zeros(3, int), harm, sizes, 14, 0.2).tolist() == [2, 0, 1]


def state_of(model):
    return (
        [(weight.sum().item(), weight.requires_grad, weight.grad) for weight in model.parameters()],
        [(each.training, vars(each).get("_layoutc_layer"), len(each._forward_pre_hooks)) for each in model.modules()],
        model.config._attn_implementation,
        torch.get_rng_state().tolist(),
    )


@pytest.mark.parametrize("has_pattern", [False, True])
@pytest.mark.parametrize("fails", [False, True])
def test_the_model_is_left_as_it_was(has_pattern, fails):
    model, passes = build("llama", attention_dropout=0.5).train(), itertools.count()
    model.lm_head.requires_grad_(False).eval()
    if has_pattern:
        hf.apply(model, lc.window(last=3))

    def interrupt(*_):
        if fails and next(passes) == 2:
            raise KeyboardInterrupt

    model.model.layers[1].register_forward_pre_hook(interrupt)
    before = state_of(model)
    if fails:
        with pytest.raises(KeyboardInterrupt):
            hf.fit(model, [text(1)], 0.5)
    else:
        with torch.inference_mode():
            pattern = hf.fit(model, [text(1)], 0.5)
    assert state_of(model) == before
    assert fails or pattern == hf.fit(build("llama"), [text(1)], 0.5)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        *(({"budget": budget}, ValueError, "share of the dense cache") for budget in (0, -1, 25)),
        ({"budget": float("nan")}, ValueError, "finite"),
        ({"budget": "0.25"}, TypeError, "budget must be a number"),
        ({"budget": 0.05}, ValueError, r"the smallest cache takes 0\.1"),
        ({"batches": []}, ValueError, "no text"),
        ({"batches": "words"}, TypeError, "token ids"),
        ({"batches": [{"input_ids": text()}]}, TypeError, "got dict"),
        ({"batches": [text()[0]]}, ValueError, r"\[batch, tokens\]"),
        ({"batches": [text().float()]}, ValueError, "integers"),
        ({"batches": [text(), text(1, 64)]}, ValueError, "64 to 128 tokens"),
        ({"batches": [text(1, 8)]}, ValueError, "too short"),
        ({"batches": [text() + VOCABULARY]}, ValueError, "between 0 and 49"),
        ({"batches": [text(1)], "report": print}, ValueError, "at least 2 rows"),
        ({"report": True}, TypeError, "a function"),
        ({"model": "gpt2", "batches": [text(1, 300)]}, ValueError, "256 positions"),
        ({"model": "bart"}, NotImplementedError, "encoder-decoder"),
        ({"model": "bert"}, NotImplementedError, "not causal"),
        ({"model": "deepseek_v32"}, NotImplementedError, "indexer"),
    ],
)
def test_refusals(arguments, error, message):
    model = build(arguments.get("model", "llama"))
    with pytest.raises(error, match=message):
        hf.fit(**{"batches": [text()]} | arguments | {"model": model})
    assert model.config._attn_implementation == "eager"


def test_a_model_that_predicts_nothing_useful_is_refused():
    model = build("llama")
    with pytest.raises(TypeError, match="AutoModelForCausalLM"):
        hf.fit(model.model, [text()])
    model.lm_head.weight.data[0] = torch.nan
    with pytest.raises(ValueError, match="not finite"):
        hf.fit(model, [text()])


@pytest.mark.long
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(dtype):
    model = build("llama")
    with torch.no_grad():
        model.model.layers[0].self_attn.o_proj.weight *= 0.02
        model.model.layers[1].self_attn.o_proj.weight[:, :16] *= 0.02
    assert dense_heads(hf.fit(model.to(dtype), [text()], 0.5)) == {(1, 2), (1, 3)}


@torch.no_grad()
def copier():
    """A GPT-2 with set weights. Layer 0 notes the previous token, and head 2 of layer 1 copies what followed it."""
    sizes = {
        "vocab_size": 64,
        "n_positions": 64,
        "n_embd": 256,
        "n_inner": 1,
        "n_head": 4,
        "tie_word_embeddings": False,
    }
    model, one_hot = build("gpt2", **sizes), torch.eye(64)
    for name, weight in model.named_parameters():
        weight.fill_("ln_" in name and name.endswith("weight"))
    token, position, previous, answer = parts = [slice(start, start + 64) for start in range(0, 256, 64)]
    model.transformer.wte.weight[:, token] = model.transformer.wpe.weight[:, position] = one_hot
    model.lm_head.weight[:, answer] = one_hot
    heads = [(0, position, position, one_hot.roll(1, 1), previous), (2, token, previous, one_hot, answer)]
    for block, (head, query, key, shift, target) in zip(model.transformer.h, heads, strict=True):
        q, k, v = (each[:, parts[head]] for each in block.attn.c_attn.weight.split(256, 1))
        q[query], k[key], v[token] = 2 * one_hot, shift, one_hot
        block.attn.c_proj.weight[parts[head], target] = one_hot / 10
    return model


def test_a_model_that_copies_keeps_its_recall():
    """No token of the text occurs twice, so the only repeats are the fit's own."""
    rows, reports = torch.rand(6, 64, generator=torch.Generator().manual_seed(0)).argsort(), []
    pattern = hf.fit(copier(), [rows], 0.36, report=reports.append)
    dense, window, fitted = (score.recall for score in reports[0].scores)
    assert dense_heads(pattern) == {(1, 2)}
    assert dense < 0.2 and fitted < dense + 0.01 and window > 3
