"""Real runs on 2, 3 and 4 ranks, against dense attention on the whole sequence and against the estimator's count."""

import contextlib
import os
import random
import re
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.autograd import forward_ad
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import layoutc as lc
import oracle
import reference
from layoutc import distributed
from layoutc.compat import deepspeed, torch_blocksparse
from layoutc.distributed import plans, sharded
from memory import peak_tensor_bytes
from processes import ROOT
from random_specs import to_pattern
from sweeps import sweep
from worlds import LOOPBACK, World

WINDOW = {"window": {"before": 40, "after": 7}}
PER_HEAD = {
    "any": [
        {"heads": [{"window": {"last": 30}}, {"chunks": {"size": 50}}, {"stride": {"every": 9}}]},
        {"block": 64, "columns": {"every": 4, "shift_per_head": 1}},
        {"block": 32, "random": {"per_row": 1, "per_head": True}},
    ]
}
SPECS = {
    "window": WINDOW,
    "global": {"any": [WINDOW, {"global": {"at": [0, 130, -1]}}]},
    "strided": {"causal": True, "pattern": {"any": [{"window": {"last": 8}}, {"stride": {"every": 8}}]}},
    "per head": PER_HEAD,
    "idle ranks": {"rows": {"first": 5}},
}
EXCHANGES = ["keys", "heads"]


@pytest.fixture(scope="module")
def worlds():
    started = {size: World(size) for size in (1, 2, 3, 4)}
    yield started
    for world in started.values():
        world.close()


def own_shard(tensor, group=None):
    return tensor.tensor_split(dist.get_world_size(group), dim=-2)[dist.get_rank(group)]


def gradient_for(q, v):
    return reference.random_like(q.new_empty(*q.shape[:-1], v.shape[-1]))


def attend_on_rank(pattern, shape, sizes, options):
    """This rank's results, and the bytes of q, k, v, the output and their gradients that it sent and received."""
    q, k, v = reference.random_inputs(*shape, **sizes)
    shards = [own_shard(x) for x in (q, k, v, gradient_for(q, v))]
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
        results = reference.differentiate(lambda *qkv: distributed.attention(*qkv, pattern, **options), *shards)
    moved = [call.args[:2] for call in spy.call_args_list if call.args[0].is_floating_point()]
    received, sent = (sum(buffers[side].nbytes for buffers in moved) for side in (0, 1))
    return {name: result.cpu().double().numpy() for name, result in results.items()}, sent, received


def check(world, spec, heads=4, tokens=396, options=None, dim=8, **sizes):
    """Holds a run to the accuracy rule, and its traffic to the estimate. Returns the results."""
    pattern, shape, options = to_pattern(spec), (2, heads, tokens, dim), options or {}
    shards, sent, received = zip(*world.run(attend_on_rank, pattern, shape, sizes, options), strict=True)
    q, k, v = reference.random_inputs(*shape, **sizes)
    results = {name: torch.tensor(np.concatenate([shard[name] for shard in shards], -2)).to(q) for name in shards[0]}
    layer = options.get("layer")
    mask = oracle.allowed(spec, tokens, k.shape[2], heads=heads, layer=layer)
    reference.assert_accurate(results, q, k, v, mask, gradient_for(q, v), scale=options.get("scale"))

    call = tokens, 2, heads, dim, q.dtype, True, *k.shape[1:3], layer
    count = lc.estimate(pattern, *call, value_dim=v.shape[3], ranks=world.size).ranks
    exchange = options.get("exchange", count.exchange)
    assert (sent, received) == (count.sent_bytes[exchange], count.received_bytes[exchange])
    return results


@pytest.mark.long
@pytest.mark.parametrize("exchange", EXCHANGES)
def test_values_with_a_head_size_of_their_own_and_a_rank_without_heads(worlds, exchange):
    check(worlds[3], WINDOW, heads=2, options={"exchange": exchange}, value_dim=12)


@pytest.mark.parametrize("exchange", EXCHANGES)
@pytest.mark.parametrize("name", SPECS)
@pytest.mark.parametrize("size", sweep([3, 2, 4]))
def test_outputs_gradients_and_traffic(worlds, size, name, exchange):
    check(worlds[size], SPECS[name], options={"exchange": exchange})


@pytest.mark.long
@pytest.mark.parametrize("exchange", sweep(list(EXCHANGES)[::-1]))
@pytest.mark.parametrize(
    ("size", "heads", "kv_heads"),
    [(2, 6, 3), (3, 10, 5), (4, 6, 1), (4, 2, 2), (3, 20, 5)],
    ids=["a shared KV head", "uneven heads", "one KV head", "ranks without a head", "two shared KV heads"],
)
def test_grouped_heads_and_counts_that_do_not_divide(worlds, size, heads, kv_heads, exchange):
    check(worlds[size], PER_HEAD, heads, 204, {"exchange": exchange}, kv_heads=kv_heads)


@pytest.mark.parametrize("exchange", EXCHANGES)
def test_layer_scale_16_bits_and_more_keys_than_queries(worlds, exchange):
    options = {"exchange": exchange, "layer": 1, "scale": 0.2}
    check(worlds[3], {"layers": ["full", SPECS["global"]]}, 4, 150, options, keys=420, kv_heads=2, dtype=torch.bfloat16)


@pytest.mark.long
@pytest.mark.parametrize(("spec", "exchange"), [(WINDOW, "keys"), ("causal", "heads")])
def test_the_choice_is_the_estimators_and_repeats_its_bits(worlds, spec, exchange):
    chosen = check(worlds[4], spec, tokens=512)
    reference.assert_same_bits(chosen, check(worlds[4], spec, tokens=512, options={"exchange": exchange}))


@pytest.mark.long
def test_one_rank_exchanges_nothing(worlds):
    check(worlds[1], PER_HEAD, tokens=100)


@pytest.mark.gpu
@pytest.mark.parametrize("exchange", EXCHANGES)
def test_two_ranks_share_a_gpu(worlds, exchange):
    options = {"exchange": exchange}
    check(worlds[2], PER_HEAD, 4, 1000, options, dim=64, kv_heads=2, dtype=torch.float16, device="cuda")


def refuses_unequal_shards():
    q = torch.zeros(1, 2, 64 + dist.get_rank(), 16, device="cuda")
    with pytest.raises(ValueError, match="q's shape"):
        distributed.attention(q, q, q, lc.causal())


@pytest.mark.gpu
def test_two_ranks_talk_through_nccl():
    """Among these, a rank sends nothing, all sizes are zero, a rank has no head, and keys are listed one by one."""
    cases = [({"window": {"last": 40}}, "keys", 4), ({"chunks": {"size": 128}}, "keys", 4), ("causal", "heads", 1)]
    with contextlib.closing(World(2, "nccl")) as world:
        for spec, exchange, heads in [*cases, (PER_HEAD, "keys", 4)]:
            check(world, spec, heads, 256, {"exchange": exchange}, dim=64, dtype=torch.float16, device="cuda")
        world.run(refuses_unequal_shards)


def refuses_transforms():
    q = torch.ones(1, 1, 8, 4)
    with pytest.raises(NotImplementedError, match=r"layoutc\.distributed does not run under torch\.func"):
        torch.func.grad(lambda q: distributed.attention(q, q, q, lc.causal()).sum())(q)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="layoutc has no forward-mode"):
        distributed.attention(q, forward_ad.make_dual(q, q), q, lc.causal(), exchange="heads")


def test_transforms_are_refused_by_name(worlds):
    worlds[2].run(refuses_transforms)


def other_ways_to_call(exchange):
    pattern = to_pattern(SPECS["global"])
    q, k, v = (x[:, 0] for x in reference.random_inputs(2, 1, 200, 8, dtype=torch.float64))
    whole = reference.differentiate(lambda *qkv: lc.attention(*qkv, pattern), q, k, v, torch.ones_like(q))
    pair = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][dist.get_rank() % 2]
    q, k, v = (own_shard(x, pair) for x in (q, k, v))

    def attend(q, k, v):
        return distributed.attention(q, k, v, pattern, pair, exchange=exchange)

    def assert_right(name, result):
        torch.testing.assert_close(result, own_shard(whole[name], pair))

    with torch.inference_mode():
        assert_right("out", attend(q, k, v))
    for wrapped in (torch.compile(attend, backend="eager"), lambda *qkv: checkpoint(attend, *qkv, use_reentrant=False)):
        for name, result in reference.differentiate(wrapped, q, k, v, torch.ones_like(q)).items():
            assert_right(name, result)
    for nth, name in enumerate(["dq", "dk", "dv"]):
        inputs = [x.detach().requires_grad_(each == nth) for each, x in enumerate((q, k, v))]
        attend(*inputs).sum().backward()
        assert_right(name, inputs[nth].grad)
    with torch.autocast("cpu", torch.bfloat16):
        assert attend(q.float(), k.bfloat16(), v.float()).dtype == torch.bfloat16
    assert attend(q[:0], k[:0], v[:0]).shape == (0, 100, 8)


@pytest.mark.long
@pytest.mark.parametrize("exchange", EXCHANGES)
def test_subgroups_three_axes_compiling_checkpoints_and_some_gradients(worlds, exchange):
    worlds[4].run(other_ways_to_call, exchange)


def count_plans():
    counts = []
    with mock.patch.object(sharded, "make_plan", wraps=plans.make_plan) as spy:
        for batch, forgets in ((1, False), (3, False), (1, dist.get_rank() == 1), (1, False)):
            if forgets:
                sharded._slots.clear()
            distributed.attention(*torch.ones(3, batch, 2, 70, 4), lc.window(last=11))
            counts.append(spy.call_count)
    return counts


def test_a_plan_is_made_once_and_again_by_all_if_one_rank_loses_it(worlds):
    assert worlds[3].run(count_plans) == [[1, 1, 2, 2]] * 3


def peak_of_a_step():
    q, k, v = reference.random_inputs(1, 4, 2048, 64)

    def step():
        reference.differentiate(lambda *qkv: distributed.attention(*qkv, lc.load("streaming", keys=64)), q, k, v, q)

    step()
    return peak_tensor_bytes(step, "cpu")


@pytest.mark.long
def test_a_ranks_memory_does_not_grow_with_the_sequence(worlds):
    halves, quarters = (max(worlds[size].run(peak_of_a_step)) for size in (2, 4))
    # Keys and values for the two further shards would take 8 MiB.
    assert quarters < halves + (1 << 20)


def errors_then_a_good_call(change):
    arguments = dict(zip("qkv", torch.ones(3, 1, 2, 64, 8), strict=True))
    arguments |= {"pattern": lc.layers(lc.window(last=9), lc.full()), "layer": 0}
    with pytest.raises((TypeError, ValueError)) as caught:
        distributed.attention(**arguments | (change if dist.get_rank() == 1 else {}))
    torch.testing.assert_close(distributed.attention(**arguments), arguments["v"])
    return str(caught.value)


def inputs_like(tensor, names="qkv"):
    return dict.fromkeys(names, tensor)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"pattern": lc.layers(lc.window(last=8), lc.full())}, ["the pattern", "last: 9", "on ranks 0, 2", "last: 8"]),
        (inputs_like(torch.ones(1, 2, 65, 8)), ["q's shape: [1, 2, 64, 8] on ranks 0, 2, [1, 2, 65, 8] on rank 1"]),
        (inputs_like(torch.ones(1, 2, 0, 8)), ["q's shape", "[1, 2, 0, 8] on rank 1"]),
        (inputs_like(torch.ones(1, 1, 64, 8), "kv"), ["k's shape", "v's shape", "[1, 1, 64, 8] on rank 1"]),
        (inputs_like(torch.ones(1, 2, 64, 8).half()), ["dtype: torch.float32 on ranks 0, 2, torch.float16 on rank 1"]),
        ({"k": torch.ones(1, 2, 64, 8, requires_grad=True)}, ["need gradients: [] on ranks 0, 2, [k] on rank 1"]),
        ({"layer": 1, "scale": 2}, ["layer: 0 on ranks 0, 2, 1 on rank 1", "scale", "2.0 on rank 1"]),
        ({"exchange": "keys"}, ["exchange: 'auto' on ranks 0, 2, 'keys' on rank 1"]),
        ({"exchange": "ring"}, ["exchange must be one of 'auto', 'keys', 'heads', got 'ring'"]),
        ({"q": None}, ["q must be a tensor"]),
        ({"v": torch.ones(1, 2, 64, 4)}, ["v's shape", "[1, 2, 64, 4] on rank 1"]),
        ({"v": torch.ones(1, 2, 60, 8)}, ["k and v must have the same shape"]),
        ({"layer": None}, ["pass layer="]),
        ({"pattern": lc.groups(input="ids")}, ["distributed attention takes no pattern with inputs", "'ids'"]),
        ({"pattern": "local"}, ["expected a Pattern"]),
        ({"pattern": lc.compile(lc.full(), 192)}, ["Pass layout.pattern"]),
    ],
)
def test_a_mistake_on_one_rank_raises_on_all_and_leaves_them_in_step(worlds, change, words):
    messages = worlds[3].run(errors_then_a_good_call, change)
    for message in messages:
        assert all(word in message for word in words), message
    assert "rank 1" in messages[0] and messages[0] == messages[2]


def errors_of_planning(exchange):
    qkv = torch.ones(3, 1, 3, 64, 8)
    with pytest.raises(lc.SpecError, match="it has 4 heads, but 3 were asked for"):
        distributed.attention(*qkv, lc.matrix(np.random.default_rng(0).random((4, 192, 192)) < 0.5), exchange=exchange)
    with pytest.raises(lc.SpecError, match="it is 64 x 192, but the lengths need 192 x 192"):
        distributed.attention(*qkv, lc.matrix(np.ones((64, 192))), exchange=exchange)
    limit = {"LAYOUTC_MAX_TABLE_BYTES": "1"} if dist.get_rank() == 2 else {}
    with mock.patch.dict("os.environ", limit), pytest.raises(ValueError, match="over the table limit"):
        distributed.attention(*qkv, lc.random(3), exchange=exchange)
    with pytest.raises(ValueError, match="but q is on meta"):
        distributed.attention(*qkv.to("meta"), lc.full())


@pytest.mark.parametrize("exchange", ["auto", *EXCHANGES])
def test_a_plan_that_fails_raises_on_all(worlds, exchange):
    worlds[3].run(errors_of_planning, exchange)


def wrong_groups():
    first = dist.new_group([0])
    wrong, error = (first, "not a member") if dist.get_rank() else ("gloo", "group must be a process group")
    with pytest.raises((TypeError, ValueError), match=error):
        distributed.attention(*torch.ones(3, 1, 4, 8), lc.full(), wrong)


def test_a_missing_or_wrong_group_is_named(worlds):
    with pytest.raises(RuntimeError, match="init_process_group"):
        distributed.attention(*torch.ones(3, 1, 4, 8), lc.full())
    worlds[2].run(wrong_groups)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        pattern = lc.load("bigbird", block=8, random=1)
        config = deepspeed.BigBirdSparsityConfig(2, block=16, different_layout_per_head=True)
        striped = torch_blocksparse.MultiheadAttention.SparsityInfo("fixed", 16, 32, False)
        self.mixer, self.plain = lc.nn.MultiheadAttention(16, 2, pattern), lc.nn.SparseSelfAttention(pattern)
        self.drawn = deepspeed.SparseSelfAttention(config, max_seq_length=128)
        self.striped = torch_blocksparse.MultiheadAttention(16, 2, striped)

    def forward(self, x):
        x = self.mixer(x, x, x)[0]
        x = self.striped(x, x, x, need_weights=False)[0].unflatten(2, (2, 8)).permute(1, 2, 0, 3)
        x = self.plain(x, x, x)
        return self.drawn(x, x, x).square().mean()


def train_under_ddp():
    torch.manual_seed(dist.get_rank())
    random.seed(dist.get_rank())
    model = Model().double()
    drawn = model.drawn.master_layout.clone()
    parallel = DistributedDataParallel(model)
    for step in range(2):
        batch = reference.random_like(torch.empty(128, 2, 16, dtype=torch.float64), seed=step)
        model.zero_grad()
        parallel(batch[:, dist.get_rank(), None]).backward()
        alone = torch.autograd.grad(model(batch), list(model.parameters()))
        torch.testing.assert_close([weight.grad for weight in model.parameters()], list(alone))
    return drawn.tolist(), model.drawn.master_layout.tolist()


def test_the_modules_train_under_ddp_with_equal_random_layouts(worlds):
    (first_drawn, first_used), (second_drawn, second_used) = worlds[2].run(train_under_ddp)
    assert first_drawn == first_used == second_used != second_drawn


@pytest.mark.long
def test_the_example_runs_under_torchrun():
    launcher = "torch.distributed.run --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    command = [sys.executable, "-m", *launcher.split(), "--nproc-per-node", "2", ROOT / "examples/long_sequence.py"]
    variables = {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": LOOPBACK, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stderr
    assert "exchanging keys" in done.stdout and "the gradients equal those of a single process" in done.stdout
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)]
    assert losses[-1] < losses[0]
