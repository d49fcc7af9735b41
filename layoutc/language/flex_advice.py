"""What to tell someone who passes a FlexAttention `BlockMask` for a pattern."""

from __future__ import annotations

import sys
from typing import Any


def advice_for_block_mask(mask: Any) -> str | None:
    """The expression that gives its pairs, or None if `mask` is something else."""
    flex = sys.modules.get("torch.nn.attention.flex_attention")
    if flex is None or not isinstance(mask, flex.BlockMask):
        return None
    (height, width), (queries, keys) = mask.BLOCK_SIZE, mask.seq_lengths
    has_batch = len(mask.shape) > 3 and mask.shape[0] > 1
    blocks = "mask.to_dense()" + "[0]" * has_batch
    pattern = f"lc.block({height}, lc.matrix({blocks}))"
    if height != width:
        tokens = f"{blocks}.repeat_interleave({height}, -2).repeat_interleave({width}, -1)"
        pattern = f"lc.matrix({tokens}[..., :{queries}, :{keys}])"
    names = ""
    # The tables name whole blocks, and `mask_mod` picks the pairs within them.
    if mask.mask_mod is not flex.noop_mask:
        pattern += f" & lc.matrix(create_mask(mask.mask_mod, 1, heads, {queries}, {keys}, mask.kv_indices.device))"
        names = f", with the number of query heads and {flex.__name__}.create_mask"
    whose = "the pairs of its first sequence, since a batch shares one pattern" if has_batch else "its pairs"
    return f"To convert this BlockMask to {whose}, write `{pattern}`{names}."
