"""Trains one attention layer on a sequence that is split over the ranks, and checks a step against a single process.

    torchrun --standalone --nproc-per-node 4 examples/long_sequence.py

It uses NCCL if every rank has a GPU, and else gloo on the CPU.
"""

import argparse
import os
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import layoutc as lc

HEADS, HEAD_DIM = 4, 16
WIDTH = HEADS * HEAD_DIM
PATTERN = lc.load("streaming", keys=128)


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor, attention: Callable[..., Tensor] = lc.distributed.attention) -> Tensor:
        q, k, v = self.project(x).unflatten(2, (3, HEADS, HEAD_DIM)).permute(2, 0, 3, 1, 4)
        return self.mix(attention(q, k, v, PATTERN).transpose(1, 2).flatten(2))


def join_group() -> torch.device:
    if torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"]):
        dist.init_process_group("gloo")
        return torch.device("cpu")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    # With gloo beside NCCL, the ranks compare their arguments without waiting for the GPU.
    dist.init_process_group("cpu:gloo,cuda:nccl")
    return torch.device("cuda")


def train(shard_tokens: int, steps: int, device: torch.device) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    say = print if rank == 0 else lambda *_: None
    tokens, own = ranks * shard_tokens, slice(rank * shard_tokens, (rank + 1) * shard_tokens)
    count = lc.estimate(PATTERN, tokens, heads=HEADS, head_dim=HEAD_DIM, dtype="float32", ranks=ranks).ranks
    received = max(count.received_bytes[count.exchange])
    say(f"{tokens:,} tokens on {ranks} ranks ({device.type}), exchanging {count.exchange}")
    say(f"a rank receives up to {received:,} bytes a step, against {count.all_gather_bytes:,} for an all-gather")

    # A real job would load only its own shard. The whole sequence is here for the check.
    torch.manual_seed(0)
    x = torch.randn(1, tokens, WIDTH).to(device)
    target = x.cumsum(1) / torch.arange(1, tokens + 1, device=device)[:, None]
    layer = Layer().to(device)
    expected = torch.autograd.grad(nn.functional.mse_loss(layer(x, lc.attention), target), list(layer.parameters()))

    # Shards are equal, so DDP's mean over the ranks is the gradient of the whole sequence's mean loss.
    model = DistributedDataParallel(layer)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for step in range(steps):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x[:, own]), target[:, own])
        loss.backward()
        if step == 0:
            torch.testing.assert_close([weight.grad for weight in layer.parameters()], list(expected))
            say("the gradients equal those of a single process")
        optimizer.step()
        total = loss.detach()
        dist.all_reduce(total)
        say(f"step {step}: loss {total.item() / ranks:.5f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shard-tokens", type=int, default=2048, help="tokens on each rank")
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun, as in: torchrun --standalone --nproc-per-node 4 " + parser.prog)
    train(options.shard_tokens, options.steps, join_group())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
