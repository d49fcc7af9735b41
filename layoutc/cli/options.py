"""The arguments that commands share, as annotations for their parameters.

def command(spec: Spec, seq_len: SeqLen, heads: Heads = 1, settings: Settings = None, as_json: Json = False):
    pattern = load_pattern(spec, settings)
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from layoutc import limits
from layoutc.estimator.workload import DTYPES, dtype_name
from layoutc.language.data_files import is_matrix_file
from layoutc.language.nodes import Pattern
from layoutc.spec import load
from layoutc.spec.scalars import UNITS
from layoutc.spec.values import normal_name, quote

_LENGTH = re.compile(r"([1-9][0-9]{0,11})([km]?)")
SPEC_SUFFIXES = (".yaml", ".yml", ".json")
_GROUPED_DIGITS = re.compile(r"[1-9][0-9]{0,2}(,[0-9]{3}){1,2}")


def parse_length(text: str | int) -> int:
    """A number of tokens, in which k is 1,024 and M is 1,048,576."""
    match = _LENGTH.fullmatch(normal_name(str(text)).replace("_", ""))
    if not match:
        raise typer.BadParameter(f"expected a length such as 4096, 32k or 1M, got {quote(str(text))}")
    tokens = int(match[1]) * UNITS.get(match[2], 1)
    if tokens > limits.MAX_TOKENS:
        raise typer.BadParameter(f"{tokens:,} tokens is over the limit of {limits.MAX_TOKENS:,}")
    return tokens


def parse_dtype(text: str) -> str:
    """The dtype's full name."""
    if (name := dtype_name(normal_name(text))) not in DTYPES:
        raise typer.BadParameter(
            f"expected one of {', '.join(DTYPES)}, or bf16, fp16 or fp32; got {quote(text)}", param_hint="'--dtype'"
        )
    return name


def split_list(given: Iterable[str]) -> list[str]:
    """The distinct entries of an option that may be repeated, or hold several between commas."""
    return list(dict.fromkeys(entry.strip() for text in given for entry in text.split(",")))


def parse_lengths(given: Iterable[str]) -> list[int]:
    """The distinct lengths of a `SeqLens` option, in the order given."""
    return list(dict.fromkeys(parse_all_lengths(given)))


def parse_all_lengths(given: Iterable[str]) -> list[int]:
    given = list(given)
    for text in given:
        digits = text.replace(",", "")
        if _GROUPED_DIGITS.fullmatch(text) and (int(digits) % 1024 == 0 or ",0" in text):
            raise typer.BadParameter(f"{text} is ambiguous, as a comma divides a list. For one length, write {digits}")
    return [parse_length(entry.strip()) for text in given for entry in text.split(",")]


Spec = Annotated[
    str, typer.Argument(metavar="SPEC", help="A YAML or JSON file, or a preset's name.", show_default=False)
]
SeqLen = Annotated[
    int,
    typer.Option("--seq-len", parser=parse_length, metavar="N", help="Tokens, such as 4096, 32k or 1M (k is 1,024)."),
]
SeqLens = Annotated[
    list[str],
    typer.Option("--seq-len", metavar="N,...", help="One length or several, such as 4096,32k,1M (k is 1,024)."),
]
KvLen = Annotated[
    int | None,
    typer.Option(
        "--kv-len",
        parser=parse_length,
        metavar="N",
        help="Keys, if not as many as queries. The last query lines up with the last key.",
    ),
]
Heads = Annotated[int, typer.Option("--heads", min=1, metavar="N", help="Query heads.")]
KvHeads = Annotated[
    int | None, typer.Option("--kv-heads", min=1, metavar="N", help="KV heads, if fewer than query heads.")
]
HeadsOrCycle = Annotated[
    int | None,
    typer.Option("--heads", min=1, metavar="N", help="Query heads. By default one whole cycle of the pattern's."),
]
Dtype = Annotated[
    str,
    typer.Option(
        "--dtype",
        parser=parse_dtype,
        metavar="NAME",
        help="Of q, k and v: bfloat16 (bf16), float16 (fp16) or float32 (fp32).",
    ),
]
ChosenHeads = Annotated[
    list[int] | None,
    typer.Option("--head", min=0, metavar="H", help="Only this one of the `--heads`, from 0. May be repeated."),
]
Layer = Annotated[
    int | None, typer.Option("--layer", min=0, metavar="N", help="The layer, from 0, for a pattern with `layers`.")
]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="NAME=VALUE", help="Override one of the spec's `params`. May be repeated."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def parse_settings(settings: Iterable[str] | None) -> dict[str, str | list[str]]:
    """Values stay text, which the spec's reader interprets as it would in a file. Brackets make a list."""
    params: dict[str, str | list[str]] = {}
    for setting in settings or ():
        name, equals, value = (part.strip() for part in setting.partition("="))
        if not (name and equals and value):
            raise typer.BadParameter(f"expected NAME=VALUE, got {quote(setting)}", param_hint="'--set'")
        if normal_name(name) in params:
            raise typer.BadParameter(f"{quote(name)} is set twice", param_hint="'--set'")
        if value.startswith("[") and value.endswith("]"):
            inner = value[1:-1].strip()
            params[normal_name(name)] = [entry.strip() for entry in inner.split(",")] if inner else []
        else:
            params[normal_name(name)] = value
    return params


def load_pattern(spec: str, settings: Iterable[str] | None) -> Pattern:
    return load(spec, **parse_settings(settings))


def require_layer(pattern: Pattern, layer: int | None) -> None:
    """For commands that need one layer. The library's own message names a Python keyword."""
    if layer is None and pattern.has_layers:
        raise ValueError("the pattern has `layers`, so pass --layer to say which one you mean")


def output_path(name: str) -> Path:
    """Checked before the work that would fill it. A slip of the shell's completion must not cost anyone a spec."""
    path = Path(name)
    if path.suffix.lower() in SPEC_SUFFIXES or is_matrix_file(path):
        raise ValueError(f"{name} is named like a spec or a matrix, which this command does not write")
    if path.is_dir():
        raise ValueError(f"{path} is a folder; name a file within it")
    if not path.parent.is_dir():
        raise ValueError(f"cannot write {name}: there is no folder {path.parent}")
    return path
