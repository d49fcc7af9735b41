"""Trains a model that learns which blocks of keys to attend to, and compares it with three that cannot.

    python examples/learnt_selection.py

A text has a block of facts about each subject, in a new order every time. Questions follow, each about one fact, and
may look at only a few blocks. Top-k has no gradient, so the selector's score of a block is also added to the attention
scores of its keys: the loss then raises the blocks that helped. Nothing tells the selector where the answer is.
"""

import argparse
from typing import NamedTuple

import torch
from torch import Tensor, nn

import layoutc as lc

BLOCKS, BLOCK, TOP = 16, 8, 2
QUESTIONS, ANSWERS, WIDTH = 32, 16, 32
PATTERN = lc.selected(input="top", queries=1, keys=BLOCK)
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SELECTORS = ("learnt", "untrained", "random", "window")


class Batch(NamedTuple):
    facts: Tensor
    """[batch, tokens, 3]: subject, attribute and value."""
    questions: Tensor
    """[batch, questions, 2]: subject and attribute."""
    answers: Tensor
    answer_blocks: Tensor


def draw_batch(size: int) -> Batch:
    subjects = torch.rand(size, BLOCKS).argsort().repeat_interleave(BLOCK, 1)
    attributes = torch.rand(size, BLOCKS, BLOCK).argsort().flatten(1)
    facts = torch.stack([subjects, attributes, torch.randint_like(subjects, ANSWERS)], -1)
    places = torch.randint(BLOCKS * BLOCK, (size, QUESTIONS))
    asked = facts[torch.arange(size)[:, None], places]
    return Batch(*(tensor.to(DEVICE) for tensor in (facts, asked[..., :2], asked[..., 2], places // BLOCK)))


class Reader(nn.Module):
    def __init__(self, selector: str) -> None:
        super().__init__()
        self.selector = selector
        self.embeddings = nn.ModuleList(nn.Embedding(count, WIDTH) for count in (BLOCKS, BLOCK, ANSWERS))
        # They stay as drawn, so that only the selector's own weights can improve it.
        self.embeddings.requires_grad_(False)
        self.query, self.key = nn.Linear(2 * WIDTH, WIDTH), nn.Linear(3 * WIDTH, WIDTH)
        self.seek, self.summarise = nn.Linear(2 * WIDTH, WIDTH), nn.Linear(3 * WIDTH, WIDTH)
        self.value, self.answer = nn.Linear(3 * WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, ANSWERS)
        for layer in (self.seek, self.summarise):
            layer.requires_grad_(selector != "untrained")

    def embed(self, tokens: Tensor) -> Tensor:
        return torch.cat([self.embeddings[nth](field) for nth, field in enumerate(tokens.unbind(-1))], -1)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The logits of the answers, and the blocks that each question looked at."""
        facts, questions = self.embed(batch.facts), self.embed(batch.questions)
        sought, summaries = self.seek(questions), self.summarise(facts.unflatten(1, (BLOCKS, BLOCK)).mean(2))
        top = self.select(sought @ summaries.mT)
        # These further dimensions add the block's score to the product of q and k.
        q = torch.cat([self.query(questions), sought], -1)
        k = torch.cat([self.key(facts), summaries.repeat_interleave(BLOCK, 1)], -1)
        v = self.value(facts)
        out = lc.attention(q[:, None], k[:, None], v[:, None], PATTERN, inputs={"top": top[:, None]})
        return self.answer(out[:, 0]), top

    def select(self, scores: Tensor) -> Tensor:
        if self.selector == "window":
            return torch.arange(BLOCKS - TOP, BLOCKS, device=DEVICE).expand(*scores.shape[:2], TOP)
        if self.selector == "random":
            scores = torch.rand_like(scores)
        elif self.training:
            # A block that is never tried gets no gradient. Gumbel noise samples blocks by the softmax of their scores.
            scores = scores * (2 * WIDTH) ** -0.5 - torch.empty_like(scores).exponential_().log()
        return scores.topk(TOP).indices


def train(selector: str, steps: int) -> Reader:
    torch.manual_seed(0)
    model = Reader(selector).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(steps):
        batch = draw_batch(8)
        logits, _ = model(batch)
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits.flatten(0, 1), batch.answers.flatten()).backward()
        optimizer.step()
    return model


@torch.no_grad()
def evaluate(model: Reader) -> tuple[float, float]:
    """On new texts, how often the answer's block is selected, and how often the answer is right."""
    batch = draw_batch(64)
    logits, top = model.eval()(batch)
    is_found = (top == batch.answer_blocks[..., None]).any(-1)
    return is_found.float().mean().item(), (logits.argmax(-1) == batch.answers).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=150, help="for each model (default: %(default)s)")
    steps = parser.parse_args().steps
    print(f"A question sees {TOP} of {BLOCKS} blocks of {BLOCK} tokens. One guess in {ANSWERS} is right.")
    print(f"{'selector':10} {'block found':>12} {'answer right':>13}")
    for selector in SELECTORS:
        found, right = evaluate(train(selector, steps))
        print(f"{selector:10} {found:12.1%} {right:13.1%}", flush=True)


if __name__ == "__main__":
    main()
