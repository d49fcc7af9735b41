# Allowed: j <= i and (i // stride = j // stride or j mod stride >= stride - summary).
# Source: the fixed pattern of the Sparse Transformer (Child et al., 2019), with its two parts merged.
# Differences: all heads share the summary columns. The paper prefers distinct ones: see fixed_per_head.
name: fixed
description: The query's own chunk, and the last tokens of every earlier chunk.
params:
  stride: 128 # tokens in a chunk
  summary: 32 # tokens at the end of a chunk that later chunks see
causal: true
pattern:
  any:
    - chunks: {size: $stride}
    - columns: {every: $stride, offset: $stride - $summary, width: $summary}
