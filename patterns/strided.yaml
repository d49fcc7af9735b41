# Allowed: j <= i and (i - j < stride or (i - j) mod stride = 0).
# Source: the strided pattern of the Sparse Transformer (Child et al., 2019), with its two parts merged.
# Differences: the paper can also give the two parts to different heads or layers; here every head has both.
name: strided
description: Recent keys, and every stride-th key before them.
params:
  stride: 128 # about the square root of the length, or the width of an image
causal: true
pattern:
  any:
    - window: {last: $stride}
    - stride: {every: $stride}
