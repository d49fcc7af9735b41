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
from layoutc.inspection.pictures import Picture, as_characters, pictures_of
from layoutc.inspection.variants import find_variants, of_heads

_MOST_MASKS = 8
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
    file = None if path is None else options.output_path(path)
    pattern = options.load_pattern(spec, settings)
    inputs = load_inputs(input_files, pattern, layer)
    count = masks.heads_or_cycle(pattern, heads, layer, inputs)
    variants = of_heads(find_variants(pattern, seq_len, count, kv_len, layer, kv_heads, inputs), head)
    shown = variants[: max(_MOST_MASKS, len(head or ()))]
    width = size or (_PNG_SIZE if file else _TERMINAL_SIZE)
    if not (file or size):
        width = max(min(width, output.console().width - 2), 8)
    # A character is about twice as tall as it is wide.
    height = width if file else width // 2
    groups = [pictures_of(variant.build(), height, width, passes) for variant in output.track(shown, "Drawing")]

    title = masks.heading(spec, variants)
    if file:
        from layoutc.inspection.plot import render_png

        write_atomically(file.resolve(), render_png(groups, title, width), durable=False)
    else:
        _print(groups, title)
    masks.note_heads_taken(pattern, heads, layer, inputs)
    masks.note_left_out(len(shown), len(variants))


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
            text.append(character, _PASS_STYLES[passes[nth] % len(_PASS_STYLES)])
    caption = f"{picture.caption}; cell {picture.rows.step} x {picture.columns.step}"
    width = max(len(lines[0]) + 2, len(picture.title) + 6, len(caption) + 6)
    return Panel(text, title=Text(picture.title), subtitle=Text(caption), padding=0, width=width)
