# Allowed in layers 0, 2, 4, ..., for query block I and key block J: j <= i and (I - J < 16 or
# (J + h + 1) mod 8 = 0). Layers 1, 3, 5, ... are plain causal.
# Source: the block-sparse attention of Phi-3-small (Abdin et al., 2024).
# Differences: none at the defaults. For a model that starts with a dense layer, pass its layer index plus one.
name: phi3_small
description: Recent blocks and a per-head stride of earlier ones, in every second layer.
params:
  block: 64 # tokens in a block
  local_blocks: 16 # recent blocks, the query's included
  stride: 8 # each head sees one in this many earlier blocks
causal: true
pattern:
  layers:
    - block: $block
      any:
        - window: {last: $local_blocks}
        - columns: {every: $stride, offset: $stride - 1, shift_per_head: -1}
    - full
