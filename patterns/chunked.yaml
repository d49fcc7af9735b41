# Allowed: j <= i and i // size = j // size.
# Source: the chunked attention of Llama 4, where `size` is `attention_chunk_size`.
# Differences: Llama 4 puts plain causal layers between the chunked ones. Add them with `layers`.
name: chunked
description: Causal attention within separate chunks.
params:
  size: 8192 # tokens in a chunk
causal: true
pattern:
  chunks: {size: $size}
