"""`layoutc fit`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from layoutc.cli import options, output
from layoutc.spec import save
from layoutc.spec.values import normal_name, quote
from layoutc.text import counted

if TYPE_CHECKING:
    from torch import Tensor


def fit(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help="A causal language model: its name on Hugging Face, or a folder.", show_default=False
        ),
    ],
    text: Annotated[
        Path, typer.Option("--text", metavar="FILE", help="UTF-8 text like that which the model will read.")
    ],
    spec: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The spec to write: .yaml or .json.")],
    budget: Annotated[
        float, typer.Option("--budget", metavar="SHARE", help="Of the dense KV cache at that length.")
    ] = 0.25,
    seq_len: options.SeqLen = 1024,
    rows: Annotated[
        int,
        typer.Option("--rows", min=2, metavar="N", help="The most rows of the text to read. A third is held back."),
    ] = 9,
    dtype: Annotated[
        str | None,
        typer.Option(
            "--dtype", metavar="NAME", help="Of the weights. Default: as stored on a GPU, float32 on the CPU."
        ),
    ] = None,
    device: Annotated[
        str | None, typer.Option("--device", metavar="NAME", help="cuda or cpu. Default: cuda if there is a GPU.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Choose a pattern for each KV head of a pretrained model, so that its cache fits a budget.

    Each head gets a window with sinks, or dense attention. The fit repeats passages of the text from far back, so that
    the heads that recall stay dense. It then reports loss and recall on rows that it held back, beside dense attention
    and one window for all heads. No code that the model's files name is run.
    """
    if not 0 < budget <= 1:
        message = f"expected a share of the dense cache, above 0 and at most 1, such as 0.25; got {budget:g}"
        raise typer.BadParameter(message, param_hint="'--budget'")
    dtype = None if dtype is None else options.parse_dtype(dtype)
    if device is not None and (device := normal_name(device)) not in ("cuda", "cpu"):
        raise typer.BadParameter(f"expected one of cuda, cpu; got {quote(device)}", param_hint="'--device'")
    _check_spec_path(spec, text)
    words = read_text(text)

    import torch

    from layoutc import hf

    if device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda: PyTorch sees no GPU")
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    batch = cut_into_rows(_load("AutoTokenizer", model), words, seq_len, rows, str(text), fewest=2)
    loaded = _load("AutoModelForCausalLM", model, dtype=dtype or ("auto" if device == "cuda" else "float32"))
    reports: list[Any] = []
    pattern = hf.fit(loaded.to(device), [batch], budget, report=reports.append)
    save(pattern, spec)
    if as_json:
        output.print_json(reports[0]._asdict() | {"scores": [score._asdict() for score in reports[0].scores]})
    else:
        output.say(reports[0])
    output.note(f"wrote {spec}")


def _check_spec_path(spec: Path, text: Path) -> None:
    """Before the minutes of work that would fill it."""
    if spec.is_dir():
        raise ValueError(f"{spec} is a folder; name a file within it")
    if spec.suffix.lower() not in options.SPEC_SUFFIXES:
        raise ValueError(f"{spec} is not named like a spec: end it in .yaml or .json")
    if not spec.parent.is_dir():
        raise ValueError(f"cannot write {spec}: there is no folder {spec.parent}")
    if spec.exists() and text.exists() and spec.samefile(text):
        raise ValueError(f"{spec} is the text to fit on; write the spec elsewhere")


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 ({error.reason} at byte {error.start}). Save it as UTF-8.") from None
    if "\0" in text:
        raise ValueError(f"{path} has NUL characters, as UTF-16 and binary files do. Save it as UTF-8.")
    return text


def cut_into_rows(tokenizer: Any, text: str, tokens: int, most: int, source: str, fewest: int) -> Tensor:
    """[rows, tokens], from all over the text. Each begins as the tokenizer begins a text, which is where sinks form."""
    import torch

    ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    first = tokenizer.bos_token_id
    opening = [first] if tokenizer("a")["input_ids"][:1] == [first] else []
    length = max(tokens - len(opening), 1)
    if (available := len(ids) // length) < fewest:
        raise ValueError(
            f"{source} has {counted(len(ids), 'token')}, but {counted(fewest, 'row')} of {tokens:,} take "
            f"{fewest * length:,}. Give more text, or a shorter --seq-len."
        )
    count = min(most, available)
    starts = (nth * available // count * length for nth in range(count))
    return torch.tensor([opening + ids[start : start + length] for start in starts])


def _load(kind: str, name: str, **settings: Any) -> Any:
    import transformers
    from transformers.utils import logging

    has_bars = logging.is_progress_bar_enabled()
    if not output.console(stderr=True).is_terminal:
        logging.disable_progress_bar()
    try:
        return getattr(transformers, kind).from_pretrained(name, trust_remote_code=False, **settings)
    except Exception as error:
        # Each library under transformers has exceptions of its own for a damaged file.
        raise ValueError(f"cannot load {name} with {kind}: {error}") from error
    finally:
        if has_bars:
            logging.enable_progress_bar()
