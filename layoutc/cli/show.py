"""`layoutc show`."""

from __future__ import annotations

from typing import Annotated

import typer
from rich.columns import Columns
from rich.panel import Panel
from rich.text import Text

from layoutc.atomic import write_atomically
from layoutc.cli import masks, options, output
from layoutc.cli.input_files import InputFiles, load_inputs
from layoutc.cli.options import ChosenHeads, HeadsOrCycle, KvHeads, KvLen, Layer, SeqLen, Settings, Spec
from layoutc.inspection.frames import Grid, frames_of, grids_in
from layoutc.inspection.pictures import QUERY, Picture, as_characters, pictures_of
from layoutc.inspection.variants import find_variants, of_heads
from layoutc.language.narrowing import in_layer
from layoutc.layout.request import Request

_MOST_MASKS, _MOST_FRAMES = 8, 64
# On both sides together. A space within it sets a global first column apart.
_BORDER = 4
_PNG_SIZE, _TERMINAL_SIZE = 512, 64
_PASS_STYLES = ("blue", "dark_orange3", "green", "magenta")


def show(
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
        int | None, typer.Option(metavar="I", help="Draw this position's keys on a grid instead. -1 is the last.")
    ] = None,
    grid: Annotated[
        str | None, typer.Option(metavar="N,...", help="For `--query`: the grid, if no `neighborhood` gives it.")
    ] = None,
    grid_start: Annotated[
        int | None, typer.Option(min=0, metavar="I", help="The position where `--grid` begins: 0, or after the text.")
    ] = None,
    passes: Annotated[bool, typer.Option(help="Also draw each pass, if the compiler reorders tokens.")] = True,
    size: Annotated[
        int | None,
        typer.Option(min=8, max=2048, metavar="N", help="The most cells across a picture: 64, or 512 in a PNG."),
    ] = None,
    path: Annotated[str | None, typer.Option("--output", "-o", metavar="FILE.png", help="Write a PNG.")] = None,
) -> None:
    """Draw a pattern, before and after reordering.

    Queries run down and keys across. Each distinct mask among the heads and layers gets a picture. A cell is blank
    only if it holds no allowed pair, and darker the more it holds.
    """
    if path is not None and not path.lower().endswith(".png"):
        raise typer.BadParameter("the file's name must end in .png", param_hint="'--output'")
    for flag, given, needed in (("--grid", grid, query), ("--grid-start", grid_start, grid)):
        if given is not None and needed is None:
            raise typer.BadParameter("it needs --query and --grid", param_hint=f"'{flag}'")
    file = None if path is None else options.output_path(path)
    pattern = options.load_pattern(spec, settings)
    inputs = load_inputs(input_files, pattern, layer)
    count = masks.heads_or_cycle(pattern, heads, layer, inputs)
    variants = of_heads(find_variants(pattern, seq_len, count, kv_len, layer, kv_heads, inputs), head)
    shown = variants[: max(_MOST_MASKS, len(head or ()))]
    width = size or (_PNG_SIZE if file else _TERMINAL_SIZE)
    if not (file or size):
        width = max(min(width, output.console().width - _BORDER), 8)
    # A character is about twice as tall as it is wide.
    height = width if file else width // 2
    title = masks.heading(spec, variants)
    if query is None:
        groups = [pictures_of(variant.build(), height, width, passes) for variant in output.track(shown, "Drawing")]
    else:
        shown, request = shown[:1], shown[0].request
        position, on_grid = masks.query_position(query, request), _grid(grid, grid_start, request)
        line, frames = frames_of(shown[0].build(), position, on_grid, width)
        title, groups = f"{title}; {line}", [[frame] for frame in frames[:_MOST_FRAMES]]
        if len(frames) > _MOST_FRAMES:
            output.note(f"these are the first {_MOST_FRAMES} of the {len(frames):,} frames that it sees.")
        if not frames:
            raise ValueError(f"there is nothing to draw: {line}")
    if file:
        from layoutc.inspection.plot import render_png

        write_atomically(
            file.resolve(), render_png(groups, title, width if query is None else size or 0), durable=False
        )
    else:
        _print(groups, title)
    masks.note_heads_taken(pattern, heads, layer, inputs)
    masks.note_left_out(len(shown), len(variants))


def _grid(written: str | None, start: int | None, request: Request) -> Grid:
    if written is None:
        if len(found := set(grids_in(in_layer(request.pattern, request.layer), range(request.kv_len)))) != 1:
            raise ValueError("the pattern does not give one grid, so pass --grid, as in --grid 30,48,80")
        return found.pop()
    grid = Grid(tuple(options.parse_length(side.strip()) for side in written.strip("[]").split(",")), start or 0)
    if grid.positions.stop > request.kv_len:
        raise ValueError(f"--grid ends after {grid.positions.stop:,} tokens, but there are {request.kv_len:,} keys")
    return grid


def _print(groups: list[list[Picture]], title: str) -> None:
    console = output.console()
    output.say(title, "bold")
    if all(len(group) == 1 for group in groups):
        groups = [[group[0] for group in groups]]
    for group in groups:
        panels = [_panel(picture, console.options.ascii_only) for picture in group]
        console.width = max(console.width, *(panel.width or 0 for panel in panels))
        console.print(Columns(panels))


def _panel(picture: Picture, ascii_only: bool) -> Panel:
    lines = as_characters(picture, ascii_only)
    passes = list(picture.layers)
    text = Text(no_wrap=True)
    for line, strongest in zip(lines, picture.shares().argmax(0), strict=True):
        text.append("\n" if text else "")
        for character, nth in zip(line, strongest, strict=True):
            text.append(character, _PASS_STYLES[1 if character == QUERY else passes[nth] % len(_PASS_STYLES)])
    is_cell_a_token = picture.is_frame and picture.rows.step == 1
    caption = picture.caption + f"; cell {picture.rows.step} x {picture.columns.step}" * (not is_cell_a_token)
    width = max(len(lines[0]) + _BORDER, len(picture.title) + 6, len(caption) + 6)
    return Panel(text, title=Text(picture.title), subtitle=Text(caption), padding=(0, 1), width=width)
