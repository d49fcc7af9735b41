# Allowed, for query block I and key block J: I or J is the first or last block, or |I - J| <= 1, or J is drawn for
# this head and I.
# Source: BigBird (Zaheer et al., 2020), with the global blocks of Hugging Face's implementation.
# Differences: the draws are layoutc's own, so they match no checkpoint's, and they are the same in every layer and
# in training and evaluation. A draw may land on a block that is already allowed, which the original avoids.
name: bigbird
description: Neighbouring, global and random blocks.
params:
  block: 64 # tokens in a block
  random: 3 # blocks drawn for each head and query block
  seed: 0
pattern:
  block: $block
  any:
    - window: {before: 1, after: 1}
    - global: {at: [0, -1]}
    - random: {per_row: $random, seed: $seed, per_head: true}
