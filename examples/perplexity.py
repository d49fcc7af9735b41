"""A pretrained language model's perplexity under dense attention, a sliding window, and the window with sinks."""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import layoutc as lc
import layoutc.hf

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path("/usr/share/common-licenses/GPL-3")
TOKENS, WINDOW, SINKS = 1024, 256, 4


@torch.inference_mode()
def perplexity(model: torch.nn.Module, ids: torch.Tensor) -> float:
    return model(ids, labels=ids, use_cache=False).loss.exp().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a name on Hugging Face, or a folder (default: %(default)s)")
    parser.add_argument("--text", type=Path, default=TEXT, help="a UTF-8 file (default: %(default)s)")
    arguments = parser.parse_args()
    try:
        text = " ".join(arguments.text.read_text(encoding="utf-8").split())
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {arguments.text} ({error}). Name a text of a few pages with --text FILE.")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    ids = tokenizer(text, add_special_tokens=False, truncation=True, max_length=TOKENS, return_tensors="pt").input_ids
    if ids.shape[1] <= WINDOW + 1:
        parser.error(f"{arguments.text} has {ids.shape[1]} tokens, too few for a window of {WINDOW} to hide any.")
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).to(device)
    ids = ids.to(device)

    print(f"Perplexity of {arguments.model} on the first {ids.shape[1]} tokens of {arguments.text.name}")
    print(f"{'dense':<24}{perplexity(model, ids):8.2f}", flush=True)
    window = lc.window(last=WINDOW)
    patterns = {f"window {WINDOW}": window, f"window {WINDOW} + {SINKS} sinks": window | lc.columns(first=SINKS)}
    for name, pattern in patterns.items():
        layoutc.hf.apply(model, pattern)
        print(f"{name:<24}{perplexity(model, ids):8.2f}", flush=True)


if __name__ == "__main__":
    main()
