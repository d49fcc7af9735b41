"""How a program masks its partial tiles: by a bitmask, or by a generated function."""

import triton
import triton.language as tl

from layoutc.kernels.terms import header_of
from layoutc.kernels.tiles import INTERPRETED, Tokens, is_within
from layoutc.kernels.work import Row


@triton.jit
def is_real_across(row: Row, walked: Tokens, V: tl.constexpr) -> tl.tensor:
    """`walked.is_real` as [1, width], if it can from the positions, which already lie across the tile."""
    if V.bundle or (V.has_sequences and V.has_padding and not V.owns_keys):
        is_real = walked.is_real
    else:
        is_real = is_within(walked.position, row.walk.place.span, V)
    return is_real[None, :]


@triton.jit
def mask_tile(
    tile: tl.tensor,
    blocked_value: tl.constexpr,
    row: Row,
    step: tl.tensor,
    walked: Tokens,
    FORMULA: tl.constexpr,
    V: tl.constexpr,
) -> tl.tensor:
    """Replaces the forbidden pairs of a partial [own, walked] tile."""
    if V.is_term:
        down = row.item.tokens.first_slot + tl.arange(0, 1 if V.bundle else V.height)[:, None]
        across = (walked.first_slot if V.bundle else walked.first_slot + tl.arange(0, V.width))[None, :]
        # A term's walks name their list in place of a pass.
        header = header_of(row.tables.features, row.walk.nth_pass)
        is_allowed = V.allowed(row.tables, header, *((across, down) if V.owns_keys else (down, across)))
        tile = tl.where(is_allowed & is_real_across(row, walked, V), tile, blocked_value)
    elif FORMULA is not None:
        down, across = row.item.tokens.position[:, None], walked.position[None, :]
        allowed = FORMULA(across + row.q_offset, down) if V.owns_keys else FORMULA(down + row.q_offset, across)
        tile = tl.where(allowed & is_real_across(row, walked, V), tile, blocked_value)
    else:
        if V.has_sequences:
            # Mask 0 is the full one.
            mask = tl.load(row.tables.mask_ids + step, step < row.walk.edges.first_step, other=0).to(tl.int64)
            tile = tl.where(is_real_across(row, walked, V), tile, blocked_value)
        else:
            mask = tl.load(row.tables.mask_ids + step).to(tl.int64)
        words = row.tables.masks + mask * (V.height * ((V.width + 31) // 32)) + tl.arange(0, V.height)
        column = tl.arange(0, V.width)[None, :]
        word = tl.load(words)[:, None]
        if V.width > 32:
            word = tl.where(column < 32, word, tl.load(words + V.height)[:, None])
        tile = where_bit_set(word, column, tile, blocked_value)
    return tile


@triton.jit
def where_bit_set(word: tl.tensor, column: tl.tensor, tile: tl.tensor, otherwise: tl.constexpr) -> tl.tensor:
    """Keeps the elements whose `word` has bit `column` % 32 set."""
    # In a tensor core's layout only bits 1 and 2 of a column depend on the thread. Shifting by those first leaves
    # constant bit tests, which the GPU makes several at a time.
    bits = (word >> (column & 6)) & (1 << (column & 25))
    if INTERPRETED:
        tile = tl.where(bits != 0, tile, otherwise)
    else:
        # Given `tl.where`, LLVM packs the tests into a vector and unpacks them again, at twice the mask's cost.
        select: tl.constexpr = "{ .reg .pred p; setp.ne.u32 p, $1, 0; selp.f32 $0, $2, $3, p; }"
        operands = [bits, tile, tl.cast(otherwise, tl.float32)]
        tile = tl.inline_asm_elementwise(select, "=f,r,f,f", operands, tl.float32, is_pure=True, pack=1)
    return tile
