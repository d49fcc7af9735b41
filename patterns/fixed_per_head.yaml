# Allowed: j <= i and (i // stride = j // stride or (j + (h + 1) * summary) mod stride < summary).
# Source: the fixed pattern of the Sparse Transformer (Child et al., 2019), with distinct summary columns per head.
# Head 0 takes the last `summary` tokens of each chunk, head 1 those before them, and so on round the chunk.
# Differences: the heads go through all stride / summary choices. For fewer, list `columns` nodes under `heads`.
name: fixed_per_head
description: The query's own chunk, and a different part of every earlier chunk for each head.
params:
  stride: 128 # tokens in a chunk
  summary: 32 # tokens of a chunk that one head sees from later chunks
causal: true
pattern:
  any:
    - chunks: {size: $stride}
    - columns: {every: $stride, offset: $stride - $summary, width: $summary, shift_per_head: -$summary}
