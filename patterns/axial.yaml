# Allowed: i // width = j // width in even heads (the same image row), i mod width = j mod width in odd heads (the
# same column).
# Source: Axial Transformers (Ho et al., 2019).
# Differences: the paper alternates the axes by layer, and masks them to generate images. Here they alternate by head
# and look both ways.
name: axial
description: Heads alternate between the query's image row and its image column.
params:
  width: 64 # tokens in an image row
pattern:
  heads:
    - chunks: {size: $width}
    - stride: {every: $width}
