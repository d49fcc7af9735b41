"""`layoutc bench`."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

from layoutc import limits
from layoutc.bench.results import FLASH_MODES, OURS, PEERS, Case, Result, Results, as_rows, flash_version, write_csv
from layoutc.cli import options, output
from layoutc.estimator.heads import HeadCycle
from layoutc.language.inputs import refuse_inputs
from layoutc.language.narrowing import in_layer
from layoutc.layout.build import compile
from layoutc.spec.values import normal_name, quote
from layoutc.text import counted, readable_bytes

_USUAL_HEADS = 8
_CSV_NAME, _PLOT_NAME = "results.csv", "ratios.png"


def bench(
    spec: options.Spec,
    seq_len: options.SeqLens,
    head_dim: Annotated[
        list[str] | None, typer.Option("--head-dim", metavar="N,...", help="One head size or several. Default: 64.")
    ] = None,
    dtype: Annotated[
        list[str] | None,
        typer.Option(
            "--dtype",
            metavar="NAME,...",
            help="Any of bfloat16 (bf16), float16 (fp16) and float32 (fp32). "
            "Default: bfloat16 on a GPU, float32 on the CPU.",
        ),
    ] = None,
    heads: Annotated[
        int | None,
        typer.Option(
            "--heads", min=1, metavar="N", help="Query heads. Default: 8, rounded up to whole cycles of the pattern's."
        ),
    ] = None,
    batch: Annotated[int, typer.Option("--batch", min=1, metavar="N", help="Sequences in a batch.")] = 1,
    layer: options.Layer = None,
    settings: options.Settings = None,
    peers: Annotated[
        list[str] | None,
        typer.Option(
            "--peers", metavar="NAME,...", help=f"Any of {', '.join(PEERS)}. Default: all that are installed."
        ),
    ] = None,
    device: Annotated[
        str | None,
        typer.Option(
            "--device",
            metavar="NAME",
            help="cuda or cpu. Default: cuda if there is a GPU. `CUDA_VISIBLE_DEVICES` picks one of several.",
        ),
    ] = None,
    rounds: Annotated[
        int | None,
        typer.Option(
            "--rounds", min=1, metavar="N", help="Timed runs, of which the median counts. Default: 15, or 3 on the CPU."
        ),
    ] = None,
    folder: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FOLDER",
            file_okay=False,
            help=f"Where to write {_CSV_NAME} and {_PLOT_NAME}. Default: a new folder, bench-1, bench-2 and so on.",
        ),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Measure a pattern against naive attention, SDPA, FlexAttention and FlashAttention-4.

    Each combination of length, head size and dtype runs in a process of its own. Outputs and gradients are checked
    against float64 on up to four heads, and then forward time, backward time and peak memory are measured. The peers:

    * **naive**: matmul, mask, softmax, matmul in plain PyTorch.
    * **sdpa**: `scaled_dot_product_attention` with the pattern as its mask.
    * **dense**: the fastest fused SDPA with no mask, causal if the pattern is. It is what you get by giving up the
      pattern, so it is not checked.
    * **flex**: compiled FlexAttention with its mask built beforehand. On a GPU, the fastest in each direction of three
      settings, which take about half a minute a case to compile. On the CPU it has no backward pass.
    * **flash4**, **flash4_deterministic**: FlashAttention-4 with its default and its repeatable backward pass, where
      `flash-attn-4` is installed. It gets the pattern as a window, as packed documents or as lists of blocks.

    A ratio is the peer's figure over layoutc's: above 1, layoutc is ahead. Peak memory is that of a forward and
    backward pass, with inputs and masks. Times on a GPU leave out the host's time to launch kernels.

    A peer that runs out of memory, cannot run or gives a wrong result is recorded with the reason. The exit code is 1
    if that happens to layoutc. The CSV is written after each case, so an interrupted run keeps what it has measured.
    """
    pattern = options.load_pattern(spec, settings)
    options.require_layer(pattern, layer)
    refuse_inputs(in_layer(pattern, layer), "bench")
    lengths = options.parse_lengths(seq_len)
    head_dims = list(dict.fromkeys(map(_head_size, options.split_list(head_dim or ["64"]))))
    dtypes = list(dict.fromkeys(map(options.parse_dtype, options.split_list(dtype or ()))))
    installed = [name for name in PEERS if name not in FLASH_MODES or flash_version()]
    rivals = _names(peers or installed, PEERS, "--peers")
    if heads is None:
        cycle = HeadCycle.of(pattern, layer)
        heads = cycle.rounded_up(_USUAL_HEADS)
        if not cycle.is_whole:
            output.note(f"this is for {cycle.describe()}. Pass --heads for another number.")
    device = None if device is None else _name(device, ("cuda", "cpu"), "--device")
    for length in output.track(lengths, "Compiling"):
        compile(pattern, length, heads, layer=layer)

    import torch

    from layoutc.bench import plot
    from layoutc.bench.comparison import Comparison
    from layoutc.bench.timing import device_name

    if device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda: PyTorch sees no GPU")
    on_gpu = device != "cpu" and torch.cuda.is_available()
    where = torch.device("cuda" if on_gpu else "cpu")
    machine = device_name(where)
    label = " ".join([spec, *(settings or ()), *([] if layer is None else [f"(layer {layer})"])])
    combinations = itertools.product(dtypes or ["bfloat16" if on_gpu else "float32"], head_dims, lengths)
    cases = [Case(length, batch, heads, size, name) for name, size, length in combinations]
    folder = folder or next(path for nth in itertools.count(1) if not (path := Path(f"bench-{nth}")).exists())
    folder.mkdir(parents=True, exist_ok=True)

    results: Results = {}
    setup = f"{machine}, torch {torch.__version__}, batch {batch}, {counted(heads, 'head')}"
    for case in output.track(cases, "Measuring"):
        results[case] = Comparison(pattern, layer, case, where, rounds or (15 if on_gpu else 3)).run(rivals)
        write_csv(folder / _CSV_NAME, as_rows(results, label, machine))
        plot.save_ratios(folder / _PLOT_NAME, results, label, setup)

    if as_json:
        output.print_json(as_rows(results, label, machine))
    else:
        output.say(setup)
        _print(results)
    output.note(f"wrote {folder / _CSV_NAME} and {folder / _PLOT_NAME}")
    failed = {case: ours for case, (ours, *_) in results.items() if ours.status != "ok"}
    if failed:
        raise ValueError("\n".join(f"{_describe(case)}: {ours.status}: {ours.note}" for case, ours in failed.items()))


def _head_size(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 9 and 1 <= int(text) <= limits.MAX_HEAD_DIM):
        raise typer.BadParameter(f"expected 1 to {limits.MAX_HEAD_DIM}, got {quote(text)}", param_hint="'--head-dim'")
    return int(text)


def _name(text: str, known: Collection[str], flag: str) -> str:
    if normal_name(text) not in known:
        raise typer.BadParameter(f"expected one of {', '.join(known)}; got {quote(text)}", param_hint=f"'{flag}'")
    return normal_name(text)


def _names(given: Iterable[str], known: Collection[str], flag: str) -> list[str]:
    return list(dict.fromkeys(_name(text, known, flag) for text in options.split_list(given)))


def _describe(case: Case) -> str:
    return f"{case.seq_len:,} tokens, head size {case.head_dim}, {case.dtype}"


def _print(results: Results) -> None:
    headers = ("", "forward ms", "ratio", "backward ms", "ratio", "peak memory", "ratio", "error")
    for case, members in results.items():
        output.say(f"\n{_describe(case)}", "bold")
        output.print_table(headers, [list(_cells(result)) for result in members])
        for result in members:
            if result.note:
                output.say(f"{result.contender}: {result.note}", "dim")


def _cells(result: Result) -> Iterator[str]:
    yield result.contender
    if result.status != "ok":
        yield result.status
        return
    figures: Sequence[tuple[str | None, float | None]] = (
        (_milliseconds(result.forward_ms), result.forward_ratio),
        (_milliseconds(result.backward_ms), result.backward_ratio),
        (readable_bytes(result.peak_bytes) if result.peak_bytes else None, result.peak_ratio),
    )
    for figure, ratio in figures:
        yield figure or "-"
        yield f"{ratio:.2f}x" if ratio and result.contender != OURS else ""
    yield "-" if result.error is None else f"{result.error:.1e}"


def _milliseconds(value: float | None) -> str | None:
    return None if value is None else f"{value:,.3f}" if value < 10 else f"{value:,.1f}"
