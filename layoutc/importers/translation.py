"""The pattern that means what a DeepSpeed config class builds, and where it does not."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from layoutc import limits
from layoutc.compat.deepspeed import sparsity_config as classes
from layoutc.compat.parts import UNIDIRECTIONAL
from layoutc.errors import SpecError
from layoutc.language import constructors as lc
from layoutc.language.nodes import Pattern

Select = Callable[..., Pattern]
_LONGEST_LISTED_SPAN = 16


def is_unidirectional(config: Any) -> bool:
    return getattr(config, "attention", None) == UNIDIRECTIONAL


def pattern_of(config: Any) -> Pattern:
    """For a unidirectional config, the caller must still intersect it with `causal`."""
    if isinstance(config, classes.DenseSparsityConfig):
        return lc.full()
    return lc.block(config.block, lc.any_(_parts(config)))


def differences(config: Any, has_causal_mask: bool) -> dict[str, str]:
    """By topic. `has_causal_mask` says that the model hides every later token, whatever the layout."""
    found, unidirectional = {}, is_unidirectional(config)
    if getattr(config, "num_random_blocks", 0):
        found["random"] = (
            "the spec draws as many random blocks as DeepSpeed, but other ones. A trained model needs its own: "
            f"use lc.block({config.block}, lc.matrix(master_layout)) with the buffer from its checkpoint."
        )
    if unidirectional and not has_causal_mask:
        found["causal"] = (
            "the spec is causal token by token. Unless it was given a causal attn_mask, DeepSpeed let a token see the "
            f"later tokens of its own block{', and some later blocks' * _sets_later_blocks(config)}."
        )
    if isinstance(config, classes.FixedSparsityConfig):
        window, width = config.num_local_blocks, config.num_global_blocks
        if window > width and (width > 1 or not unidirectional):
            found["last_window"] = (
                f"if DeepSpeed made its layout for a length that is not a multiple of {window * config.block} tokens, "
                "it could make the last blocks global too. The spec never does."
            )
    if min(getattr(config, "global_block_indices", None) or [0]) < 0:
        found["negative_index"] = (
            "in the spec, a negative global block counts from the end of the input. "
            "DeepSpeed's modules count from the end of max_seq_length."
        )
    return found


def _sets_later_blocks(config: Any) -> bool:
    if isinstance(config, classes.VariableSparsityConfig):
        return config.num_random_blocks > 0 or any(len(span) > 1 for span in _listed_spans(config))
    return isinstance(config, classes.FixedSparsityConfig) and config.num_global_blocks > 1


def _parts(config: Any) -> Iterator[Pattern]:
    unidirectional = is_unidirectional(config)
    # Under `causal`, a global row of these classes sees its whole past.
    has_global_rows = getattr(config, "horizontal_global_attention", True)
    select = lc.global_ if has_global_rows else lc.columns
    match config:
        case classes.FixedSparsityConfig():
            yield lc.chunks(config.num_local_blocks)
            yield _fixed_globals(config, select)
        case classes.VariableSparsityConfig():
            yield from _windows(config.local_window_blocks)
        case _:
            reach = config.num_sliding_window_blocks // 2
            yield lc.window(before=reach, after=0 if unidirectional else reach)
    if isinstance(config, classes.BigBirdSparsityConfig) and config.num_global_blocks:
        yield select(first=config.num_global_blocks)
    if hasattr(config, "global_block_indices"):
        yield from _listed_globals(_listed_spans(config), select)
    if getattr(config, "num_random_blocks", 0):
        among = "past" if unidirectional and isinstance(config, classes.BigBirdSparsityConfig) else "all"
        yield lc.random(config.num_random_blocks, per_head=config.different_layout_per_head, among=among)


def _fixed_globals(config: classes.FixedSparsityConfig, select: Select) -> Pattern:
    window, width, count = config.num_local_blocks, config.num_global_blocks, config.num_different_global_patterns
    if count == 1 or count == window // width:
        return select(every=window, offset=window - width, width=width, shift_per_head=-width * (count > 1))
    _check_count(count)
    return lc.heads(select(every=window, offset=window - width * (1 + h), width=width) for h in range(count))


def _windows(sizes: Sequence[int]) -> Iterator[Pattern]:
    last = sizes[-1]
    leading = list(itertools.dropwhile(lambda size: size == last, filter(None, reversed(sizes))))[::-1]
    _check_count(8 * len(leading))
    edges = list(itertools.accumulate(leading, initial=0))
    for span in itertools.starmap(range, itertools.pairwise(edges)):
        yield _span(span, lc.rows) & _span(span, lc.columns)
    repeating, start = lc.chunks(last), edges[-1]
    if start % last:
        # `chunks` start at 0. Two blocks share a shifted chunk if they are near and their chunks are both odd or even.
        alternate = ({"every": 2 * last, "offset": start + shift, "width": last} for shift in (0, last))
        repeating = lc.window(before=last - 1, after=last - 1) & lc.any_(
            lc.rows(**chosen) & lc.columns(**chosen)  # type: ignore[arg-type]
            for chosen in alternate
        )
    yield repeating - lc.rows(first=start) if start else repeating


def _listed_spans(config: Any) -> list[range]:
    starts, ends = config.global_block_indices, config.global_block_end_indices
    if ends is None:
        return [range(start, start + 1) for start in starts]
    # A range that stops at 0 reaches the last block, but a span written that way ends before the first.
    return [range(start, end) for start, end in zip(starts, ends, strict=True) if not (start < 0 and end == 0)]


def _listed_globals(spans: list[range], select: Select) -> Iterator[Pattern]:
    _check_count(sum(min(-span.start, len(span)) if span.start < 0 else 1 for span in spans))
    listed: set[int] = set()
    for span in spans:
        if span.stop <= 0 or (span.start >= 0 and len(span) <= _LONGEST_LISTED_SPAN):
            listed.update(span)
        elif span.start == 0:
            yield select(first=span.stop)
        else:
            yield from (_span(span, axis) for axis in ((lc.rows, lc.columns) if select is lc.global_ else (select,)))
    if listed:
        yield select(first=len(listed)) if listed == set(range(len(listed))) else select(at=listed)


def _span(span: range, axis: Select) -> Pattern:
    """A negative start counts from the end of the sequence, and the stop from its beginning."""
    if span.start < 0:
        return axis(at=range(span.start, 0)) & axis(first=span.stop)
    if span.start == 0:
        return axis(first=span.stop)
    return axis(at=span) if len(span) <= _LONGEST_LISTED_SPAN else axis(first=span.stop) - axis(first=span.start)


def _check_count(count: int) -> None:
    if count >= limits.MAX_PATTERN_NODES:
        raise SpecError(f"the pattern would pass the limit of {limits.MAX_PATTERN_NODES:,} nodes and positions")
