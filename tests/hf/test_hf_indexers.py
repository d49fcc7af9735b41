"""Models in which an indexer lists each query's keys: DeepSeek-V3.2 and its kin."""

import pytest
import torch

from hf_models import alone, assert_same, build, gradients, greedy, hf, packed, padded, pair, texts, uncached_logits
from random_specs import to_pattern
from sweeps import sweep
from targets import TRITON_CUDA, TRITON_INTERPRETED, only_on

pytest.importorskip("transformers", minversion="5.26", reason="earlier indexers compute with a dense mask")

pytestmark = pytest.mark.filterwarnings("ignore:.*the pattern looks ahead")

MODELS = ["deepseek_v32", "glm_moe_dsa", "hy_v4", "axk2", "qwen4"]
# Every query keeps some key. Eager attention spreads one that keeps none over all keys.
WIDE = {"any": [{"not": {"stride": {"every": 5}}}, {"columns": {"first": 2}}, {"rows": {"first": 3}}]}
ROWS = texts(17, 10)


def cases(*choices):
    """The quick ones are DeepSeek's."""
    return sweep([(name, *rest) for name in MODELS for rest in choices], len(choices))


@pytest.mark.parametrize(
    "case", cases(("full", "right"), (WIDE, "left"), (WIDE, "packed")), ids=lambda case: f"{case[0]}-{case[2]}"
)
def test_outputs_and_gradients(case):
    name, spec, how = case
    model, reference = pair(name, spec)
    boundaries = torch.tensor([0, 17, 27])
    inputs = packed(ROWS) | {"cu_seq_lens_q": boundaries} if how == "packed" else padded(ROWS, how)
    actual, expected = model(**inputs, use_cache=False).logits[inputs["input_ids"] != 0], alone(reference, ROWS)
    assert_same(actual, expected)
    assert_same(gradients(model, actual), gradients(reference, expected))


@pytest.mark.parametrize("case", cases(("dynamic",), ("static",)), ids="-".join)
def test_generate_with_left_padding(case):
    model, reference = pair(case[0], WIDE)
    tokens, logits = greedy(model, ROWS, 3, cache_implementation=case[1])
    assert_same(logits, uncached_logits(reference, ROWS, tokens))


@pytest.mark.parametrize("name", sweep(["glm5", "dots3", "mistral_large4"], 1))
def test_a_full_pattern_changes_nothing_beside_layers_of_other_kinds(name):
    inputs = padded(ROWS, "left")
    models = hf.apply(build(name), to_pattern("full")), build(name)
    assert_same(*(model(**inputs).last_hidden_state[inputs["input_ids"] != 0] for model in models))


@pytest.mark.long
@only_on(TRITON_INTERPRETED, TRITON_CUDA)
def test_the_kernels_serve_it(target):
    model, reference = (each.to(target.device) for each in pair("deepseek_v32", WIDE, num_hidden_layers=1))
    hf.apply(model, to_pattern(WIDE), backend=target.backend)
    assert_same(gradients(model, alone(model, ROWS[:1])), gradients(reference, alone(reference, ROWS[:1])))
    for cache in ("dynamic", "static"):
        tokens, logits = greedy(model, ROWS, 2, cache_implementation=cache, disable_compile=True)
        assert_same(logits, uncached_logits(reference, ROWS, tokens))


def test_both_the_indices_and_the_pattern_show_in_the_reference():
    expected = alone(pair("deepseek_v32", WIDE)[1], ROWS)
    for _, other in (pair("deepseek_v32", "full"), pair("deepseek_v32", WIDE, index_topk=20)):
        assert (alone(other, ROWS) - expected).abs().max() > 0.1 * expected.abs().max()


def test_documents_that_the_indexer_cannot_see_are_refused():
    model, _ = pair("deepseek_v32")
    with pytest.raises(NotImplementedError, match="position_ids that restart in a model with an indexer"):
        model(**packed(ROWS))


def test_an_indexer_that_gives_attention_no_indices_is_refused():
    with pytest.raises(NotImplementedError, match="MiniMaxM3VLAttention, whose indexer gives attention no `indices`"):
        pair("minimax")[0](ROWS[0][None])


@pytest.mark.long
def test_compiles_to_one_graph(compiled):
    (model, reference), inputs = pair("deepseek_v32", WIDE), padded(ROWS, "left")
    assert_same(compiled(model)(**inputs, use_cache=False).logits[inputs["input_ids"] != 0], alone(reference, ROWS))
