# Allowed: |i - j| <= radius, or i < globals, or j < globals.
# Source: Longformer (Beltagy et al., 2020). Its `attention_window` is 2 * radius.
# Differences: Longformer gives global tokens their own projections, which no mask reproduces, and lets each input
# choose them. Here they are the first tokens.
name: longformer
description: A window on both sides, and leading tokens that see and are seen by all.
params:
  radius: 256 # keys on each side of the query
  globals: 1
pattern:
  any:
    - window: {before: $radius, after: $radius}
    - global: {first: $globals}
