"""Ports a BERT layer from DeepSpeed's sparse attention by changing one import, and loads its checkpoint.

DeepSpeed's kernels no longer run, so the checkpoint is written here with the keys that it would have saved.
"""

import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import Tensor, nn

# Was: from deepspeed.ops.sparse_attention import BertSparseSelfAttention, FixedSparsityConfig
from layoutc.compat.deepspeed import BertSparseSelfAttention, FixedSparsityConfig

WIDTH, HEADS, BLOCK, TOKENS = 256, 4, 16, 512
LAYOUT_KEY = "attention.sparse_self_attention.master_layout"


class BertAttention(nn.Module):
    """As it was written for DeepSpeed."""

    def __init__(self, config: SimpleNamespace) -> None:
        super().__init__()
        sparsity = FixedSparsityConfig(HEADS, BLOCK, different_layout_per_head=True, num_different_global_patterns=4)
        self.attention = BertSparseSelfAttention(config, sparsity_config=sparsity)
        self.dense = nn.Linear(config.hidden_size, config.hidden_size)

    def forward(self, hidden_states: Tensor, attention_mask: Tensor) -> Tensor:
        additive_mask = (1.0 - attention_mask[:, None, None, :]) * -10000.0
        return hidden_states + self.dense(self.attention(hidden_states, additive_mask))


def write_checkpoint(path: Path) -> None:
    """Its layout is not the config's, so the check below shows that the checkpoint's is the one in use."""
    state = {LAYOUT_KEY: (torch.rand(HEADS, 128, 128) < 0.2).long()}
    state[LAYOUT_KEY][:, :, 0] = 1
    for name in ("attention.query", "attention.key", "attention.value", "dense"):
        state |= {f"{name}.weight": torch.randn(WIDTH, WIDTH) / WIDTH**0.5, f"{name}.bias": torch.randn(WIDTH) / 10}
    torch.save(state, path)


def dense_layer(state: dict[str, Tensor], x: Tensor, attention_mask: Tensor) -> Tensor:
    """The same layer from the checkpoint alone, with dense attention in float64."""

    def project(name: str, x: Tensor) -> Tensor:
        return x.double() @ state[f"{name}.weight"].double().T + state[f"{name}.bias"]

    q, k, v = (
        project(f"attention.{name}", x).unflatten(2, (HEADS, -1)).transpose(1, 2) for name in ("query", "key", "value")
    )
    block_of = torch.arange(TOKENS) // BLOCK
    allowed = (state[LAYOUT_KEY][:, block_of[:, None], block_of] * attention_mask[:, None, None]).bool()
    context = nn.functional.scaled_dot_product_attention(q, k, v, allowed)
    return x + project("dense", context.transpose(1, 2).flatten(2))


def main() -> None:
    torch.manual_seed(0)
    device, dtype, limit = ("cuda", torch.float16, 2e-3) if torch.cuda.is_available() else ("cpu", torch.float32, 1e-5)
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder) / "checkpoint.pt")
        state = torch.load(Path(folder) / "checkpoint.pt")

    layer = BertAttention(SimpleNamespace(hidden_size=WIDTH, num_attention_heads=HEADS)).to(device, dtype)
    print(f"load      {layer.load_state_dict(state)}")

    x, attention_mask = torch.randn(2, TOKENS, WIDTH), torch.ones(2, TOKENS)
    attention_mask[1, 400:] = 0
    out = layer(x.to(device, dtype), attention_mask.to(device))
    out.float().square().mean().backward()
    print(f"backward  {sum(parameter.grad is not None for parameter in layer.parameters())} parameters have gradients")

    expected = dense_layer(state, x, attention_mask)
    error = ((out.cpu() - expected).norm() / expected.norm()).item()
    print(f"error     {error:.1e} against dense attention, in {dtype} on {device}")
    if not error <= limit:
        raise SystemExit(f"FAILED: the error is over {limit:.0e}")


if __name__ == "__main__":
    main()
