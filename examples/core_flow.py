"""From a YAML spec to attention: estimate first, compile once, and find the layout in the cache from then on."""

import tempfile
import time
from pathlib import Path

import torch
from torch.nn.functional import scaled_dot_product_attention

import layoutc as lc

SPEC = """\
# Each token sees the latest keys, and the first four.
params:
  keys: 256
causal: true
pattern:
  any:
    - window: {last: $keys}
    - columns: {first: 4}
"""
BATCH, HEADS, TOKENS, HEAD_DIM = 2, 8, 4096, 64


def timed_compile(pattern: lc.Pattern) -> tuple[lc.Layout, float]:
    start = time.perf_counter()
    layout = lc.compile(pattern, TOKENS, heads=HEADS)
    return layout, (time.perf_counter() - start) * 1e3


def main() -> None:
    device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.yaml"
        path.write_text(SPEC)
        pattern = lc.load(path, keys=128)
    print(f"1. Load the spec, with another value for `keys`\n{lc.dumps(pattern)}")

    report = lc.estimate(pattern, TOKENS, batch=BATCH, heads=HEADS, head_dim=HEAD_DIM, dtype=dtype)
    print(f"2. Estimate, which needs no GPU\n{report}\n")
    if report.warnings:
        raise SystemExit("This pattern will not pay.")

    layout, milliseconds = timed_compile(pattern)
    print(f"3. Compile, or read the disk cache if this has run before: {milliseconds:.2f} ms\n{layout}\n")

    # The cache goes by what a pattern means, so the same one written in Python finds this layout too.
    again, milliseconds = timed_compile((lc.window(last=128) | lc.columns(first=4)) & lc.causal())
    print(f"4. Compile again: {milliseconds:.2f} ms\n")
    if again is not layout:
        raise SystemExit("FAILED: that was no cache hit")

    q, k, v = torch.randn(3, BATCH, HEADS, TOKENS, HEAD_DIM, device=device, dtype=dtype, requires_grad=True)
    out = lc.attention(q, k, v, pattern)
    out.sum().backward()
    query, key = torch.arange(TOKENS, device=device)[:, None], torch.arange(TOKENS, device=device)
    allowed = (key <= query) & ((query - key < 128) | (key < 4))
    expected = scaled_dot_product_attention(*(tensor[:1, :1].detach().float() for tensor in (q, k, v)), allowed)
    error = (out[:1, :1] - expected).abs().max().item()
    print(f"5. Attention, forward and backward, on the {device}: within {error:.1e} of masked dense attention")
    if not error < (1e-2 if dtype == torch.float16 else 1e-5):
        raise SystemExit("FAILED: the results differ")


if __name__ == "__main__":
    main()
