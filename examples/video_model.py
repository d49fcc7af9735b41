"""Trains a tiny Wan transformer to denoise videos of a moving square, under sliding tile attention and dense.

It needs diffusers, downloads nothing, and takes about a minute on a CPU.
"""

import argparse

import torch
from diffusers import WanTransformer3DModel

import layoutc as lc
import layoutc.diffusers

FRAMES, SIDE, PATCH, SQUARE = 8, 32, 2, 8
GRID = [FRAMES, SIDE // PATCH, SIDE // PATCH]
PATTERN = lc.load("sliding_tile", grid=GRID, tile=[4, 4, 4], size=[1, 3, 3], text_after=0)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def moving_squares(count: int) -> torch.Tensor:
    """[count, 1, frames, rows, columns]."""
    start, speed = torch.randint(SIDE, (2, count, 1, 1)), torch.randint(-1, 2, (2, count, 1, 1))
    rows, columns = (torch.arange(SIDE) - start - speed * torch.arange(FRAMES)[:, None]) % SIDE < SQUARE
    return (rows[..., None] & columns[..., None, :])[:, None].float().to(DEVICE)


def denoising_loss(model: WanTransformer3DModel, videos: torch.Tensor) -> torch.Tensor:
    noise_level = torch.rand(len(videos), 1, 1, 1, 1, device=DEVICE)
    noisy = videos.lerp(torch.randn_like(videos), noise_level)
    no_text = videos.new_zeros(len(videos), 1, 8)
    return (model(noisy, 1000 * noise_level.flatten(), no_text).sample - videos).square().mean()


def train(pattern: lc.Pattern | None, steps: int) -> list[float]:
    """The loss on the same videos, before and after."""
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "ffn_dim": 64, "text_dim": 8, "freq_dim": 16}
    model = WanTransformer3DModel((1, PATCH, PATCH), in_channels=1, out_channels=1, num_layers=2, **sizes).to(DEVICE)
    if pattern is not None:
        layoutc.diffusers.apply(model, pattern)

    @torch.no_grad()
    def held_out_loss() -> float:
        torch.manual_seed(1)
        return denoising_loss(model, moving_squares(8)).item()

    before, optimizer = held_out_loss(), torch.optim.AdamW(model.parameters(), lr=5e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        denoising_loss(model, moving_squares(2)).backward()
        optimizer.step()
    return [before, held_out_loss()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    steps = parser.parse_args().steps
    density = lc.compile(PATTERN, FRAMES * GRID[1] * GRID[2]).density
    print(f"{'attention':14}{'pairs':>6}{'loss before':>13}{'after':>8}")
    for name, pattern, share in (("sliding_tile", PATTERN, density), ("dense", None, 1)):
        before, after = train(pattern, steps)
        print(f"{name:14}{share:6.0%}{before:13.4f}{after:8.4f}", flush=True)


if __name__ == "__main__":
    main()
