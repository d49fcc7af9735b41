"""A model under a pattern gives what it gives with that mask in SDPA."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import layoutc as lc
from diffusers_models import (
    BATCH,
    GRID,
    LOCAL,
    MIXED,
    TEXT,
    VIDEO,
    apply,
    assert_same,
    build,
    each_family,
    inputs_of,
    masked,
    output,
    pair,
    results,
    tokens_of,
)
from random_specs import to_pattern

# Padding at the end of the text, which comes first in the models that take such a mask.
REAL = torch.ones(BATCH, TEXT + VIDEO, dtype=torch.bool)
REAL[0, 4:TEXT] = REAL[1, 2:TEXT] = False


@each_family
def test_outputs_and_gradients_match_masked_sdpa(family):
    (model, reference), given = pair(family), inputs_of(family)
    expected = results(reference, given)
    assert_same(results(model, given), expected)
    assert (output(build(family), given) - expected["out"]).abs().max() > 1e-3


@pytest.mark.parametrize("family", ["cogvideox", "flux"])
@pytest.mark.parametrize("mask", [REAL, REAL[:, None, None], REAL[1:]], ids=["2d", "4d", "shared"])
def test_padded_text_is_hidden(family, mask):
    (model, reference), given = pair(family), inputs_of(family, mask=mask)
    assert_same(results(model, given), results(reference, given))


@pytest.mark.parametrize("family", ["hunyuan", "cogvideox", "flux"])
def test_what_padded_text_holds_does_not_matter(family):
    model, given = apply(build(family), lc.full()), inputs_of(family, mask=REAL)
    before = output(model, given)
    given["encoder_hidden_states"][1, 2:] += 1
    assert torch.equal(output(model, given), before)


@pytest.mark.parametrize(("family", "start"), [("wan", 0), ("hunyuan", 0), ("cogvideox", TEXT), ("flux", TEXT)])
def test_the_video_lies_where_the_docs_say_in_raster_order(family, start):
    """One token sees one other, so the gradient of its patch shows which two those are."""
    query, key = (0, 1, 2), (1, 2, 0)
    places = start + torch.arange(VIDEO).view(GRID)
    allowed = torch.eye(tokens_of(family), dtype=torch.bool)
    allowed[places[query], places[key]] = True
    given = inputs_of(family)
    video = given["hidden_states"].requires_grad_()

    def by_token(x):
        if family == "flux":
            return x.square().sum((0, 2)).view(GRID)
        x = x.square().sum((0, 2 if family == "cogvideox" else 1))
        return x.view(GRID[0], GRID[1], 2, GRID[2], 2).sum((2, 4))

    by_token(apply(build(family), lc.matrix(allowed.numpy()))(**given).sample)[query].backward()
    assert by_token(video.grad).nonzero().tolist() == [list(query), list(key)]


@pytest.mark.parametrize(
    ("family", "config"),
    [("wan", {"image_dim": 8, "added_kv_proj_dim": 32}), ("hunyuan", {"image_condition_type": "token_replace"})],
)
def test_models_that_start_from_an_image(family, config):
    (model, reference), given = pair(family, **config), inputs_of(family)
    if family == "wan":
        # Wan takes the last 512 tokens of its condition for the text.
        given["encoder_hidden_states"] = torch.randn(BATCH, 512, 8)
        given["encoder_hidden_states_image"] = torch.randn(BATCH, 3, 8)
    assert_same(results(model, given), results(reference, given))


@each_family
def test_gradient_checkpointing(family):
    (model, reference), given = pair(family), inputs_of(family)
    model.enable_gradient_checkpointing()
    assert_same(results(model, given), results(reference, given))


@pytest.mark.parametrize("family", ["wan", "cogvideox", "flux"])
@pytest.mark.parametrize("is_fused_first", [True, False])
def test_fused_projections(family, is_fused_first):
    model, given = build(family), inputs_of(family, mask=REAL)
    expected = output(masked(model, family, MIXED), given)
    steps = [model.fuse_qkv_projections, lambda: apply(model, to_pattern(MIXED))]
    for step in steps if is_fused_first else reversed(steps):
        step()
    fused = results(model, given)
    assert_same(fused["out"], expected)
    assert any("to_qkv" in name for name in fused)
    model.unfuse_qkv_projections()
    unfused = results(model, given)
    assert_same(unfused["out"], expected)
    assert not any("to_qkv" in name for name in unfused)


class LowRank(nn.Module):
    """Takes a projection's place, as LoRA's layers do."""

    def __init__(self, base):
        super().__init__()
        self.base, self.down, self.up = base, nn.Linear(base.in_features, 2), nn.Linear(2, base.out_features)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


@each_family
def test_adapters_that_are_added_later_are_trained(family):
    (model, reference), given = pair(family), inputs_of(family)
    for each in (model, reference):
        torch.manual_seed(2)
        for module in [module for module in each.requires_grad_(False).modules() if hasattr(module, "to_q")]:
            module.to_q = LowRank(module.to_q)
    trained = results(model, given)
    assert_same(trained, results(reference, given))
    assert any(name.endswith("to_q.up.weight") for name in trained)


class NoReads(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags), func
        return func(*args, **(kwargs or {}))


@each_family
def test_each_block_makes_one_call_with_the_backend_and_nothing_reads_a_tensor(family, monkeypatch):
    calls = []

    def attention(q, k, v, pattern, **options):
        calls.append((pattern, options["backend"]))
        return v

    monkeypatch.setattr("layoutc.diffusers.attention.attention", attention)
    patterns = [lc.window(last=size) for size in (1, 2, 3)]
    model, given = apply(build(family), lc.layers(*patterns), "staged"), inputs_of(family, mask=REAL)
    with NoReads():
        output(model, given)
    assert calls == [(pattern, "staged") for pattern in patterns]


def assert_as_accurate(family, device, run=lambda model: model):
    """At most twice the error that SDPA makes under the same autocast."""
    (model, reference), given = pair(family), inputs_of(family, device)
    exact = results(reference.to(device), given)
    with torch.autocast(device, torch.bfloat16):
        ours, theirs = results(run(model.to(device)), given), results(reference, given)
    for name in ("out", "hidden_states", "encoder_hidden_states"):
        assert (ours[name] - exact[name]).norm() <= 2 * (theirs[name] - exact[name]).norm(), name


@pytest.mark.long
@each_family
def test_autocast(family):
    assert_as_accurate(family, "cpu")


@pytest.mark.long
@pytest.mark.parametrize("backend", ["triton", "staged"])
def test_other_backends(backend):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    (model, reference), given = pair("flux", LOCAL, backend), inputs_of("flux", device, REAL)
    assert_same(results(model.to(device), given), results(reference.to(device), given))


@pytest.mark.gpu
@each_family
def test_half_precision_on_a_gpu(family):
    assert_as_accurate(family, "cuda")


@pytest.mark.gpu
@pytest.mark.long
def test_inductor_on_a_gpu():
    torch.compiler.reset()
    assert_as_accurate("hunyuan", "cuda", lambda model: torch.compile(model, fullgraph=True))


@pytest.mark.gpu
def test_attention_over_padded_text_does_not_wait_for_the_gpu():
    module = apply(build("hunyuan").cuda(), to_pattern(LOCAL)).transformer_blocks[0].attn
    video, text = torch.randn(BATCH, VIDEO + TEXT, 32, device="cuda").split([VIDEO, TEXT], 1)
    mask = REAL.flip(1).cuda()
    first = module(video, text, mask)
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = module(video, text, mask)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(second, first)
