# Allowed: both tokens lie in one square of `window` rows and columns. In odd layers the squares move on by `shift`.
# Source: Swin Transformer (Liu et al., 2021).
# Differences: tokens stay in raster order, so nothing is rolled or padded, and there is no relative position bias.
name: swin
description: Square windows on an image, shifted in every second layer.
params:
  width: 56 # tokens in a row of the image
  window: 7
  shift: 3
pattern:
  layers:
    - where: >
        i // $width // $window == j // $width // $window
        and i % $width // $window == j % $width // $window
    - where: >
        (i // $width - $shift) // $window == (j // $width - $shift) // $window
        and (i % $width - $shift) // $window == (j % $width - $shift) // $window
