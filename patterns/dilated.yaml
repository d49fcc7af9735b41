# Allowed: (i - j) mod dilation = 0 and |i - j| <= radius * dilation.
# Source: the dilated sliding window of Longformer (Beltagy et al., 2020).
# Differences: Longformer dilates only some heads; here all are. This is not LongNet, which mixes several dilations
# and counts a pair once for each that holds it, as no mask can.
name: dilated
description: A window with gaps, on both sides.
params:
  radius: 256 # keys on each side of the query
  dilation: 4 # tokens from one of those keys to the next
pattern:
  window: {before: $radius, after: $radius, dilation: $dilation}
