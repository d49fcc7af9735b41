# Allowed: j <= i or j < prefix.
# Source: the prefix language model described with T5 (Raffel et al., 2020).
# Differences: there the prefix ends where each example's input does; here one length serves the whole batch.
name: prefix_lm
description: A prefix that is read in both directions, then causal attention.
params:
  prefix: 256 # tokens that every query sees
pattern:
  any:
    - causal
    - columns: {first: $prefix}
