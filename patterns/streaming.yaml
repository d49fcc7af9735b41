# Allowed: j <= i and (i - j < keys or j < sinks).
# Source: StreamingLLM (Xiao et al., 2023).
# Differences: StreamingLLM also renumbers positions within its cache, which no mask reproduces.
name: streaming
description: Recent keys, and the first tokens as attention sinks.
params:
  keys: 256 # recent keys, the query included
  sinks: 4
causal: true
pattern:
  any:
    - window: {last: $keys}
    - columns: {first: $sinks}
