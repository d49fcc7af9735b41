# Allowed: either token is text, or their places within their frames differ by at most `radius`.
# Source: the temporal heads of Sparse VideoGen (Xi et al., 2025).
# Differences: it transposes the tokens itself to fill its blocks. Here they stay in raster order.
name: temporal
description: The same places in every frame of a video, and text.
params:
  frame: 1350 # tokens in a frame
  radius: 200
  text_before: 226
  text_after: 0
pattern:
  any:
    - within:
        start: $text_before
        stop: -$text_after
        pattern:
          where: abs(i % $frame - j % $frame) <= $radius
    - global: {first: $text_before}
    - global: {last: $text_after}
