"""`layoutc estimate`."""

from __future__ import annotations

from enum import StrEnum
from typing import Annotated

import typer

from layoutc import limits
from layoutc.cli import output
from layoutc.cli.input_files import InputFiles, load_inputs
from layoutc.cli.options import (
    Dtype,
    HeadsOrCycle,
    Json,
    KvHeads,
    KvLen,
    Layer,
    Settings,
    Spec,
    load_pattern,
    parse_all_lengths,
    parse_length,
    require_layer,
)
from layoutc.estimator.estimate import estimate as estimate_pattern
from layoutc.estimator.report import facts_of, summary_of, table_of, table_of_ranks
from layoutc.text import percent

# 1 and 2 are taken by errors, and a script must be able to tell a warning from those.
_WARNED = 3


class SparsePath(StrEnum):
    fused = "fused"
    staged = "staged"


def estimate(
    spec: Spec,
    seq_len: Annotated[
        int | None,
        typer.Option(
            "--seq-len", parser=parse_length, metavar="N", help="Tokens, such as 4096, 32k or 1M (k is 1,024)."
        ),
    ] = None,
    documents: Annotated[
        list[str] | None,
        typer.Option(
            "--documents", metavar="N,...", help="In place of --seq-len, the lengths of a packed call's documents."
        ),
    ] = None,
    batch: Annotated[int, typer.Option("--batch", min=1, metavar="N", help="Sequences on one device.")] = 1,
    heads: HeadsOrCycle = None,
    kv_heads: KvHeads = None,
    head_dim: Annotated[
        int, typer.Option("--head-dim", min=1, max=limits.MAX_HEAD_DIM, metavar="N", help="The size of a head.")
    ] = 64,
    value_dim: Annotated[
        int | None,
        typer.Option("--value-dim", min=1, max=limits.MAX_HEAD_DIM, metavar="N", help="That of v, if it differs."),
    ] = None,
    dtype: Dtype = "bfloat16",
    kv_len: KvLen = None,
    layer: Layer = None,
    ranks: Annotated[
        int | None, typer.Option("--ranks", min=1, metavar="N", help="Also count the sequence split over N ranks.")
    ] = None,
    settings: Settings = None,
    input_files: InputFiles = None,
    inference: Annotated[bool, typer.Option("--inference", help="Leave out the backward pass.")] = False,
    per_head: Annotated[bool, typer.Option("--per-head", help="List each head's densities.")] = False,
    path: Annotated[
        SparsePath, typer.Option("--path", case_sensitive=False, help="The path to warn about.")
    ] = SparsePath.fused,
    strict: Annotated[bool, typer.Option("--strict", help=f"Exit with {_WARNED} if there is a warning.")] = False,
    as_json: Json = False,
) -> None:
    """Predict memory and time against dense attention, without a GPU.

    For example: `layoutc estimate longformer --seq-len 16k --batch 4 --heads 16`
    """
    if not documents and seq_len is None:
        raise typer.BadParameter("give --seq-len, or --documents for a packed call")
    lengths = parse_all_lengths(documents) if documents else None
    if lengths:
        others = {
            "--seq-len": seq_len,
            "--kv-len": kv_len,
            "--ranks": ranks,
            "--batch": batch > 1,
            "--path staged": path == SparsePath.staged,
        }
        if given := [flag for flag, value in others.items() if value]:
            raise typer.BadParameter(f"a packed call takes no {' or '.join(given)}", param_hint="'--documents'")
    pattern = load_pattern(spec, settings)
    require_layer(pattern, layer)
    inputs = load_inputs(input_files, pattern, layer)
    with output.working("Counting tiles"):
        call = (seq_len, batch, heads, head_dim, dtype, not inference, kv_heads, kv_len, layer)
        report = estimate_pattern(pattern, *call, value_dim=value_dim, ranks=ranks, documents=lengths, inputs=inputs)
    if as_json:
        output.print_json(report.to_dict())
    else:
        output.print_facts(facts_of(report))
        output.say()
        if per_head:
            densities = enumerate(zip(report.head_density, report.head_tile_density, strict=True))
            rows = [(head, *map(percent, shares)) for head, shares in densities]
            output.print_table(("head", "pair density", "tile density"), rows)
            output.say()
        headers, *figures = table_of(report)
        output.print_table(headers, figures)
        output.say()
        output.say(report.verdict, "bold")
        if report.ranks is not None:
            headers, *figures = table_of_ranks(report.ranks)
            output.say()
            output.print_table(headers, figures)
            output.say()
            output.say(summary_of(report.ranks), "bold")
    warnings = report.warnings_for(path.value)
    for warning in warnings:
        output.warn(warning)
    if strict and warnings:
        raise typer.Exit(_WARNED)
