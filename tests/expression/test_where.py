"""`where`: its text, the pairs that it allows, and the structure that the compiler finds in it."""

import random
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import layoutc as lc
import oracle
import with_inputs
from layoutc import limits
from plans import visited_per_allowed
from random_expressions import Expressions
from random_specs import Case, to_pattern
from sweeps import sweep
from targets import QUICK_OR_LONG, only_on


def random_case(seed):
    rng, spec = random.Random(seed), {"where": Expressions(seed).truth()}
    if rng.random() < 0.15:
        spec = {"within": {"start": rng.choice([1, 16, -50]), "stop": rng.choice([-3, 2000]), "pattern": spec}}
    if rng.random() < 0.2:
        spec["block"] = rng.choice([2, 3, 16, 64])
    keys = rng.choice([1, 64, 65, rng.randint(2, 200), rng.randint(100, 260)])
    queries = rng.choice([keys, keys, rng.randint(1, 150)])
    return Case(spec, queries, keys, rng.choice([1, 2]), rng.choice([None, None, 0, rng.randint(1, 100)]))


@pytest.mark.parametrize("seed", sweep(range(1500), 40))
def test_it_allows_what_python_would(seed):
    case = random_case(seed)
    wanted, pattern = case.mask(), to_pattern(case.spec)
    np.testing.assert_array_equal(np.broadcast_to(case.compile().token_mask(), wanted.shape), wanted)
    assert lc.loads(lc.dumps(pattern)) == pattern


@pytest.mark.parametrize(
    ("text", "twin"),
    [
        ("j <= i and (i - j < 128 or (i - j) % 128 == 0)", lc.load("strided")),
        ("abs(i - j) <= 1024 and (i - j) % 4 == 0", lc.load("dilated")),
        ("abs(j - i) <= 256 or min(i, j) == 0", lc.load("longformer")),
        ("i >= j and (i // 128 == j // 128 or j % 128 >= 96)", lc.load("fixed")),
        ("i // 64 == j // 64 if h % 2 == 0 else (i - j) % 64 == 0", lc.load("axial")),
        (
            "abs(min(max(i // 64, 3), 60) - j // 64) < 4 and abs(min(max(i % 64, 3), 60) - j % 64) < 4",
            lc.load("natten"),
        ),
    ],
)
def test_it_is_planned_as_the_nodes_with_its_pairs_are(text, twin):
    assert visited_per_allowed(lc.compile(lc.where(text), 4096, 2)) == visited_per_allowed(lc.compile(twin, 4096, 2))


@pytest.mark.long
@pytest.mark.parametrize(
    ("text", "tokens"),
    [("0 <= i - j < 4096 and (i - j) % 8 == 0", 1 << 18), ("0 <= i - j < 128 and i * j % 7", 1 << 14)],
)
def test_memory_is_not_quadratic(text, tokens, cache_folder):
    tracemalloc.start()
    lc.compile(lc.where(text), tokens)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < min(1000 * tokens, tokens**2 / 16)


@only_on(*QUICK_OR_LONG)
@pytest.mark.parametrize("text", sweep(["(i - j) % 3 == h or i * j % 5 == 0", "i // 8 - j // 16 < 3 + h"], 1))
def test_each_packed_document_counts_from_its_own_start(target, text):
    q, k, v = target.inputs(1, 2, 150, 16)
    bounds = [0, 7, 80, 150]
    mask = with_inputs.mask_of_sequences({"where": text}, {}, q, k, with_inputs.documents(bounds))
    with_inputs.check(target, {"where": text}, {}, q, k, v, mask, cu_seqlens=q.new_tensor(bounds).int(), max_seqlen=73)


@only_on(*QUICK_OR_LONG)
def test_beside_an_input(target):
    spec = {"all": [{"where": "i * j % 3 != 1 and i + j < n"}, {"groups": {"input": "ids"}}]}
    with_inputs.check(target, spec, {"ids": np.arange(90)[None] % 2}, *target.inputs(1, 1, 90, 16))


def test_the_length_keeps_it_from_packed_documents():
    q = torch.zeros(1, 1, 8, 4)
    with pytest.raises(ValueError, match="`where` with n, which depends on the length"):
        lc.attention(q, q, q, lc.where("j < n - 2"), cu_seqlens=torch.tensor([0, 3, 8]))


def test_narrowed_heads_keep_their_numbers():
    pattern = lc.narrow_heads(lc.where("(j + h) % 5 == 0"), 2, 4)
    wanted = oracle.allowed({"where": "(j + h) % 5 == 0"}, 20, heads=4)[2:]
    np.testing.assert_array_equal(lc.compile(pattern, 20, 2).token_mask(), wanted)


def test_parameters_are_whole_numbers_in_brackets():
    text = "params: {a: -3, Far: 4k}\npattern:\n  where: >\n    i - $a\n    < 2 * $far\n"
    assert lc.loads(text) == lc.where("i - -3 < 2 * 4096")
    assert lc.loads(text, a=1) == lc.where("i-1<2*4096")
    with pytest.raises(lc.SpecError, match="expected a whole number"):
        lc.loads(text, a="0) or (1")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "cannot read"),
        ("i <", "cannot read"),
        ("i < $a", "Only a spec has parameters"),
        ("i < 3 # and j < 3", "takes no comment"),
        ("(i < 3) & (j < 3)", "Write `and`"),
        ("i / 2 < j", "Write //"),
        ("i ** 2 < j", "cannot hold"),
        ("i < 2.5", "cannot hold"),
        ("i in (1, 2)", "cannot hold"),
        ("__import__('os').getcwd()", "cannot hold"),
        ("min(i) < 3", "cannot hold"),
        ("q_idx < 3", "unknown name 'q_idx'"),
        ("i % j == 0", "a divisor depends on i or j"),
        ("i // h == j", "a divisor may be 0"),
        ("i % (n - 5)", "a divisor may be 0"),
        ("i * j * i < 5", "may overflow"),
        (f"i < {2**63}", "does not fit in 64 bits"),
        ("i" + " + 1" * 2000, "deeper than the limit"),
        ("(" * 1000 + "i" + ")" * 1000, "nested|deeper"),
        ("-" * 9000 + "i", "deeper than the limit"),
        ("i" + " " * limits.MAX_EXPRESSION_CHARACTERS, "longer than the limit"),
    ],
    ids=lambda value: value[:30],
)
def test_what_is_refused(text, message):
    with pytest.raises(lc.SpecError, match=message):
        lc.where(text)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("where: i <", "<string>:2: pattern.where: cannot read"),
        ("where: i < $a", "<string>:2: pattern.where: unknown parameter 'a'"),
        ("where: [i]", "expected the text of an expression"),
        ("where:", "expected the text of an expression"),
        ("{where: min(i, j) < 3}", "a comma has cut the expression short"),
        ("where: {file: absent.npz}", "there is no file"),
    ],
)
def test_a_spec_names_the_place(node, message):
    with pytest.raises(lc.SpecError, match=message):
        lc.loads(f"pattern:\n  {node}")


WORDS = [
    *"ijhn0179()-+*%<>,.:[]'\\\0\n$é",
    "//",
    "==",
    "<=",
    " and ",
    " or ",
    " not ",
    " if ",
    " else ",
    "abs(",
    "min(",
]


@pytest.mark.long
@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(WORDS), max_size=12).map("".join) | st.text(max_size=20))
def test_any_text_is_refused_or_means_what_it_does_in_python(text):
    try:
        pattern = lc.where(text)
    except lc.SpecError:
        return
    np.testing.assert_array_equal(
        lc.compile(pattern, 9).token_mask(), oracle.allowed({"where": " ".join(text.split())}, 9)
    )
