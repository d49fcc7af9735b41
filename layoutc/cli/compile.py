"""`layoutc compile`."""

from __future__ import annotations

import re
import time
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from layoutc.cli import options, output
from layoutc.cli.input_files import InputFiles, load_inputs
from layoutc.cli.options import Heads, Json, KvHeads, KvLen, SeqLens, Settings, Spec
from layoutc.compiler.cost import Kernels
from layoutc.estimator.heads import HeadCycle
from layoutc.layout import build, cache
from layoutc.layout.contents import Contents
from layoutc.layout.request import Request, checked_group
from layoutc.spec.values import quote
from layoutc.text import counted, percent, readable_bytes

_LAYER_RANGE = re.compile(r"([0-9]{1,4})(?:-([0-9]{1,4}))?")


class Family(StrEnum):
    portable = "portable"
    hopper = "hopper"


def compile_layouts(
    spec: Spec,
    seq_len: SeqLens,
    heads: Heads = 1,
    kv_heads: KvHeads = None,
    family: Annotated[
        Family,
        typer.Option("--family", case_sensitive=False, help="The kernels to plan for. An H100 mostly runs hopper."),
    ] = Family.portable,
    kv_len: KvLen = None,
    layer: Annotated[
        list[str] | None,
        typer.Option("--layer", metavar="N,...", help="For a pattern with `layers`: which ones, as in 0,5 or 0-47."),
    ] = None,
    settings: Settings = None,
    input_files: InputFiles = None,
    path: Annotated[
        str | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="Also write a layout file. To write several, put {seq_len} or {layer} in its name.",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Compile layouts into the cache, or into files.

    A later call finds a layout in the cache if it has the same pattern, lengths, heads, KV heads, layer and family.
    """
    pattern = options.load_pattern(spec, settings)
    layers = _parse_layers(layer or [])
    options.require_layer(pattern, layers[0])
    inputs = load_inputs(input_files, pattern, *layers)
    wanted = [(length, nth) for length in options.parse_lengths(seq_len) for nth in layers]
    kernels = Kernels(family.value, checked_group(heads, kv_heads))
    requests = [Request.checked(pattern, length, heads, kv_len, None, nth, kernels) for length, nth in wanted]
    requests = [request.bound(inputs, kernels.group) for request in dict.fromkeys(requests)]
    files = _files(path, requests)
    results = [_compile(*job) for job in output.track(list(zip(requests, files, strict=True)), "Compiling")]

    lost = sum(not cache.entry_path(request).exists() for request in requests)
    if path is None and lost:
        raise ValueError(
            f"the cache in {cache.cache_folder()} did not keep {lost} of {counted(len(requests), 'layout')}. "
            "Check LAYOUTC_CACHE_DIR and LAYOUTC_MAX_CACHE_BYTES, or write files with --output."
        )
    # A layout serves only the number of heads that it was made for, so a whole cycle would be no better a guess.
    if heads == 1 and any(HeadCycle.of(pattern, nth).describe() for nth in layers):
        output.note("the pattern differs by head, and this is for head 0 alone. Pass the model's own --heads.")
    if as_json:
        output.print_json(results)
    else:
        _print(results, pattern.has_layers)


def _parse_layers(given: list[str]) -> list[int | None]:
    layers: list[int | None] = []
    for entry in options.split_list(given):
        match = _LAYER_RANGE.fullmatch(entry)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise typer.BadParameter(f"expected a layer or a range such as 0-47, got {quote(entry)}")
        layers += range(int(match[1]), int(match[2] or match[1]) + 1)
    return layers or [None]


def _files(template: str | None, requests: list[Request]) -> list[Path | None]:
    if template is None:
        return [None] * len(requests)
    if "{layer}" in template and requests[0].layer is None:
        raise ValueError("--output holds {layer}, but the pattern is the same in every layer")
    names = [template.replace("{seq_len}", str(one.seq_len)).replace("{layer}", str(one.layer)) for one in requests]
    if len(set(names)) < len(names):
        varying = [f"{{{name}}}" for name in ("seq_len", "layer") if len({getattr(one, name) for one in requests}) > 1]
        raise ValueError(f"{len(names)} layouts cannot share a file: put {' and '.join(varying)} in its name")
    return [options.output_path(name) for name in names]


def _compile(request: Request, file: Path | None) -> dict[str, Any]:
    # Only the disk serves later processes, and each layout here is needed once.
    cache.clear_memory()
    built = []

    def build_and_note(request: Request) -> Contents:
        built.append(request)
        return build.build_contents(request)

    start = time.perf_counter()
    layout = cache.cached_layout(request, build_and_note)
    seconds = time.perf_counter() - start
    if file is not None:
        layout.save(file)
    return {name: getattr(layout, name) for name in ("seq_len", "kv_len", "heads", "layer", "density")} | {
        "passes": max(map(len, layout.contents.plans)),
        "table_bytes": layout.contents.nbytes,
        "seconds": seconds,
        "cache_hit": not built,
        "file": None if file is None else str(file),
    }


def _print(results: list[dict[str, Any]], has_layers: bool) -> None:
    rows = [
        {
            "tokens": f"{result['seq_len']:,}",
            **({"layer": result["layer"]} if has_layers else {}),
            "density": percent(result["density"]),
            "passes": result["passes"],
            "tables": readable_bytes(result["table_bytes"]),
            "time": f"{result['seconds'] * 1000:,.0f} ms",
            "cache": "hit" if result["cache_hit"] else "miss",
            **({"file": result["file"]} if result["file"] else {}),
        }
        for result in results
    ]
    headers = list(rows[0])
    output.print_table(headers, (list(row.values()) for row in rows), left=range(headers.index("cache"), len(headers)))
