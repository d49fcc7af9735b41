# Allowed: either token is text, or the key's tile lies in a box of `size` tiles around the query's.
# Source: Sliding Tile Attention (Zhang et al., 2025), whose window is `size` times `tile`.
# Differences: tokens stay in raster order, and the compiler gathers them into tiles. Every head has the same window.
name: sliding_tile
description: A box of tiles on a video, and text that sees and is seen by all.
params:
  grid: [30, 48, 80] # frames, rows and columns
  tile: [6, 8, 8]
  size: [3, 3, 3] # in tiles
  text_before: 0
  text_after: 256
pattern:
  any:
    - within:
        start: $text_before
        stop: -$text_after
        pattern:
          neighborhood: {grid: $grid, size: $size, tile: $tile}
    - global: {first: $text_before}
    - global: {last: $text_after}
