"""`layoutc explain`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Any

import typer

from layoutc.cli import masks, options, output
from layoutc.cli.input_files import InputFiles, load_inputs
from layoutc.cli.options import ChosenHeads, HeadsOrCycle, Json, KvHeads, KvLen, Layer, SeqLen, Settings, Spec
from layoutc.compiler.table import TILE
from layoutc.inspection.variants import find_variants, of_heads
from layoutc.inspection.words import describe_ranges
from layoutc.layout.request import Request
from layoutc.text import counted, percent

Facts = dict[str, Any]
_MOST_MASKS = 4
_LONGEST_PREDICATE = 1000


def explain(
    spec: Spec,
    seq_len: SeqLen,
    heads: HeadsOrCycle = None,
    head: ChosenHeads = None,
    kv_heads: KvHeads = None,
    kv_len: KvLen = None,
    layer: Layer = None,
    settings: Settings = None,
    input_files: InputFiles = None,
    query: Annotated[
        list[int] | None,
        typer.Option(metavar="I", help="List the keys that this position sees. -1 is the last. May be repeated."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Explain what a pattern allows, how it is computed, and how far information travels.

    For each distinct mask: its predicate on query i and key j, its plan and wasted work, empty rows and attention to
    the future. For all together: tokens that are cut off, and the layers it takes for each token to reach each other.
    """
    from layoutc.inspection.explanation import flow_facts, mask_facts

    pattern = options.load_pattern(spec, settings)
    inputs = load_inputs(input_files, pattern, layer)
    count = masks.heads_or_cycle(pattern, heads, layer, inputs)
    variants = of_heads(find_variants(pattern, seq_len, count, kv_len, layer, kv_heads, inputs), head)
    request = variants[0].request
    queries = [masks.query_position(given, request) for given in query or ()]
    built, described = [], []
    for variant in output.track(variants, "Compiling"):
        built.append(variant.build())
        described.append(mask_facts(built[-1], queries))
    facts: Facts = {
        "seq_len": seq_len,
        "kv_len": request.kv_len,
        "heads": request.heads,
        "tile": TILE,
        "masks": described,
    }
    facts |= {"cut_off": None, "reach": None}
    if request.kv_len == seq_len:
        with output.working("Following information through the layers"):
            facts |= flow_facts(built, sees_future=any(mask["future"]["pairs"] for mask in described))

    masks.note_heads_taken(pattern, heads, layer, inputs)
    if as_json:
        output.print_json(facts)
        return
    output.say(masks.heading(spec, variants), "bold")
    shown = described[: max(_MOST_MASKS, len(head or ()))]
    for mask in shown:
        output.say(f"\n{mask['label']}" if mask["label"] else "", "bold underline")
        output.print_facts([*_mask_lines(mask), *_plan_lines(mask, request)])
    scope = "the chosen heads" if head else "all heads"
    if layer is not None and request.layer is not None:
        scope += f", if every layer were like layer {layer}"
    output.say(f"\nThrough the layers, with {scope}", "bold underline")
    output.print_facts(_flow_lines(facts))
    output.say()
    for finding in _findings(facts):
        output.say(f"! {finding}", "yellow")
    masks.note_left_out(len(shown), len(described))


def _shortened(predicate: str) -> str:
    return predicate if len(predicate) <= _LONGEST_PREDICATE else predicate[:_LONGEST_PREDICATE] + " ... (see --json)"


def _mask_lines(mask: Facts) -> Iterator[tuple[str, str]]:
    yield "allows", _shortened(mask["predicate"])
    least, most = mask["keys_per_query"]["min"], mask["keys_per_query"]["max"]
    keys = counted(most, "key") if least == most else f"{least:,} to {most:,} keys"
    yield "pairs", f"{mask['pairs']:,} ({percent(mask['density'])} of all); {keys} for each query"
    for asked in mask["queries"]:
        seen = asked["keys"]
        listed = f": {describe_ranges(seen['ranges'], most=24)}" if seen["count"] else ""
        yield f"query {asked['query']}", f"sees {counted(seen['count'], 'key')}{listed}"


def _plan_lines(mask: Facts, request: Request) -> Iterator[tuple[str, str]]:
    passes, natural = mask["passes"], mask["natural_order"]
    dense = -(-request.seq_len // TILE) * -(-request.kv_len // TILE)
    yield (
        "plan",
        f"{counted(len(passes), 'pass', 'passes')}, {counted(mask['tiles'], 'tile')} of {TILE} x {TILE} "
        f"({percent(mask['tiles'] / dense)} of dense); {percent(mask['wasted'])} of that work is wasted",
    )
    for nth, part in enumerate(passes):
        lines = [_shortened(part["predicate"])] if len(passes) > 1 else []
        queries, keys = _order(part["first_queries"]), _order(part["first_keys"])
        lines += [f"tokens in {keys}"] if queries == keys else [f"queries in {queries}", f"keys in {keys}"]
        lines.append(
            f"{part['full_tiles']:,} full and {part['partial_tiles']:,} partial tiles; {percent(part['wasted'])} wasted"
        )
        yield from zip([f"  pass {nth + 1}", *[""] * (len(lines) - 1)], lines, strict=True)
    if any(part["first_queries"] or part["first_keys"] for part in passes):
        about = "" if natural["exact"] else "about "
        yield "unordered", f"would take {about}{natural['tiles']:,} tiles; {percent(natural['wasted'])} wasted"


def _order(first: list[int] | None) -> str:
    """Neighbours are joined, since many orders move whole blocks."""
    if first is None:
        return "natural order"
    runs: list[list[int]] = []
    for token in first:
        if runs and runs[-1][1] == token:
            runs[-1][1] += 1
        else:
            runs.append([token, token + 1, 1])
    return f"the order {describe_ranges(runs[:4])}, ..."


def _flow_lines(facts: Facts) -> Iterator[tuple[str, str]]:
    reach = facts["reach"]
    if reach is None:
        yield "reach", "is not defined, as the queries and the keys are not the same tokens"
        return
    for name, others in (("past", "earlier"), ("future", "later")):
        direction = reach[name]
        if direction is None:
            yield name, "no token attends to it"
            continue
        slowest, never = direction["slowest"], direction["unreachable"]
        layers = ("" if reach["exact"] else "at least ") + counted(direction["layers"], "layer")
        example = f" (token {slowest['query']} from {slowest['key']})" if direction["layers"] > 1 else ""
        if never:
            rest = f"; the rest take {layers}{example}" if slowest else ""
            yield name, f"some are never reached (token {never['query']} from {never['key']}){rest}"
        else:
            yield name, f"hearing from every {others} token takes {layers}{example}"
    if not reach["exact"]:
        yield "approximate", f"followed from {reach['sources']:,} of {facts['seq_len']:,} tokens; others may be slower"


def _findings(facts: Facts) -> Iterator[str]:
    def where(kind: list[Facts]) -> str:
        others = f" (and {counted(len(kind) - 1, 'other mask')})" if len(kind) > 1 else ""
        return f" in {kind[0]['label']}{others}" if kind[0]["label"] else ""

    if empty := [mask for mask in facts["masks"] if mask["empty_rows"]["count"]]:
        rows = empty[0]["empty_rows"]
        yield (
            f"Empty rows{where(empty)}: no key is allowed for {counted(rows['count'], 'query', 'queries')} "
            f"({describe_ranges(rows['ranges'])}), so the output there is zero."
        )
    if facts["cut_off"] and facts["cut_off"]["count"]:
        tokens = facts["cut_off"]
        yield (
            f"Cut off: no other token attends to {counted(tokens['count'], 'token')} "
            f"({describe_ranges(tokens['ranges'])})."
        )
    if ahead := [mask for mask in facts["masks"] if mask["future"]["pairs"]]:
        future = ahead[0]["future"]
        yield (
            f"Attention to the future{where(ahead)}: {counted(future['pairs'], 'pair')}, as query "
            f"{future['first']['query']} sees key {future['first']['key']}. For a decoder, add `causal: true`."
        )
