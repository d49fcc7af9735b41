# Allowed: the key lies in a box of `size` around the query. At an edge of the grid the box shifts and keeps its size.
# Source: Neighborhood Attention (Hassani et al., 2023) and its library NATTEN, where `size` is `kernel_size`.
# Differences: tokens come as one sequence in raster order, and there is no relative position bias.
name: natten
description: A box of neighbours on an image or a video.
params:
  grid: [64, 64] # the product is the number of tokens
  size: [7, 7] # one number for each axis
pattern:
  neighborhood: {grid: $grid, size: $size}
