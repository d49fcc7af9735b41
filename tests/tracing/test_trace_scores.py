"""What tracing a score function takes and refuses, and which functions share a trace or their generated code."""

import functools
import inspect
import math
import sys
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import and_masks

import layoutc as lc
import reference
from layoutc.expression.scoring import Request, scoring_for
from layoutc.ops import score_mod as score_op

QKV = reference.random_inputs(2, 2, 12, 16, dtype=torch.float64)
TABLE = torch.arange(24.0).view(2, 12) / 24
ARRAY = np.ones(12)


def attend(score_mod):
    return lc.attention(*QKV, lc.full(), score_mod=score_mod)


def text_of(score_mod):
    return score_op.checked_score_mod(score_mod, QKV[0]).text


def generated(score_mod):
    codegen = pytest.importorskip("layoutc.codegen.scores")
    pytest.importorskip("triton")
    scoring = scoring_for(Request(text_of(score_mod), None, 0, scale=0.125, unit=math.log2(math.e)))
    return codegen.generate(scoring, tuple(form.is_learnt for form in scoring.tensors))


def relative(table, offset):
    return lambda score, b, h, i, j: score + table[h, i - j + offset]


def test_a_function_is_traced_once_whatever_its_tensors_hold(monkeypatch):
    attend(relative(TABLE, 0))
    monkeypatch.setattr(score_op, "trace_score_mod", None)
    bias = (TABLE * 2)[:, torch.arange(12)[:, None] - torch.arange(12)]
    torch.testing.assert_close(attend(relative(TABLE * 2, 0)), lc.attention(*QKV, lc.full(), bias=bias))


def test_functions_of_one_form_share_their_code():
    def spelled_otherwise(x, batch, head, query, key):
        distance = query - key
        return x + TABLE[head][distance + 5]

    first, *others = map(generated, (relative(TABLE, 3), relative(torch.zeros(2, 99), 50), spelled_otherwise))
    assert all(other.functions == first.functions for other in others)
    assert len({each.numbers for each in (first, *others)}) == 3
    assert generated(lambda s, b, h, i, j: s + TABLE[h, j]).functions != first.functions


def test_no_name_of_the_users_reaches_the_generated_source(cache_folder):
    telltale_table = TABLE.clone().requires_grad_()

    def telltale_function(telltale_score, b, h, i, j):
        return telltale_score.sin() * len("telltale") + telltale_table[h, j].cos() * 1234.5

    generated(telltale_function)
    (source,) = (path.read_text() for path in (cache_folder / "sources").iterdir())
    assert "tl.cos" in source and "telltale" not in source and "1234" not in source


def test_the_gradients_of_a_row_are_one_loop(cache_folder):
    left, right = (torch.zeros(12, 64, requires_grad=True) for _ in range(2))
    generated(lambda s, b, h, i, j: s + torch.dot(left[i], right[j]))
    (source,) = (path.read_text() for path in (cache_folder / "sources").iterdir())
    assert source.count("add_gradient(") == source.count("in range(64)") == 2


class Settings:
    factor = 3.0

    def __init__(self):
        self.tables = {"near": [TABLE]}

    @property
    def table(self):
        return self.tables["near"][0]

    def __call__(self, score, b, h, i, j):
        return score + self.factor * self.table[h, j] if isinstance(self, Settings) else score


def _recursive(score, b, h, i, j, times=3, *, table=TABLE):
    return score if times == 0 else _recursive(score + table[h, j], b, h, i, j, times - 1)


SPACE, LISTED = types.SimpleNamespace(inner=Settings(), count=np.int64(3)), torch.nn.ParameterList([TABLE] * 3)
SPELLINGS = {
    "an object": Settings(),
    "a method": Settings().__call__,
    "a class's attribute": lambda s, b, h, i, j: s + Settings.factor * TABLE[h, j],
    "nested attributes": lambda s, b, h, i, j: s + SPACE.count * SPACE.inner.table[h, j] * getattr(SPACE, "no", 1),
    "defaults and recursion": _recursive,
    "a partial": functools.partial(lambda table, s, b, h, i, j, factor: s + factor * table[h, j], TABLE, factor=3),
    "a list of parameters": lambda s, b, h, i, j: s + sum(table[h, j] for table in LISTED),
    "a product of rows": lambda s, b, h, i, j: s + TABLE[:, j] @ torch.stack([h == 0, h == 1]).float() * 3,
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_way_to_reach_a_tensor(spelling):
    torch.testing.assert_close(attend(SPELLINGS[spelling]), lc.attention(*QKV, lc.full(), bias=3 * TABLE[:, None]))


def test_a_custom_op_is_traced_through_its_definition():
    with torch.library._scoped_library("traced_scores", "FRAGMENT") as library:
        library.define("halve(Tensor x) -> Tensor")
        library.impl("halve", lambda x: x / 2, "CompositeExplicitAutograd")
        found = attend(lambda s, b, h, i, j: s + torch.ops.traced_scores.halve(TABLE[h, j]))
    torch.testing.assert_close(found, lc.attention(*QKV, lc.full(), bias=TABLE[:, None] / 2))


ACTIVATIONS = [F.silu, F.elu, F.leaky_relu, F.hardtanh, F.logsigmoid, F.mish, F.softsign, torch.sinh, torch.expm1]
ACTIVATIONS += [functools.partial(F.gelu, approximate="tanh"), torch.square, torch.nan_to_num]


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda each: getattr(each, "func", each).__name__)
def test_torchs_activations_and_their_derivatives(activation):
    options = {"make_score_mod": lambda: lambda s, b, h, i, j: activation(s)}
    reference.check_attention(*(x.float() for x in QKV), lc.full(), np.ones((12, 12), bool), **options)


FACTOR, LEVELS = 2.0, {1}
LEARNT, LONG = (torch.linspace(-1, 1, 2 * size).double().view(2, size).requires_grad_() for size in (12, 5000))
SLOPES = torch.tensor([0.5, -1.0], dtype=torch.float64).view(1, 2, 1, 1).requires_grad_()


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Scaled(torch.autograd.Function):
    slope = 1.0

    @staticmethod
    def forward(x, shift=0.5):
        return x * FACTOR + shift

    @staticmethod
    def setup_context(ctx, inputs, output):
        _, ctx.shift = inputs

    @staticmethod
    def backward(ctx, gradient):
        return gradient * Scaled.slope * ctx.shift, None


def assert_as_in_torch(score_mod, attend=lambda score_mod, *qkv: lc.attention(*qkv, lc.full(), score_mod=score_mod)):
    """It must work on vectors of pairs too."""
    q, k, v = QKV[0].clone().requires_grad_(), *QKV[1:]
    scores = q @ k.mT / 4
    wanted = score_mod(scores, *torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")).softmax(-1) @ v
    results = [
        (out, *torch.autograd.grad(out.square().sum(), (q, LEARNT, LONG, SLOPES), materialize_grads=True))
        for out in (attend(score_mod, q, k, v), wanted)
    ]
    torch.testing.assert_close(*results)


COMPUTED = {
    "slopes": lambda s, b, h, i, j: s + SLOPES.view(-1).exp()[h] * (j - i),
    "broadcast": lambda s, b, h, i, j: s + (LONG * SLOPES[0, :, 0].sin() + LONG[0]).tanh()[h, i - j],
    "twice": lambda s, b, h, i, j: s + (LEARNT * LEARNT[0].exp())[0 if h.ndim else h][j] * (h == 0),
    "new axes": lambda s, b, h, i, j: s + (-LEARNT).unsqueeze(1)[h, 0, j] * SLOPES.squeeze()[h],
    "slices": lambda s, b, h, i, j: s + (LONG * SLOPES[0, :, 0])[h, 3:9:2].sum(-1) * LONG.square()[h, -1 - j],
    "detached": lambda s, b, h, i, j: s + LEARNT.exp().detach()[h, j] * (LEARNT > 0).double()[h, i],
    "reductions": lambda s, b, h, i, j: s * SLOPES.max() * LEARNT.norm(),
    "own derivative": lambda s, b, h, i, j: s * Reversed.apply(LEARNT)[1, 2],
}


@pytest.mark.parametrize("name", COMPUTED)
def test_a_tensor_may_be_computed_before_it_is_indexed(name):
    assert_as_in_torch(COMPUTED[name])


def test_it_costs_no_more_than_indexing_first():
    assert text_of(lambda s, b, h, i, j: s + (LONG * 2).exp()[h, j]) == text_of(
        lambda s, b, h, i, j: s + (LONG[h, j] * 2).exp()
    )


@pytest.mark.parametrize("table", [LEARNT, LONG], ids=["short", "long"])
def test_an_operand_that_has_since_changed_is_refused(table):
    def score_mod(s, b, h, i, j):
        scaled = table * j
        j += 1
        return s + scaled[h, i]

    with pytest.raises(lc.SpecError, match="Index first"):
        attend(score_mod)


@functools.wraps(torch.tanh)
def _disguised(x):
    return x * FACTOR


def _importing(s, b, h, i, j):
    from traced_settings import factor

    return s * factor


NEAR = and_masks(lambda b, h, i, j: i - j < FACTOR, lambda b, h, i, j: TABLE[h, j] < 0.9)
HIDDEN_READS = {
    "autograd": lambda s, b, h, i, j: Scaled.apply(s),
    "and_masks": lambda s, b, h, i, j: s + NEAR(b, h, i, j),
    "wraps": lambda s, b, h, i, j: _disguised(s),
    "import": _importing,
    "set": lambda s, b, h, i, j: s * (2 if 3 in LEVELS else 1),
}


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.long)])
@pytest.mark.parametrize("name", HIDDEN_READS)
def test_a_change_is_followed_wherever_it_is_read(name, is_compiled, monkeypatch):
    def attend(score_mod, *qkv):
        return lc.attention(*qkv, pattern, score_mod=score_mod)

    pattern, settings = lc.full(), types.ModuleType("traced_settings")
    monkeypatch.setitem(sys.modules, settings.__name__, settings)
    monkeypatch.setitem(globals(), "LEVELS", set())
    if is_compiled:
        torch.compiler.reset()
        attend = torch.compile(attend, backend="aot_eager", fullgraph=True)
    for factor, slope in ((2.0, 1.0), (3.0, 1.0), (3.0, -2.0)):
        monkeypatch.setitem(globals(), "FACTOR", factor)
        monkeypatch.setattr(Scaled, "slope", slope)
        settings.factor = factor
        LEVELS.add(int(factor))
        assert_as_in_torch(HIDDEN_READS[name], attend)


HOOKED, MANY = torch.nn.Tanh(), [torch.zeros(12) for _ in range(9)]
HOOKED.register_forward_hook(lambda *_: None)
REFUSED = {
    "`atan`": lambda s, b, h, i, j: s.atan(),
    "`sort`": lambda s, b, h, i, j: s + TABLE[h].sort()[0][0],
    "`rand_like`": lambda s, b, h, i, j: s + torch.rand_like(s),
    "a Python number or condition": lambda s, b, h, i, j: s if i > j else -s,
    "as a Python number": lambda s, b, h, i, j: s * TABLE[0, 1].item(),
    "Index first": lambda s, b, h, i, j: s + LEARNT.softmax(1)[h, j],
    "a tensor that is computed": lambda s, b, h, i, j: s + Reversed.apply(LEARNT).clone()[h, j],
    "`atan2`": lambda s, b, h, i, j: s + LONG.atan2(LONG)[h, j],
    "a tensor that the function makes": lambda s, b, h, i, j: s + torch.arange(12)[j],
    "a captured ndarray": lambda s, b, h, i, j: s + ARRAY[j],
    "a Tanh that has hooks": lambda s, b, h, i, j: HOOKED(s),
    "too many indices": lambda s, b, h, i, j: s + TABLE[b, h, j],
    "ZeroDivisionError": lambda s, b, h, i, j: s + 1 / 0,
    "another result each time": lambda s, b, h, i, j: s + torch.rand(()),
    r"one score for each pair, got a tensor of shape \[12\]": lambda s, b, h, i, j: s + TABLE[h],
    "one score for each pair, got NoneType": lambda s, b, h, i, j: None,
    "9 tensors, over the limit of 8": lambda s, b, h, i, j: s + sum(each[j] for each in MANY),
    "missing 1 required": lambda s, b, h, i, j, more: s,
}


@pytest.mark.parametrize("problem", REFUSED)
def test_what_cannot_be_traced_is_refused_with_its_line(problem):
    with pytest.raises(lc.SpecError, match=problem) as caught:
        attend(REFUSED[problem])
    assert (caught.value.file, caught.value.line) == (__file__, inspect.getsourcelines(REFUSED[problem])[1])


def test_it_is_traced_while_anomalies_are_looked_for():
    with torch.autograd.set_detect_anomaly(True):
        found = attend(lambda s, b, h, i, j: s * 2)
        assert torch.is_anomaly_enabled()
    torch.testing.assert_close(found, lc.attention(*QKV, lc.full(), scale=0.5))


def test_bad_arguments():
    with pytest.raises(TypeError, match="score_mod must be a function"):
        attend(TABLE)
    with pytest.raises(ValueError, match="a tensor that score_mod reads must be on cpu"):
        attend(relative(TABLE.to("meta"), 0))
    with pytest.raises(lc.SpecError, match="a tensor that is empty"):
        attend(relative(TABLE[:, :0], 0))
