"""Every transform of torch gives the right result, or an error that names layoutc."""

import warnings

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import layoutc as lc
import reference
from sweeps import sweep
from targets import HOPPER_CUDA, TORCH_CPU, TRITON_CUDA, TRITON_INTERPRETED, only_on

PATTERN = lc.heads(lc.window(last=9), lc.causal() & lc.stride(3))
TOKENS, SAMPLES = 33, 3
LAYOUT = lc.compile(PATTERN, TOKENS, heads=2)
SDD, DSD = lc.MatMul(LAYOUT, 16, "sdd", trans_b=True), lc.MatMul(LAYOUT, 16, "dsd")
SOFTMAX = lc.Softmax(LAYOUT, 16)
ALLOWED = torch.from_numpy(LAYOUT.token_mask())

# Each takes q, k, v and a bias that all batch rows share.
WAYS = {
    "fused": lambda q, k, v, bias: lc.attention(q, k, v, PATTERN, bias=bias),
    "staged": lambda q, k, v, bias: lc.attention(q, k, v, PATTERN, bias=bias, backend="staged"),
    "weights": lambda q, k, v, bias: lc.attention_weights(q, k, PATTERN, bias=bias).to_dense() @ v,
    "stages": lambda q, k, v, bias: DSD(SOFTMAX(SDD(q, k), 0.5, rpe=bias), v),
}
EACH_WAY = pytest.mark.parametrize("attend", WAYS.values(), ids=WAYS)


def dense(q, k, v, bias):
    return (q @ k.mT / 2 + bias).masked_fill(~ALLOWED, -torch.inf).softmax(-1) @ v


def operands(*samples):
    generator = torch.Generator().manual_seed(0)
    shapes = [(2, 2, TOKENS, 4)] * 3 + [(1, 2, 1, TOKENS)]
    return [torch.randn(*samples, *shape, generator=generator, dtype=torch.float64) for shape in shapes]


def gradients(attend):
    return func.grad(lambda *x: attend(*x).square().sum(), argnums=(0, 1, 2, 3))


def pulled_back(attend):
    return lambda *x: func.vjp(attend, *x)[1](x[0])


def jacobian(attend):
    return func.jacrev(lambda *x: attend(*x)[0, :, 20], argnums=(0, 1, 2, 3))


def traced(attend):
    return lambda *x: make_fx(gradients(attend), tracing_mode="fake", _allow_non_fake_inputs=True)(*x)(*x)


class OpCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names += [op.name()] * (op.namespace == "layoutc")
        return op(*args, **kwargs or {})


@EACH_WAY
@pytest.mark.parametrize("transform", [gradients, pulled_back, jacobian, func.functionalize, traced])
def test_reverse_mode_and_tracers(attend, transform):
    torch.testing.assert_close(transform(attend)(*operands()), transform(dense)(*operands()))


@EACH_WAY
@pytest.mark.parametrize("axes", [(0, 0, 0, 0), (2, None, None, None), (None, None, None, 0)], ids=str)
def test_gradients_for_each_sample_take_as_many_ops_as_for_one(attend, axes):
    given = [x[0] if axis is None else x.movedim(0, axis) for x, axis in zip(operands(SAMPLES), axes, strict=True)]
    with OpCounter() as alone:
        gradients(attend)(*operands())
    with OpCounter() as mapped:
        found = func.vmap(gradients(attend), axes)(*given)
    assert mapped.names == alone.names != []
    torch.testing.assert_close(found, func.vmap(gradients(dense), axes)(*given))


@EACH_WAY
def test_autograd_reaches_through_nested_maps(attend):
    def through(function):
        leaves = [x.requires_grad_() for x in operands(2, SAMPLES)]
        out = func.vmap(func.vmap(function, (0, 0, None, None)))(*leaves[:2], leaves[2][:, 0], leaves[3][:, 0])
        return out, torch.autograd.grad(out.square().sum(), leaves)

    torch.testing.assert_close(through(attend), through(dense))


def per_sample_options(device):
    def numbers(*rows):
        return torch.tensor(rows, device=device)

    return {
        "cu_seqlens": numbers([0, 5, 33], [0, 20, 30], [0, 0, 1]),
        "starts": numbers([0], [7], [32]),
        "q_offset": numbers(0, 3, 21),
        "key_padding_mask": (torch.arange(SAMPLES * TOKENS, device=device) % 4 == 0).view(SAMPLES, 1, TOKENS),
        "alibi_slopes": numbers([0.1, 0.2], [0.3, 0.0], [0.5, 1.0]),
    }


@only_on(TORCH_CPU, TRITON_INTERPRETED, TRITON_CUDA)
@pytest.mark.parametrize("is_mapped", sweep([True, False]), ids=["mapped", "shared"])
@pytest.mark.parametrize("name", sweep(list(per_sample_options("cpu")), 2))
def test_each_option_under_vmap_gives_what_a_loop_does(target, name, is_mapped):
    q, k, v = (x[:, None] for x in target.inputs(SAMPLES, 2, TOKENS, 16, kv_heads=1, dtype=torch.float32))
    q, option = q[..., :12, :] if name == "q_offset" else q, per_sample_options(target.device)[name]

    def step(q, k, v, option):
        results, back = func.vjp(lambda *x: target.attention(*x, PATTERN, return_lse=True, **{name: option}), q, k, v)
        return *results, *back((q, q[..., 0]))

    found = func.vmap(step, (0, 0, 0, 0 if is_mapped else None))(q, k, v, option if is_mapped else option[1])
    for nth in (1, 2):
        expected = step(q[nth], k[nth], v[nth], option[nth if is_mapped else 1])
        torch.testing.assert_close([x[nth] for x in found], list(expected))


@only_on(TRITON_CUDA, HOPPER_CUDA)
def test_long_packed_samples_under_vmap(target):
    q, k, v = (x[:, None] for x in target.inputs(2, 2, 1500, 64))
    bounds = torch.tensor([[0, 100, 1400], [0, 900, 1500]], device=target.device)
    k[0, :, :, 1400:] = v[0, :, :, 1400:] = torch.nan

    def step(q, k, v, bounds):
        out, back = func.vjp(lambda *x: target.attention(*x, PATTERN, cu_seqlens=bounds, max_seqlen=1500), q, k, v)
        return out, *back(q)

    looped = [torch.stack(each) for each in zip(*map(step, q, k, v, bounds), strict=True)]
    torch.testing.assert_close(list(func.vmap(step)(q, k, v, bounds)), looped)


def test_dropout_follows_vmap_s_randomness():
    q = operands()[0].expand(SAMPLES, -1, -1, -1, -1)
    same, different = (
        func.vmap(lambda x: lc.attention(x, x, x, PATTERN, dropout_p=0.5), randomness=kind)(q)
        for kind in ("same", "different")
    )
    assert torch.equal(same[0], same[1]) and not torch.equal(different[0], different[1])


def test_modules_give_gradients_for_each_sample():
    module = lc.nn.MultiheadAttention(8, 2, PATTERN, dtype=torch.float64)
    x, masks = torch.randn(SAMPLES, TOKENS, 8).double(), torch.randn(SAMPLES, TOKENS, TOKENS).double()

    def loss(weights, x, mask):
        return func.functional_call(module, weights, (x, x, x), {"attn_mask": mask})[0].square().sum()

    found = func.vmap(func.grad(loss), (None, 0, 0))(weights := dict(module.named_parameters()), x, masks)
    expected = torch.autograd.grad(loss(weights, x[1], masks[1]), list(weights.values()))
    torch.testing.assert_close([each[1] for each in found.values()], list(expected))


@pytest.mark.parametrize("way", ["fused", "staged"])
def test_compiled_gradients_for_each_sample(way):
    compiled = torch.compile(func.vmap(gradients(WAYS[way])), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(*operands(SAMPLES)), func.vmap(gradients(dense))(*operands(SAMPLES)))


def with_jvp(function, q):
    return func.jvp(function, (q,), (q,))[1]


def with_duals(function, q):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(q, q))).tangent


def with_jacfwd(function, q):
    return func.jacfwd(function)(q)


@EACH_WAY
@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("push_forward", sweep([with_jvp, with_duals, with_jacfwd], 2))
def test_forward_mode_is_refused_rather_than_zero(attend, push_forward, compiles):
    q, *others = operands()
    torch._dynamo.reset()
    run = torch.compile(push_forward, backend="aot_eager") if compiles else push_forward
    with pytest.raises(RuntimeError, match="layoutc has no forward-mode derivative"):
        run(lambda q: attend(q, *others), q)


@EACH_WAY
def test_a_tangent_that_comes_from_outside_or_backwards_is_refused(attend):
    q, *others = operands()
    out, compiled = attend(q.requires_grad_(), *others), torch.compile(attend, backend="aot_eager")
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(q.detach(), q.detach())
        with pytest.raises(RuntimeError, match="layoutc has no forward-mode derivative"):
            compiled(dual, *others)
        with pytest.raises(NotImplementedError, match="layoutc has no forward-mode derivative"):
            torch.autograd.grad(out, q, dual)


def test_a_call_without_tangents_may_stand_inside_forward_mode():
    given = operands()
    found = with_jvp(lambda x: x * WAYS["fused"](*given), given[0])
    torch.testing.assert_close(found, given[0] * dense(*given))


@EACH_WAY
def test_a_second_derivative_is_refused_rather_than_dropped(attend):
    q, *others = operands()
    slope = func.grad(lambda q: attend(q, *others).sum())
    with pytest.raises(NotImplementedError, match=r"layoutc\.\w+ has no second derivative"):
        func.grad(lambda q: slope(q).square().sum())(q)


def jit_traced(function, *example):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.jit.trace(function, example)


@pytest.mark.parametrize("backend", ["auto", "staged"])
def test_a_jit_trace_follows_offsets_and_sizes(backend):
    def attend(q, k, offset):
        return lc.attention(q, k, k, PATTERN, q_offset=offset, backend=backend)

    q, k, _ = reference.random_inputs(1, 2, 10, 8, keys=40)
    trace = jit_traced(attend, q, k, torch.tensor(3))
    for changed in [(q, k, torch.tensor(25)), (q[..., :5, :4], k[..., :4], torch.tensor(3))]:
        assert torch.equal(trace(*changed), attend(*changed))


@pytest.mark.parametrize("gives_longest", [False, True])
def test_a_jit_trace_follows_boundaries(gives_longest):
    def attend(q, bounds):
        longest = bounds.diff().max() if gives_longest else None
        return lc.attention(q, q, q, PATTERN, cu_seqlens=bounds, max_seqlen=longest)

    q, longer = reference.random_inputs(1, 2, 100, 8)[0], torch.tensor([0, 10, 100])
    assert torch.equal(jit_traced(attend, q, torch.tensor([0, 50, 100]))(q, longer), attend(q, longer))


def test_what_a_trace_or_a_map_of_stored_blocks_cannot_follow_is_refused():
    q, offsets = operands()[0], torch.tensor([0, 20])

    def weights(q, offset=None):
        return lc.attention_weights(q, q, PATTERN, q_offset=offset).values

    with pytest.raises(NotImplementedError, match=r"layoutc\.attention_weights cannot be traced or mapped"):
        jit_traced(weights, q, offsets[0])
    with pytest.raises(NotImplementedError, match=r"layoutc\.attention_weights cannot be traced or mapped"):
        func.vmap(weights, (None, 0))(q, offsets)
    with pytest.raises(RuntimeError, match=r"layoutc\.attention_weights was traced for"):
        jit_traced(weights, q)(q[:, :, :20])
    with pytest.raises(NotImplementedError, match="layoutc cannot map backend='staged' over q_offset"):
        func.vmap(lambda at: lc.attention(q, q, q, PATTERN, q_offset=at, backend="staged"))(offsets)


@pytest.mark.parametrize("backend", ["auto", "staged"])
def test_an_exported_program_follows_its_offset(backend):
    class Attend(torch.nn.Module):
        def forward(self, q, k, offset):
            return lc.attention(q, k, k, PATTERN, q_offset=offset, backend=backend)

    q, k, _ = reference.random_inputs(1, 2, 10, 8, keys=40)
    exported = torch.export.export(Attend(), (q, k, torch.tensor(3))).module()
    assert torch.equal(exported(q, k, torch.tensor(25)), Attend()(q, k, 25))
