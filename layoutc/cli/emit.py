"""`layoutc emit`."""

from __future__ import annotations

from enum import StrEnum
from importlib.util import find_spec
from typing import Annotated

import typer

import layoutc
from layoutc import limits
from layoutc.atomic import write_atomically
from layoutc.cli import masks, options, output
from layoutc.cli.options import Dtype, HeadsOrCycle, KvLen, Layer, SeqLen, Settings, Spec
from layoutc.inspection.variants import find_variants
from layoutc.inspection.words import describe_predicate
from layoutc.language.inputs import refuse_inputs
from layoutc.language.narrowing import in_layer
from layoutc.layout.blocks import attention_blocks
from layoutc.layout.build import compile
from layoutc.text import counted

_MOST_PREDICATES = 8
_LONGEST_PREDICATE = 2000


class Op(StrEnum):
    attention = "attention"
    sdd = "sdd"
    softmax = "softmax"
    dsd = "dsd"


class Architecture(StrEnum):
    sm_80 = "sm_80"
    sm_86 = "sm_86"
    sm_90 = "sm_90"


def emit(
    spec: Spec,
    seq_len: SeqLen,
    op: Annotated[
        list[Op] | None, typer.Option(case_sensitive=False, help="Fused attention by default. May be repeated.")
    ] = None,
    batch: Annotated[int, typer.Option(min=1, metavar="N", help="Sequences in a batch.")] = 1,
    heads: HeadsOrCycle = None,
    kv_heads: Annotated[int | None, typer.Option(min=1, metavar="N", help="KV heads, if fewer than `--heads`.")] = None,
    head_dim: Annotated[int, typer.Option(min=1, max=limits.MAX_HEAD_DIM, metavar="N", help="A head's size.")] = 64,
    dtype: Dtype = "bfloat16",
    kv_len: KvLen = None,
    layer: Layer = None,
    settings: Settings = None,
    block: Annotated[
        int | None,
        typer.Option(metavar="N", help="For sdd, softmax and dsd: 16, 32, 64 or 128. By default the size that suits."),
    ] = None,
    arch: Annotated[
        Architecture, typer.Option(case_sensitive=False, help="The GPU whose settings are used.")
    ] = Architecture.sm_90,
    inference: Annotated[bool, typer.Option("--inference", help="Leave out the backward kernels.")] = False,
    path: Annotated[str | None, typer.Option("--output", "-o", metavar="FILE", help="Write a file.")] = None,
) -> None:
    """Print the portable Triton kernels that a layout runs.

    One module holds the generated mask, the kernels with their helpers, and each launch's constants. It needs PyTorch
    and Triton, but no GPU. The Hopper kernels, which `auto` prefers on sm_90, are not printed.
    """
    ops = list(dict.fromkeys(op or [Op.attention]))
    if block is not None and ops == [Op.attention]:
        raise ValueError("--block goes with --op sdd, softmax or dsd: fused attention chooses its own tiles")
    if find_spec("triton") is None:
        raise ValueError("emit needs Triton, which is not installed. It is made for Linux only")
    file = None if path is None else options.output_path(path)
    pattern = options.load_pattern(spec, settings)
    options.require_layer(pattern, layer)
    refuse_inputs(in_layer(pattern, layer), "emit")
    given_heads, heads = heads, masks.heads_or_cycle(pattern, heads, layer)
    kv_heads = kv_heads or heads
    if heads % kv_heads:
        raise ValueError(f"--heads must be a multiple of --kv-heads, got {heads} and {kv_heads}")

    with output.working("Compiling"):
        from layoutc.codegen.listing import write_listing
        from layoutc.inspection.launches import Rehearsal

        layout = compile(pattern, seq_len, heads, kv_len, layer=layer)
        notes = [
            " ".join([f"layoutc {layoutc.__version__}, portable kernels for {arch}. Spec: {spec}", *(settings or ())]),
            f"q is {[batch, heads, seq_len, head_dim]}, and k and v {[batch, kv_heads, layout.kv_len, head_dim]}, "
            f"in {dtype}. {layout}",
        ]
        variants = find_variants(pattern, seq_len, heads, kv_len, layer)
        for variant in variants[:_MOST_PREDICATES]:
            where, predicate = (
                f" in {variant.label()}" if variant.label() else "",
                describe_predicate(variant.predicate),
            )
            cut = " ..." if len(predicate) > _LONGEST_PREDICATE else ""
            notes.append(f"Query i sees key j{where} if: {predicate[:_LONGEST_PREDICATE]}{cut}")
        if len(variants) > _MOST_PREDICATES:
            notes.append(f"The other heads have {counted(len(variants) - _MOST_PREDICATES, 'further mask')}.")

        rehearsal = Rehearsal(layout, batch, kv_heads, head_dim, dtype, int(arch.removeprefix("sm_")), not inference)
        for name in ops:
            if name == Op.attention:
                rehearsal.attention()
            elif (blocks := attention_blocks(layout, heads, block)).slots:
                rehearsal.stage(name, blocks)
        listing = write_listing(rehearsal.launches, notes)
    masks.note_heads_taken(pattern, given_heads, layer)
    if file:
        write_atomically(file.resolve(), listing.encode(), durable=False)
    else:
        output.say(listing.rstrip("\n"))
