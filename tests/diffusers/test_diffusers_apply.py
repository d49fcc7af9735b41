"""What `apply` and `remove` do to a model, and what they refuse."""

import copy
import importlib.util
import pickle
import runpy
import weakref

import pytest
import torch
from torch import nn

import layoutc as lc
from diffusers_models import (
    BATCH,
    LOCAL,
    TEXT,
    VIDEO,
    apply,
    assert_same,
    build,
    each_family,
    inputs_of,
    masked,
    models,
    output,
    pair,
    remove,
)
from random_specs import to_pattern

# isort: split
from diffusers import ContextParallelConfig, DiffusionPipeline, ParallelConfig
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor, FluxIPAdapterAttnProcessor

PATTERN = to_pattern(LOCAL)
TOKENS = TEXT + VIDEO


def attributes(model):
    return {name: (set(vars(module)), len(module._forward_pre_hooks)) for name, module in model.named_modules()}


@each_family
def test_a_second_pattern_replaces_the_first_and_remove_restores_the_model(family):
    model, given = build(family), inputs_of(family)
    dense, sparse = output(model, given), output(masked(model, family, LOCAL), given)
    processors, state, before = model.attn_processors, copy.deepcopy(model.state_dict()), attributes(model)

    assert apply(apply(model, lc.causal()), PATTERN) is model
    assert_same(output(model, given), sparse)
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)
    untouched = {name for name, processor in model.attn_processors.items() if processor is processors[name]}
    assert untouched == {name for name in processors if "attn2" in name or "refiner" in name}

    assert remove(model) is model
    assert (model.attn_processors, attributes(model)) == (processors, before)
    assert torch.equal(output(model, given), dense)
    with pytest.raises(ValueError, match=f"no pattern is applied to this {type(model).__name__}"):
        remove(model)


@each_family
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_a_pattern_of_its_own(family, clone):
    model, given = build(family), inputs_of(family)
    dense, before = output(model, given), attributes(model)
    twin = clone(apply(model, PATTERN))
    twin.set_attn_processor({name: getattr(each, "original", each) for name, each in twin.attn_processors.items()})
    sparse = output(twin, given)
    assert torch.equal(output(remove(twin), given), dense)
    assert attributes(twin) == before
    assert torch.equal(output(model, given), sparse)


def test_a_model_is_freed_as_soon_as_it_is_dropped():
    module = weakref.ref(apply(build("wan"), PATTERN).blocks[0].attn1)
    assert module() is None


def test_unfusing_after_remove_brings_back_the_first_processors():
    model = build("cogvideox")
    processors = model.attn_processors
    apply(model, PATTERN).fuse_qkv_projections()
    remove(model).unfuse_qkv_projections()
    assert model.attn_processors == processors


def test_a_backend_of_diffusers_waits_until_remove():
    (model, reference), given = pair("flux"), inputs_of("flux")
    model.set_attention_backend("flex")
    assert_same(output(model, given), output(reference, given))
    assert {processor._attention_backend for processor in remove(model).attn_processors.values()} == {"flex"}


def test_a_wrapper_around_one_model_is_served():
    model, given = build("wan"), inputs_of("wan")
    expected, wrapper = output(masked(model, "wan", LOCAL), given), nn.ModuleDict({"model": model})
    assert apply(wrapper, PATTERN) is wrapper
    assert_same(output(model, given), expected)
    wrapper["other"] = build("flux")
    with pytest.raises(ValueError, match=r"several models \(WanTransformer3DModel, FluxTransformer2DModel\)"):
        apply(wrapper, PATTERN)


@pytest.mark.parametrize("axis", ["layers", "heads"])
def test_surplus_entries_are_warned_of(axis):
    with pytest.warns(UserWarning, match=f"`{axis}` list has 4 entries"):
        apply(build("wan"), getattr(lc, axis)(*(lc.window(last=size) for size in (41, 42, 43, 44))))


@pytest.mark.parametrize("function", [lambda model: apply(model, PATTERN), remove], ids=["apply", "remove"])
def test_other_models_and_pipelines_are_refused_by_name(function):
    class TwoStagePipeline(DiffusionPipeline):
        def __init__(self, transformer, transformer_2):
            self.register_modules(transformer=transformer, transformer_2=transformer_2)

    model = build("wan")
    with pytest.raises(TypeError, match=r"got TwoStagePipeline\. Pass its `\.transformer`\.$"):
        function(TwoStagePipeline(model, None))
    with pytest.raises(TypeError, match=r"`\.transformer` and then its `\.transformer_2`"):
        function(TwoStagePipeline(model, model))
    with pytest.raises(TypeError, match=r"expected a diffusers transformer, got str$"):
        function("wan")
    with pytest.raises(NotImplementedError, match=r"cannot serve Linear\. It serves WanTransformer3DModel, "):
        function(nn.Linear(1, 1))
    with pytest.raises(NotImplementedError, match="cannot serve DiTTransformer2DModel"):
        function(models.DiTTransformer2DModel(num_attention_heads=1, attention_head_dim=8, num_layers=1))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (["causal"], TypeError, "Pattern"),
        ([lc.columns(input="g")], ValueError, "takes no pattern with inputs, but this one has 'g'"),
        ([PATTERN, "flash"], ValueError, "backend"),
    ],
)
def test_bad_arguments_leave_the_earlier_pattern(arguments, error, message):
    model = apply(build("wan"), PATTERN)
    processors = model.attn_processors
    with pytest.raises(error, match=message):
        apply(model, *arguments)
    assert model.attn_processors == processors


class Customised(FluxAttnProcessor):
    pass


@pytest.mark.parametrize("processor", [FluxIPAdapterAttnProcessor(32, 8), Customised()], ids=["adapter", "subclass"])
def test_a_custom_processor_is_refused_whenever_it_is_set(processor):
    model, refusal = build("flux"), f"cannot serve the attention processor {type(processor).__name__}"
    last = apply(model, PATTERN).single_transformer_blocks[-1].attn
    last.set_processor(processor)
    with pytest.raises(NotImplementedError, match=refusal):
        output(model, inputs_of("flux"))
    processors = remove(model).attn_processors
    assert last.processor is processor
    with pytest.raises(NotImplementedError, match=refusal):
        apply(model, PATTERN)
    assert model.attn_processors == processors


def test_a_default_processor_keeps_the_pattern_if_it_is_set_and_is_refused_if_it_is_assigned():
    (model, reference), given, processor = pair("flux"), inputs_of("flux"), FluxAttnProcessor()
    model.set_attn_processor(processor)
    assert_same(output(model, given), output(reference, given))
    model.transformer_blocks[0].attn.processor = processor
    with pytest.raises(RuntimeError, match="a FluxAttnProcessor was assigned"):
        output(model, given)
    assert set(remove(model).attn_processors.values()) == {processor}


def test_processors_that_were_taken_from_under_a_pattern_are_refused():
    model = build("flux")
    model.set_attn_processor(apply(build("flux"), PATTERN).attn_processors)
    with pytest.raises(RuntimeError, match="FluxAttention has no pattern"):
        output(model, inputs_of("flux"))


def test_a_processor_that_drops_the_mask_is_refused(monkeypatch):
    call = FluxAttnProcessor.__call__
    monkeypatch.setattr(FluxAttnProcessor, "__call__", lambda *given: call(*given[:4], None, given[5]))
    with pytest.raises(NotImplementedError, match=r"FluxAttnProcessor: .* 0 times instead of once"):
        output(apply(build("flux"), PATTERN), inputs_of("flux"))


def test_context_parallelism_is_refused_before_and_after_apply():
    """The config goes where `enable_parallelism` puts it, which itself needs several processes."""
    model, config = apply(build("wan"), PATTERN), ParallelConfig(ContextParallelConfig(ring_degree=2))
    for processor in model.attn_processors.values():
        assert processor._parallel_config is None
        processor._parallel_config = config
    with pytest.raises(NotImplementedError, match="cannot serve context parallelism"):
        output(model, inputs_of("wan"))
    model = build("cogvideox")
    model._parallel_config = config
    with pytest.raises(NotImplementedError, match="cannot serve context parallelism"):
        apply(model, PATTERN)


def test_a_share_of_the_heads_is_refused():
    module = apply(build("flux"), PATTERN).single_transformer_blocks[0].attn
    module.to_q = module.to_k = module.to_v = nn.Linear(32, 16)
    with pytest.raises(NotImplementedError, match="tensor parallelism: attention got 1 of 2 heads"):
        module(torch.randn(BATCH, TOKENS, 32))


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((BATCH, 1, TOKENS, TOKENS), torch.bool),
        ((TOKENS, TOKENS), torch.bool),
        ((BATCH, 2, 1, TOKENS), torch.bool),
        ((BATCH, TEXT), torch.bool),
        ((BATCH, 1, 1, TOKENS), torch.float32),
    ],
)
def test_a_mask_that_is_not_key_padding_is_refused(shape, dtype):
    with pytest.raises(ValueError, match=rf"must be key padding: torch.bool \[{BATCH}, {TOKENS}\].* Got {dtype}"):
        output(apply(build("flux"), PATTERN), inputs_of("flux", mask=torch.ones(shape, dtype=dtype)))


def test_without_diffusers_the_import_names_the_extra(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install 'layoutc\[diffusers\]'"):
        runpy.run_path(lc.diffusers.__file__)
