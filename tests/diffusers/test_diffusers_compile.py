"""Models under a pattern compile to one graph."""

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from diffusers_models import (
    BATCH,
    LOCAL,
    STRIDED,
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
    remove,
    results,
)
from random_specs import to_pattern


@pytest.fixture(autouse=True)
def no_earlier_graphs():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def test_blocks_with_one_pattern_share_a_graph():
    (model, reference), given, counter = pair("wan", {"layers": [LOCAL] * 3}), inputs_of("wan"), CompileCounter()
    model.compile_repeated_blocks(fullgraph=True, backend=counter)
    assert_same(output(model, given), output(reference, given))
    assert counter.frame_count == 1


@pytest.mark.long
@each_family
@pytest.mark.parametrize("has_checkpoints", [False, True])
def test_the_whole_model_is_one_graph(family, has_checkpoints):
    mask = torch.arange(TEXT + VIDEO) != torch.arange(BATCH)[:, None] + 3
    (model, reference), given = pair(family), inputs_of(family, mask=mask)
    if has_checkpoints:
        model.enable_gradient_checkpointing()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager" if has_checkpoints else "eager")
    assert_same(results(compiled, given), results(reference, given))


@pytest.mark.long
def test_inductor_follows_new_padding_without_compiling_again():
    """On one attention module: Inductor takes a minute over the rest of a model."""
    module, reference = (model.transformer_blocks[0].attn for model in pair("hunyuan", LOCAL))
    compiled = torch.compile(module, fullgraph=True)
    video, text = torch.randn(BATCH, VIDEO, 32), torch.randn(BATCH, TEXT, 32)
    for padded, stance in (([[0], [3]], "default"), ([[4], [1]], "fail_on_recompile")):
        mask = torch.arange(VIDEO + TEXT) < VIDEO + TEXT - torch.tensor(padded)
        with torch.no_grad(), torch.compiler.set_stance(stance):
            assert_same(compiled(video, text, attention_mask=mask), reference(video, text, attention_mask=mask))


@pytest.mark.long
def test_a_compiled_model_follows_apply_and_remove():
    model, given = build("wan", num_layers=1), inputs_of("wan")
    dense, compiled = output(model, given), torch.compile(model, fullgraph=True, backend="eager")
    expected = [output(masked(model, "wan", spec), given) for spec in (LOCAL, STRIDED)]
    assert_same(output(compiled, given), dense)
    assert_same([output(apply(compiled, to_pattern(spec)), given) for spec in (LOCAL, STRIDED)], expected)
    assert_same(output(remove(compiled), given), dense)


@pytest.mark.long
def test_projections_that_are_fused_between_apply_and_compile():
    (model, reference), given = pair("cogvideox", LOCAL, num_layers=1), inputs_of("cogvideox")
    model.fuse_qkv_projections()
    model.enable_gradient_checkpointing()
    assert_same(torch.compile(model, fullgraph=True, backend="eager")(**given).sample, output(reference, given))


@pytest.mark.long
def test_dynamic_shapes():
    (model, reference), given, counter = pair("flux", LOCAL), inputs_of("flux"), CompileCounter()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    assert_same(output(compiled, given), output(reference, given))
    given |= {"hidden_states": given["hidden_states"][:, :17].contiguous(), "img_ids": given["img_ids"][:17].clone()}
    assert_same(output(compiled, given), output(model, given))
    assert counter.frame_count == 1
