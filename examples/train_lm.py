"""Trains a small byte-level language model with sparse attention, on documents packed end to end.

Every batch has new document boundaries and no padding. By default the text is Python's own language reference.
"""

import itertools
import math
import random
import re
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated, NamedTuple

import torch
import typer
from matplotlib.figure import Figure
from rich.progress import MofNCompleteColumn, Progress, TextColumn
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import layoutc as lc

PATTERN = (lc.window(last=64) | lc.columns(first=4)) & lc.causal()
WIDTH, HEADS, LAYERS, DROPOUT = 96, 3, 2, 0.05
BATCH_TOKENS, LONGEST = 2048, 512
LEARNING_RATE, EVALUATIONS, HELD_OUT_BATCHES = 1e-2, 6, 8
BEGIN = 256  # the token before a document's first byte
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Batch(NamedTuple):
    tokens: Tensor
    targets: Tensor
    positions: Tensor
    cu_seqlens: Tensor


def rotate(x: Tensor, positions: Tensor) -> Tensor:
    """Rotary position embedding of [..., tokens, dim]."""
    first, second = x.chunk(2, dim=-1)
    angles = positions[:, None] * torch.logspace(0, -3, first.shape[-1], device=x.device)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.to_qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.attention = lc.nn.SparseSelfAttention(PATTERN, dropout=DROPOUT)
        self.from_heads = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.ReLU(), nn.Linear(3 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        q, k, v = self.to_qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        q, k = rotate(q, batch.positions), rotate(k, batch.positions)
        # The pattern restarts at each boundary, so every document has its own first four tokens as sinks.
        heads = self.attention(q, k, v, cu_seqlens=batch.cu_seqlens, max_seqlen=LONGEST)
        x = x + self.from_heads(heads.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(BEGIN + 1, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, BEGIN))

    def forward(self, batch: Batch) -> Tensor:
        """The loss, in bits per byte."""
        with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
            x = self.embedding(batch.tokens)[None]
            for block in self.blocks:
                x = block(x, batch)
            return cross_entropy(self.head(x[0]), batch.targets) / math.log(2)


def split_documents(text: bytes) -> list[bytes]:
    """Paragraphs, in pieces of at most LONGEST bytes. Repeats go, so none is both trained on and held out."""
    paragraphs = (b" ".join(paragraph.split()) for paragraph in re.split(rb"\n\s*\n", text))
    pieces = (each[at : at + LONGEST] for each in paragraphs for at in range(0, len(each), LONGEST))
    return list(dict.fromkeys(pieces))


def pack(documents: list[bytes]) -> Iterator[Batch]:
    """Endless batches of exactly BATCH_TOKENS tokens. The last document of each is cut to fit."""
    chosen, room = [], BATCH_TOKENS
    while True:
        for document in random.sample(documents, len(documents)):
            chosen.append(document[:room])
            room -= len(chosen[-1])
            if room == 0:
                fields = (
                    [token for each in chosen for token in (BEGIN, *each[:-1])],
                    list(b"".join(chosen)),
                    [position for each in chosen for position in range(len(each))],
                    [0, *itertools.accumulate(map(len, chosen))],
                )
                yield Batch(*(torch.tensor(field, device=DEVICE) for field in fields))
                chosen, room = [], BATCH_TOKENS


@torch.inference_mode()
def evaluate(model: LanguageModel, batches: list[Batch]) -> float:
    model.eval()
    loss = torch.stack([model(batch) for batch in batches]).mean().item()
    model.train()
    return loss


def train(
    model: LanguageModel, batches: Iterator[Batch], held_out: list[Batch], steps: int
) -> tuple[list[float], dict[int, float]]:
    """The loss of each step, and the held-out loss by the number of steps taken."""
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, betas=(0.9, 0.95), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 20, 1 - step / steps))
    losses, held_out_losses = [], {0: evaluate(model, held_out)}
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), TextColumn("{task.fields[loss]}")) as progress:
        task = progress.add_task("Training", total=steps, loss="")
        for step in range(1, steps + 1):
            loss = model(next(batches))
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            losses.append(loss.item())
            if step % math.ceil(steps / EVALUATIONS) == 0 or step == steps:
                held_out_losses[step] = evaluate(model, held_out)
            progress.update(task, advance=1, loss=f"{losses[-1]:.2f} bits per byte")
    return losses, held_out_losses


def byte_entropy(batches: list[Batch]) -> float:
    """The loss of knowing only how often each byte occurs."""
    targets = torch.cat([batch.targets for batch in batches])
    return torch.special.entr(targets.bincount() / len(targets)).sum().item() / math.log(2)


def draw(losses: list[float], held_out_losses: dict[int, float], entropy: float, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(title="Sparse attention on packed documents", xlabel="step", ylabel="bits per byte")
    axes.plot(losses, linewidth=1, label="training")
    axes.plot(list(held_out_losses), list(held_out_losses.values()), "o-", label="held out")
    axes.axhline(entropy, color="gray", linestyle="--", linewidth=1, label="byte frequencies alone")
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=150)


def main(
    text: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="A text file. Blank lines part its documents.")
    ] = None,
    steps: Annotated[int, typer.Option(min=1, help=f"Steps of {BATCH_TOKENS} bytes each.")] = 300,
    plot: Annotated[Path, typer.Option(dir_okay=False, help="Where the loss plot goes.")] = Path("loss.png"),
) -> None:
    """Train a small language model with sparse attention, and plot its loss."""
    if not plot.parent.is_dir() or plot.suffix not in (".png", ".svg", ".pdf"):
        raise typer.BadParameter("needs a .png, .svg or .pdf file in a folder that exists", param_hint="--plot")
    documents = split_documents(text.read_bytes() if text else "\n\n".join(topics.values()).encode())
    if len(documents) < 10:
        raise typer.BadParameter(f"needs 10 different paragraphs, and has {len(documents)}", param_hint="--text")

    random.seed(0)
    torch.manual_seed(0)
    random.shuffle(documents)
    cut = len(documents) // 10
    held_out = list(itertools.islice(pack(documents[:cut]), HELD_OUT_BATCHES))
    model = LanguageModel().to(DEVICE)
    parameters = sum(weight.numel() for weight in model.parameters())
    print(f"{parameters:,} parameters, {len(documents):,} documents, {sum(map(len, documents)):,} bytes, on {DEVICE}")

    start = time.perf_counter()
    losses, held_out_losses = train(model, pack(documents[cut:]), held_out, steps)
    seconds, entropy = time.perf_counter() - start, byte_entropy(held_out)
    print(f"Held-out loss: {held_out_losses[0]:.2f} -> {held_out_losses[steps]:.2f} bits per byte, in {seconds:.0f} s")
    print(f"Byte frequencies alone give {entropy:.2f}")
    draw(losses, held_out_losses, entropy, plot)
    print(f"Wrote {plot}")


if __name__ == "__main__":
    typer.run(main)
