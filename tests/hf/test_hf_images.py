"""Blocks of tokens that see each other: Gemma 3's images."""

import warnings

import pytest
import torch

import layoutc as lc
from hf_models import (
    CACHE,
    IMAGE_SIZE,
    IMAGE_TOKEN,
    PER_LAYER,
    RELATIVE,
    SINKS,
    Reads,
    assert_same,
    build,
    gradients,
    hf,
    masked,
    packed,
    padded,
    pair,
    texts,
    transformers,
)
from random_specs import to_pattern
from sweeps import sweep
from targets import TRITON_CUDA, TRITON_INTERPRETED, only_on


def gemma(spec):
    """Its images are longer than its sliding window."""
    model = build("gemma3")
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.3)
    reference = masked(model, spec, within="language_model")
    hf.apply(model.model.language_model, to_pattern(spec))
    return model, reference


def illustrated(*lengths):
    """Texts of these lengths, with an image between each two."""
    image = torch.full((IMAGE_SIZE,), IMAGE_TOKEN)
    return torch.cat([part for text in texts(*lengths) for part in (image, text)][1:])


ROWS = [illustrated(3, 1, 4), illustrated(2, 5)]


def with_images(inputs):
    is_image = inputs["input_ids"] == IMAGE_TOKEN
    pixels = torch.randn(1, 3, 12, 12, generator=torch.Generator().manual_seed(0)).to(is_image.device)
    return inputs | {
        "token_type_ids": is_image.long(),
        "pixel_values": pixels.repeat(is_image.sum() // IMAGE_SIZE, 1, 1, 1),
    }


def alone(model, rows):
    return torch.cat([model(**with_images({"input_ids": row[None].to(model.device)})).logits[0] for row in rows])


@pytest.mark.parametrize(
    "case",
    sweep(
        [
            ("full", "left"),
            (SINKS, "packed"),
            (SINKS, "left"),
            ("full", "right"),
            ("full", "packed"),
            (RELATIVE, "left"),
            (PER_LAYER, "right"),
        ],
        3,
    ),
)
def test_outputs_and_gradients(case):
    (model, reference), how = gemma(case[0]), case[1]
    inputs = with_images(packed(ROWS, ROWS[::-1]) if how == "packed" else padded(ROWS, how))
    actual = model.train()(**inputs, use_cache=False).logits[inputs["input_ids"] != 0]
    expected = alone(reference, ROWS + ROWS[::-1] if how == "packed" else ROWS)
    assert_same(actual, expected)
    assert_same(gradients(model, actual), gradients(reference, expected))


def test_an_image_sees_ahead_unless_the_pattern_is_causal():
    model, inputs = gemma("causal")[0], with_images({"input_ids": ROWS[0][None]})
    as_text = build("gemma3")
    as_text.load_state_dict(model.state_dict())
    expected = as_text(**inputs | {"token_type_ids": None}).logits
    assert_same(model(**inputs).logits, expected)
    assert (as_text(**inputs).logits - expected).abs().max() > 0.1 * expected.abs().max()


@pytest.mark.parametrize(
    "case", sweep([(SINKS, "dynamic"), (SINKS, "static"), ("full", "dynamic"), ("full", "static")], 2)
)
def test_generate(case):
    (model, reference), inputs = gemma(case[0]), with_images(padded(ROWS, "left"))
    del inputs["position_ids"]
    options = {"max_new_tokens": 3, "suppress_tokens": [0, IMAGE_TOKEN], "cache_implementation": case[1]}
    result = model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
    for row, new, logits in zip(ROWS, result.sequences[:, -3:-1], torch.stack(result.logits, 1), strict=True):
        assert_same(logits, alone(reference, [torch.cat([row, new])])[-3:])


@pytest.mark.parametrize("cache", sweep(["dynamic", "static"], 1))
def test_an_image_may_follow_cached_tokens(cache):
    """By then the sliding layer has dropped keys. The ids that transformers takes begin at the first token."""
    (model, reference), row = gemma(SINKS), illustrated(10, 2)
    config = model.config.text_config
    kept = transformers.DynamicCache(config=config) if cache == "dynamic" else transformers.StaticCache(config, 30)
    model(row[None, :8], **{CACHE: kept})
    inputs = with_images({"input_ids": row[None]}) | {"input_ids": row[None, 8:]}
    assert_same(model(**inputs, **{CACHE: kept}).logits[0], alone(reference, [row])[8:])


@pytest.mark.filterwarnings("ignore:.*the pattern looks ahead")
def test_blocks_may_reach_beyond_a_window_and_be_scattered():
    ids, blocks = texts(16)[0][None], torch.tensor([[0, 0, -1, 1, 1, -1, -1, -1, -1, -1, 0, 0, -1, 1, -1, -1]])
    logits = []
    for model in pair("mistral", RELATIVE):
        create = transformers.masking_utils.create_sliding_window_causal_mask
        mask = create(model.config, torch.zeros(1, 16, 32), None, None, block_sequence_ids=blocks)
        logits.append(model(ids, mask).logits)
    assert_same(*logits)


def test_a_pattern_may_look_ahead_without_a_warning():
    with warnings.catch_warnings(action="error"):
        hf.apply(build("gemma3").model.language_model, lc.window(last=7) | ~lc.causal())


@pytest.mark.long
@only_on(TRITON_INTERPRETED, TRITON_CUDA)
def test_the_kernels_serve_it(target):
    model, reference = (each.to(target.device) for each in gemma(SINKS))
    hf.apply(model.model.language_model, to_pattern(SINKS), backend=target.backend)
    inputs = {name: tensor.to(target.device) for name, tensor in with_images(packed(ROWS)).items()}
    assert_same(gradients(model, model(**inputs).logits[0]), gradients(reference, alone(reference, ROWS)))


def test_nothing_is_read_and_no_square_is_built():
    model, row = gemma(SINKS)[0], illustrated(150, 150)
    with Reads() as reads:
        model(row[None], token_type_ids=(row[None] == IMAGE_TOKEN).long())
    assert reads.count == 0
    assert reads.largest < 300 * 300


@pytest.mark.long
def test_the_language_model_compiles_to_one_graph_and_the_making_of_its_mask_does_not(compiled):
    (model, reference), inputs = gemma(SINKS), with_images(padded(ROWS, "left"))
    del inputs["position_ids"]
    with pytest.raises(RuntimeError, match="compile only the language model"):
        compiled(model)(inputs["input_ids"], token_type_ids=inputs["token_type_ids"])
    model.model.language_model = compiled(model.model.language_model)
    assert_same(model(**inputs, use_cache=False).logits[inputs["input_ids"] != 0], alone(reference, ROWS))
