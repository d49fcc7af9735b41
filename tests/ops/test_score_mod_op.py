"""A score function under torch's compiler, its transforms and replay, and in the modules."""

import functools

import pytest
import torch
import torch.nn.functional as F

import layoutc as lc
import oracle
import reference
from layoutc.backends.call import Arguments
from layoutc.ops.attention import checked
from layoutc.ops.attention_ops import operands_of
from layoutc.ops.fused_attention import SCORE_MOD_OPS
from random_specs import to_pattern
from score_functions import FUNCTIONS, HEADS, POSITIONS
from sweeps import sweep
from targets import HOPPER_CUDA, TORCH_CPU, TRITON_CUDA, TRITON_INTERPRETED, only_on

SPEC = {"window": {"before": 9, "after": 2}}
PATTERN = to_pattern(SPEC)
DISTANCES = FUNCTIONS["negative indices"]
WARMTH = 0.5


def check(attend, q, k, v, make_score_mod, captured):
    """`attend` takes q, k, v and the captured tensors."""
    grad_out, mask = reference.random_like(q), oracle.allowed(SPEC, q.shape[2])
    results = reference.differentiate(attend, q, k, v, grad_out, captured=captured)
    reference.assert_accurate(results, q, k, v, mask, grad_out, make_score_mod=make_score_mod, captured=captured)


def compiled(function, backend="aot_eager", **options):
    torch._dynamo.reset()
    return torch.compile(function, backend=backend, fullgraph=True, **options)


@pytest.mark.long
@only_on(TORCH_CPU, TRITON_CUDA, HOPPER_CUDA)
@pytest.mark.parametrize("name", sweep(["positions", *(name for name in FUNCTIONS if name != "positions")], quick=1))
def test_a_function_that_is_made_while_compiling_is_one_graph_at_any_length(target, name):
    function = FUNCTIONS[name]
    attend = compiled(
        lambda q, k, v, *tensors: target.attention(q, k, v, PATTERN, score_mod=function.make(*tensors)), dynamic=True
    )
    for tokens in (30, 70):
        check(attend, *target.inputs(2, HEADS, tokens, 64), **function.options(target.device))


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.reach, self.attention = torch.nn.Embedding(20, HEADS), 9, lc.nn.SparseSelfAttention(PATTERN)

    def term(self, score, b, h, i, j, factor=1.0):
        return score * WARMTH + factor * F.gelu(self.table(i - j + self.reach)[h])

    def forward(self, q, k, v):
        return self.attention(q, k, v, score_mod=lambda *pair: self.term(*pair, factor=2.0))

    def make(self, factor):
        return lambda table: lambda s, b, h, i, j: s * WARMTH + factor * F.gelu(table[i - j + self.reach, h])


@pytest.mark.parametrize("backend", sweep([None, "aot_eager", "inductor"], quick=2))
@pytest.mark.parametrize("given", ["inside", "outside"])
def test_every_change_around_the_function_is_followed(backend, given, monkeypatch):
    layer, (q, k, v) = Layer(), reference.random_inputs(1, HEADS, 30, 16)
    score_mod = functools.partial(layer.term, factor=2.0)
    attend = layer if given == "inside" else lambda *qkv: lc.attention(*qkv, PATTERN, score_mod=score_mod)
    attend = compiled(attend, backend) if backend else attend

    def check_layer():
        grad_out, weight = reference.random_like(q), layer.table.weight
        out = attend(q, k, v)
        results = {"out": out.detach(), "dcaptured0": torch.autograd.grad(out, weight, grad_out)[0]}
        mask = oracle.allowed(SPEC, 30)
        reference.assert_accurate(results, q, k, v, mask, grad_out, make_score_mod=layer.make(2.0), captured=[weight])

    check_layer()
    layer.table.weight.data.mul_(2)
    check_layer()
    layer.table.weight = torch.nn.Parameter(reference.random_like(layer.table.weight))
    check_layer()
    layer.reach = 4
    check_layer()
    monkeypatch.setitem(globals(), "WARMTH", 2.0)
    check_layer()


def attend_with(function, **options):
    return lambda q, k, v, *tensors: lc.attention(q, k, v, PATTERN, score_mod=function.make(*tensors), **options)


def test_opcheck():
    q, k, v = (x.requires_grad_() for x in reference.random_inputs(1, HEADS, 20, 16))
    score_mod = DISTANCES.make(*DISTANCES.options("cpu")["captured"])
    given = checked(
        Arguments(q, k, v, q[0, 0, :, 0].detach().requires_grad_(), digest=PATTERN.digest, score_mod=score_mod), PATTERN
    )
    operands = [x.detach().requires_grad_() if isinstance(x, torch.Tensor) else x for x in operands_of(given)]
    assert set(torch.library.opcheck(SCORE_MOD_OPS[False].forward, operands).values()) == {"SUCCESS"}


def test_gradients_for_each_sample():
    """`b` counts the rows of a sample, and not those of all."""
    captured, attend = POSITIONS.options("cpu")["captured"], attend_with(POSITIONS)
    x = torch.stack(reference.random_inputs(2, HEADS, 20, 16))

    def loss(tensors, x):
        return attend(x, x, x, *tensors).square().sum()

    found = torch.func.vmap(torch.func.grad(loss), (None, 0))([each.detach() for each in captured], x)
    for nth, sample in enumerate(x):
        for got, wanted in zip(found, torch.autograd.grad(loss(captured, sample), captured), strict=True):
            assert torch.equal(got[nth], wanted)


def test_a_mapped_tensor_gets_its_gradient_from_plain_autograd():
    qkv, attend = reference.random_inputs(1, HEADS, 20, 16), attend_with(DISTANCES)
    tables = torch.randn(3, HEADS, 40, requires_grad=True)
    mapped = torch.func.vmap(lambda table: attend(*qkv, table))(tables)
    looped = torch.stack([attend(*qkv, table) for table in tables])
    assert torch.equal(mapped, looped)
    assert torch.equal(*(torch.autograd.grad(each.square().sum(), tables)[0] for each in (mapped, looped)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_inference_mode(reentrant):
    q, k, v = reference.random_inputs(1, HEADS, 21 + reentrant, 16)
    table = torch.randn(HEADS, 50 + reentrant, requires_grad=True)
    attend = attend_with(DISTANCES)
    with torch.inference_mode():
        first = attend(q, k, v, table)
    out = torch.utils.checkpoint.checkpoint(attend, q, k, v, table, use_reentrant=reentrant)
    out.sum().backward()
    assert torch.equal(first, out) and torch.equal(
        table.grad, *torch.autograd.grad(attend(q, k, v, table).sum(), table)
    )


def test_an_exported_graph_reads_new_values_and_refuses_to_drop_a_gradient():
    layer, qkv = Layer().requires_grad_(False), tuple(reference.random_inputs(1, HEADS, 20, 16))
    exported = torch.export.export(layer, qkv).module()
    for each in {*layer.parameters(), *exported.parameters()}:
        each.fill_diagonal_(3.0)
    assert torch.equal(exported(*qkv), layer(*qkv))
    with pytest.raises(ValueError, match="layoutc traced score_mod while one of its tensors needed no gradient"):
        exported.requires_grad_()(*qkv).sum().backward()


@only_on(TRITON_INTERPRETED, TRITON_CUDA, HOPPER_CUDA)
@pytest.mark.parametrize("lengths", sweep([(20, 20, 20), (41, 42, 43, 44)], quick=1), ids=["exact", "nearby"])
def test_a_replay_reads_the_new_tensor_and_gives_its_gradient(target, lengths, monkeypatch):
    from layoutc.backends.portable import launch

    attend = attend_with(DISTANCES, backend=target.backend)
    for nth, tokens in enumerate(lengths):
        if nth == len(lengths) - 1:
            monkeypatch.setattr(launch.Launch, "__init__", None)
        table = reference.random_like(torch.empty(HEADS, 99, device=target.device), seed=nth).requires_grad_()
        check(attend, *target.inputs(1, HEADS, tokens, 16, seed=nth), DISTANCES.make, [table])


@only_on(TRITON_CUDA, HOPPER_CUDA)
def test_a_cuda_graph_reads_the_tensor_anew(target):
    q, k, v = target.inputs(1, HEADS, 300, 64)
    grad_out, table = reference.random_like(q), torch.zeros(HEADS, 600, device=q.device, requires_grad=True)
    attend, graph = attend_with(DISTANCES, backend=target.backend), torch.cuda.CUDAGraph()
    reference.differentiate(attend, q, k, v, grad_out, captured=[table])
    with torch.cuda.graph(graph):
        results = reference.differentiate(attend, q, k, v, grad_out, captured=[table])
    table.data.normal_()
    graph.replay()
    mask = oracle.allowed(SPEC, 300)
    reference.assert_accurate(results, q, k, v, mask, grad_out, make_score_mod=DISTANCES.make, captured=[table])


def test_multihead_attention_takes_it_but_not_beside_a_nested_tensor():
    module = lc.nn.MultiheadAttention(16, 2, PATTERN, batch_first=True, dtype=torch.float64)
    x, slopes = torch.randn(1, 20, 16, dtype=torch.float64), torch.rand(2)

    def score_mod(score, b, h, i, j):
        return score - slopes[h] * (i - j).abs()

    torch.testing.assert_close(module(x, x, x, score_mod=score_mod)[0], module(x, x, x, alibi_slopes=slopes)[0])
    nested = torch.nested.as_nested_tensor([x[0], x[0, :5]])
    with pytest.raises(NotImplementedError, match="score_mod"):
        module(nested, nested, nested, score_mod=score_mod)


def test_the_staged_backend_refuses_it_by_name():
    with pytest.raises(NotImplementedError, match="'staged' does not take score_mod"):
        lc.attention(*reference.random_inputs(1, 1, 8, 16), PATTERN, score_mod=lambda s, *_: s, backend="staged")
