"""`inputs=` as an argument: what is refused, and how it goes through autograd, tracers and CUDA graphs."""

import pytest
import torch

import layoutc as lc
import reference
from targets import HOPPER_CUDA, TORCH_CPU, TRITON_CUDA, TRITON_INTERPRETED, only_on

TOKENS = 40
PATTERN = (lc.window(last=3) | lc.global_(input="g") | lc.selected(input="top", queries=16, keys=16)) & lc.causal()


def inputs_for(seed, batch=2, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    flags = torch.rand(batch, TOKENS, generator=generator) < 0.1
    return {"g": flags.to(device), "top": torch.randint(-1, 3, (batch, 2, 3, 2), generator=generator).to(device)}


def operands(**sizes):
    return reference.random_inputs(2, 4, TOKENS, 16, kv_heads=2, **sizes)


BAD = {
    "missing": ({"g": None}, ValueError, "has the input 'g'"),
    "unused": ({"other": torch.ones(1)}, ValueError, r"inputs\['other'\] is not used"),
    "no tensor": ({"g": [True]}, TypeError, r"inputs\['g'\] must be a tensor"),
    "dtype of flags": ({"g": torch.ones(2, TOKENS, dtype=torch.int64)}, TypeError, r"inputs\['g'\] must be bool"),
    "dtype of lists": ({"top": torch.ones(2, 2, 3, 2)}, TypeError, r"inputs\['top'\] must be int32 or int64"),
    "length": (
        {"g": torch.ones(2, TOKENS + 1, dtype=torch.bool)},
        ValueError,
        r"inputs\['g'\] must be \[batch, keys\]",
    ),
    "batch": ({"g": torch.ones(3, TOKENS, dtype=torch.bool)}, ValueError, r"\[1 or 2, 40\], got \[3, 40\]"),
    "heads": ({"top": torch.ones(2, 3, 3, 2).long()}, ValueError, r"inputs\['top'\].*1 or 2 or 4"),
    "device": ({"g": torch.ones(2, TOKENS, dtype=torch.bool, device="meta")}, ValueError, r"inputs\['g'\] must be on"),
    "too high": ({"top": torch.full((2, 2, 3, 2), 3)}, ValueError, r"inputs\['top'\].*from 0 to 2.*got 3"),
    "too low": ({"top": torch.full((2, 2, 3, 2), -2)}, ValueError, r"inputs\['top'\].*got -2"),
}


@only_on(TORCH_CPU, TRITON_INTERPRETED)
@pytest.mark.parametrize("name", BAD)
def test_bad_inputs_are_named_before_any_launch(target, name, monkeypatch):
    monkeypatch.setattr("layoutc.backends.dispatch.fused_forward", lambda *_: pytest.fail("it launched"))
    changes, error, message = BAD[name]
    inputs = {name: value for name, value in (inputs_for(0) | changes).items() if value is not None}
    with pytest.raises(error, match=message):
        target.attention(*operands(), PATTERN, inputs=inputs)


def test_what_takes_no_inputs_refuses_them_by_name():
    (q, k, v), inputs = operands(), inputs_for(0)
    with pytest.raises(ValueError, match="has the input 'g'"):
        lc.attention(q[:, :, :0], k, v, lc.columns(input="g"))
    with pytest.raises(TypeError, match="inputs must be a dict"):
        lc.attention(q, k, v, PATTERN, inputs=inputs["g"])
    with pytest.raises(ValueError, match=r"inputs\['g'\] is not used: a Layout"):
        lc.attention(q, k, v, lc.compile(lc.causal(), TOKENS), inputs=inputs)
    with pytest.raises(NotImplementedError, match="backend='staged' does not take inputs"):
        lc.attention(q, k, v, PATTERN, inputs=inputs, backend="staged")
    with pytest.raises(ValueError, match="attention_weights takes no pattern with inputs"):
        lc.attention_weights(q, k, PATTERN)
    with pytest.raises(ValueError, match=r"inputs\['g'\].*every query must have its own key"):
        lc.attention(q, k, v, lc.rows(input="g"), inputs={"g": inputs["g"]}, q_offset=1)


def test_a_layer_needs_only_its_own_inputs():
    (q, k, v), inputs = operands(), inputs_for(0)
    own = lc.selected(input="top", queries=16, keys=16)
    pattern, expected = lc.layers(lc.global_(input="g"), own), lc.attention(q, k, v, own, inputs={"top": inputs["top"]})
    for given in (inputs, {"top": inputs["top"]}):
        assert torch.equal(lc.attention(q, k, v, pattern, layer=1, inputs=given), expected)
    with pytest.raises(ValueError, match="has the input 'g'"):
        lc.attention(q, k, v, pattern, layer=0, inputs={"top": inputs["top"]})


def test_changing_an_input_before_the_backward_pass_raises():
    (q, k, v), inputs = operands(), inputs_for(0)
    out = lc.attention(q.requires_grad_(), k, v, PATTERN, inputs=inputs)
    inputs["top"].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def step(attend, q, k, v, inputs):
    return reference.differentiate(lambda *qkv: attend(*qkv, inputs), q, k, v, q)


@only_on(TORCH_CPU, TRITON_CUDA, HOPPER_CUDA)
def test_one_compiled_graph_follows_new_data(target):
    def attend(q, k, v, inputs):
        return target.attention(q, k, v, PATTERN, inputs=inputs)

    torch._dynamo.reset()
    options = {"backend": "aot_eager"} if target.device == "cpu" else {"mode": "reduce-overhead"}
    compiled, qkv = torch.compile(attend, fullgraph=True, **options), operands(dtype=target.dtype, device=target.device)
    for seed in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        inputs = inputs_for(seed, device=target.device)
        with torch.compiler.set_stance("fail_on_recompile" if seed else "default"):
            reference.assert_same_bits(step(compiled, *qkv, inputs), step(attend, *qkv, inputs))


def test_vmap_over_inputs_gives_what_a_loop_does():
    (q, k, v), samples = operands(), [inputs_for(seed) for seed in range(3)]

    def attend(flags):
        return lc.attention(q, k, v, PATTERN, inputs={"g": flags, "top": samples[0]["top"][:1]})

    flags = torch.stack([each["g"] for each in samples])
    torch.testing.assert_close(torch.func.vmap(attend)(flags), torch.stack([attend(each) for each in flags]))


@only_on(TRITON_CUDA, HOPPER_CUDA)
def test_a_cuda_graph_replays_with_new_contents_and_nothing_waits(target):
    pattern = PATTERN | lc.groups(input="ids") | lc.selected(input="keys", queries=1, keys=1) | lc.random(2)

    def more_inputs(seed):
        ids, keys = (
            torch.randint(5, (2, TOKENS), device="cuda"),
            torch.randint(TOKENS, (2, 1, TOKENS, 3), device="cuda"),
        )
        return inputs_for(seed, device="cuda") | {"ids": ids, "keys": keys}

    def attend(q, k, v, inputs):
        return target.attention(q, k, v, pattern, inputs=inputs)

    qkv, inputs, graph = operands(dtype=target.dtype, device="cuda"), more_inputs(0), torch.cuda.CUDAGraph()
    step(attend, *qkv, inputs)
    with torch.cuda.graph(graph):
        captured = step(attend, *qkv, inputs)
    for seed in (1, 2):
        for name, tensor in more_inputs(seed).items():
            inputs[name].copy_(tensor)
        graph.replay()
        reference.assert_same_bits(captured, step(attend, *qkv, inputs))
