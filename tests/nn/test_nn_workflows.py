"""The modules as they are copied, stored, compiled, checkpointed and captured."""

import copy
import gc
import io
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import layoutc as lc
import reference
from layoutc.layout import cache
from layoutc.nn import MultiheadAttention, SparseSelfAttention
from random_specs import to_pattern
from targets import TORCH_CPU, TORCH_CUDA, TRITON_CUDA, USUAL, only_on

WIDTH, TOKENS = 64, 70
PATTERN = to_pattern(USUAL)


class Both(nn.Module):
    """One module after the other, on [batch, tokens, WIDTH]."""

    def __init__(self, pattern=PATTERN, **settings):
        super().__init__()
        self.projected = MultiheadAttention(WIDTH, 2, pattern, batch_first=True, **settings)
        self.plain = SparseSelfAttention(pattern, **settings)

    def forward(self, x, is_causal=False, **options):
        x = x + self.projected(x, x, x, is_causal=is_causal, **options)[0]
        heads = x.unflatten(2, (2, -1)).transpose(1, 2)
        return self.plain(heads, heads, heads, **options).transpose(1, 2).flatten(2)


@pytest.fixture(autouse=True)
def fresh_start():
    torch.manual_seed(0)
    torch.compiler.reset()


def model_and_input(target, batch=2, **settings):
    model = Both(backend=target.backend, **settings).to(target.device)
    return model, torch.randn(batch, TOKENS, WIDTH, device=target.device)


def step(model, x, run=None, **options):
    """The output and all gradients by name, under one seed."""
    torch.manual_seed(1)
    model.zero_grad()
    x = x.detach().requires_grad_()
    out = (model if run is None else run)(x, **options)
    out.backward(reference.random_like(out))
    results = {"out": out.detach(), "x": x.grad} | {name: weight.grad for name, weight in model.named_parameters()}
    return {name: result.clone() for name, result in results.items()}


def assert_close(got, expected):
    """A compiler may sum hundreds of float32 terms in another order."""
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


def compiled(model, target, **options):
    return torch.compile(
        model, fullgraph=True, backend="inductor" if target.device == "cuda" else "aot_eager", **options
    )


def scattered():
    """A pattern of data, which no other test keeps alive."""
    return lc.matrix(np.random.default_rng(7).random((TOKENS, TOKENS)) < 0.2) | lc.block(8, lc.random(1, seed=3))


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), saved_and_loaded])
def test_a_copy_outlives_its_original(duplicate):
    model, x = Both(scattered(), dropout=0.2, scale=0.3, softcap=5.0), torch.randn(2, TOKENS, WIDTH)
    expected = [step(model, x, is_causal=is_causal) for is_causal in (False, True)]
    model = duplicate(model)
    cache.clear_memory()
    gc.collect()
    for is_causal in (False, True):
        reference.assert_same_bits(step(model, x, is_causal=is_causal), expected[is_causal])


@pytest.mark.long
def test_a_used_model_runs_in_a_spawned_process():
    model, x = Both(scattered()).requires_grad_(False), torch.randn(2, TOKENS, WIDTH)
    expected = model(x, True)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        torch.testing.assert_close(pool.submit(model, x, True).result(timeout=600), expected)


def test_the_state_dict_holds_weights_alone_so_it_loads_under_another_pattern_and_length():
    trained, x = Both(scattered()), torch.randn(2, 2 * TOKENS, WIDTH)
    trained(x[:, :TOKENS])
    names = ["in_proj_weight", "in_proj_bias", "out_proj.weight", "out_proj.bias"]
    assert list(trained.state_dict()) == [f"projected.{name}" for name in names]
    torch.save(trained.state_dict(), file := io.BytesIO())
    file.seek(0)
    model = Both()
    model.load_state_dict(torch.load(file, weights_only=True))
    trained.projected.pattern = trained.plain.pattern = PATTERN
    assert torch.equal(model(x, True), trained(x, True))


def test_forward_and_backward_change_nothing_in_a_module():
    model = Both(dropout=0.2)

    def state():
        attributes = [{name: copy.copy(value) for name, value in vars(each).items()} for each in model.modules()]
        return attributes, [weight.tolist() for weight in model.parameters()]

    before = state()
    for tokens, options in ((TOKENS, {}), (9, {"is_causal": True, "cu_seqlens": torch.tensor([0, 4, 9])})):
        step(model, torch.randn(1, tokens, WIDTH), **options)
    assert state() == before


@only_on(TORCH_CPU, TRITON_CUDA)
def test_a_used_model_moves_between_dtypes_and_devices(target):
    model, x = Both(), torch.randn(2, TOKENS, WIDTH)
    expected = step(model, x)
    for device, dtype in (("cpu", torch.float64), (target.device, torch.float32), ("cpu", torch.float32)):
        results = step(model.to(device, dtype), x.to(device, dtype))
        assert (results["out"].device.type, results["out"].dtype) == (device, dtype)
        assert_close({name: result.to("cpu", torch.float32) for name, result in results.items()}, expected)
    assert model.to("meta")(x.to("meta")).shape == x.shape


@pytest.mark.parametrize("name", ["projected", "plain"])
def test_dropout_acts_in_training_only(name):
    model, x = Both(), torch.randn(2, TOKENS, WIDTH)
    expected = model(x)
    model.get_submodule(name).dropout = 0.5
    assert not torch.allclose(model(x), expected, atol=1e-2)
    assert not torch.allclose(model(x), model(x), atol=1e-2)
    assert torch.equal(model.eval()(x), expected)


@pytest.mark.long
@only_on(TORCH_CPU, TRITON_CUDA)
def test_one_compiled_graph_serves_every_length(target):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 32, dropout=0.0, batch_first=True, device=target.device)
    layer.self_attn = MultiheadAttention.from_torch(layer.self_attn, PATTERN)
    run = compiled(layer, target, dynamic=True)
    for nth, (batch, tokens) in enumerate([(3, 70), (5, 129), (2, 11)]):
        x = torch.randn(batch, tokens, WIDTH, device=target.device)
        options = {"src_key_padding_mask": torch.rand(batch, tokens, device=x.device) < 0.2, "is_causal": True}
        with torch.compiler.set_stance("fail_on_recompile" if nth else "default"):
            assert_close(step(layer, x, run, **options), step(layer, x, **options))


@pytest.mark.long
@only_on(TORCH_CPU, TRITON_CUDA)
def test_one_compiled_graph_serves_any_number_of_documents(target):
    model, _ = model_and_input(target)
    run = compiled(model, target, dynamic=True)
    for nth, boundaries in enumerate([[0, 9, 30, 70], [0, 1, 2, 50, 51, 99]]):
        x = torch.randn(1, boundaries[-1], WIDTH, device=target.device)
        options = {"cu_seqlens": torch.tensor(boundaries, device=x.device), "max_seqlen": 50 + nth}
        with torch.compiler.set_stance("fail_on_recompile" if nth else "default"):
            assert_close(step(model, x, run, **options), step(model, x, **options))


@pytest.mark.long
@only_on(TORCH_CPU)
def test_a_compiled_model_follows_its_mode_and_a_new_pattern(target):
    model, x = model_and_input(target, dropout=0.3)
    run = compiled(model, target)
    assert_close(step(model, x, run), step(model, x))
    with torch.no_grad():
        assert_close(run.eval()(x), model(x))
        model.projected.pattern = lc.window(last=2)
        assert_close(run(x), model(x))


def test_an_exported_model_takes_other_lengths():
    model, x = Both().eval(), torch.randn(2, TOKENS, WIDTH)
    exported = torch.export.export(model, (x,), dynamic_shapes=({1: torch.export.Dim.DYNAMIC},))
    assert_close(exported.module()(x[:, :33]), model(x[:, :33]))


@only_on(TORCH_CPU, TRITON_CUDA)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_computes_as_the_model_would_in_that_dtype_and_keeps_float32_gradients(target, dtype):
    model, x = model_and_input(target)

    def attend(model):
        return lambda x: model.projected(x, x, x)[0]

    got = step(model, x, torch.autocast(target.device, dtype)(attend(model)))
    cast = copy.deepcopy(model).to(dtype)
    expected = step(cast, x.to(dtype), attend(cast))
    assert {name: result.dtype for name, result in got.items()} == dict.fromkeys(got, torch.float32) | {"out": dtype}
    torch.testing.assert_close({name: result.to(dtype) for name, result in got.items()}, expected)
    with torch.autocast(target.device, dtype):
        assert model(x).dtype == dtype


@only_on(TORCH_CPU, TRITON_CUDA)
@pytest.mark.parametrize("way", ["plain", "reentrant", "compiled"])
def test_checkpointing_with_dropout_and_documents_changes_nothing(target, way):
    model, x = model_and_input(target, batch=1, dropout=0.3)
    cu_seqlens = torch.tensor([0, 9, TOKENS], device=x.device)

    def attend(x):
        return model(x, cu_seqlens=cu_seqlens, max_seqlen=64)

    def run(x):
        return checkpoint(attend, x, use_reentrant=way == "reentrant")

    # Inductor draws other random numbers than eager mode does, and so on a GPU does a graph-safe checkpoint.
    with torch._functorch.config.patch(graphsafe_rng_functionalization=False):
        got = step(model, x, torch.compile(run, fullgraph=True, backend="aot_eager") if way == "compiled" else run)
    assert_close(got, step(model, x, attend))


@only_on(TORCH_CPU, TORCH_CUDA, TRITON_CUDA)
@pytest.mark.usefixtures("cache_folder")
@pytest.mark.parametrize("is_packed", [False, True])
def test_training_follows_inference_mode(target, is_packed):
    # Its own pattern, so that the first call makes every table.
    pattern = lc.window(last=11 + is_packed) | lc.columns(first=2)
    model, x = model_and_input(target, batch=1, pattern=pattern)
    options = {"cu_seqlens": torch.tensor([0, 9, TOKENS], device=x.device)} if is_packed else {}
    with torch.inference_mode():
        inferred = model.eval()(x, **options)
    after = step(model.train(), x, **options)
    assert_close(inferred, after["out"])
    cache.clear_memory()
    reference.assert_same_bits(after, step(model, x, **options))


@only_on(TRITON_CUDA)
def test_a_captured_training_step_follows_new_inputs_and_boundaries(target):
    model, x = model_and_input(target, batch=1)
    cu_seqlens = torch.tensor([0, 9, TOKENS], device=x.device)

    def train():
        out = model(x, cu_seqlens=cu_seqlens, max_seqlen=64)
        return out.detach(), *torch.autograd.grad(out, list(model.parameters()), x)

    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        train()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = train()
    for cut in (33, 60):
        x.normal_()
        cu_seqlens[1] = cut
        graph.replay()
        assert_close(captured, train())


@only_on(TRITON_CUDA)
@pytest.mark.usefixtures("cache_folder")
@pytest.mark.parametrize("is_packed", [False, True])
def test_reduce_overhead_from_a_cold_start(target, is_packed):
    # Its own pattern, so that the tables are first made while inductor's graphs own the allocator.
    model, x = model_and_input(target, batch=1, pattern=lc.window(last=21 + is_packed) | lc.columns(first=2))
    run, cases = compiled(model, target, mode="reduce-overhead"), []
    for cut in (9, 20, 33, 60):
        options = {"cu_seqlens": torch.tensor([0, cut, TOKENS], device=x.device), "max_seqlen": 64} if is_packed else {}
        x = torch.randn_like(x) + cut / 60
        torch.compiler.cudagraph_mark_step_begin()
        cases.append((x, options, step(model, x, run, **options)))
    for x, options, got in cases:
        assert_close(got, step(model, x, **options))


@pytest.mark.parametrize("pattern", [lc.causal(), lc.layers(lc.causal(), lc.window(last=3))], ids=["one", "two"])
def test_many_layers_compile_one_by_one(pattern):
    torch.compiler.reset()
    q = torch.randn(1, 1, 10, 8)
    traced = torch.compile(lambda layer: lc.attention(q, q, q, pattern, layer=layer), fullgraph=True, backend="eager")
    for layer in range(12):
        module = lc.nn.SparseSelfAttention(pattern, layer=layer)
        module.compile(fullgraph=True, backend="eager")
        expected = lc.attention(q, q, q, pattern, layer=layer)
        assert module.layer == layer and torch.equal(module(q, q, q), expected) and torch.equal(traced(layer), expected)
