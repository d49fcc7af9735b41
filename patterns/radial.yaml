# Allowed: either token is text, or the key lies in the first frame, or the tokens are under 2^(r + 1) frames apart and
# their places within their frames differ by less than frame // 2^r, for some r from 0 to 7.
# Source: Radial Attention (Li et al., 2025).
# Differences: the mask is exact to the token, where its code rounds to blocks. A band that has shrunk to nothing ends,
# as do all at 256 frames; the paper goes on with the same place in ever fewer frames.
name: radial
description: Bands on a video that halve in width as the distance in frames doubles, and text.
params:
  frame: 3600 # tokens in a frame
  text_before: 0
  text_after: 256
pattern:
  any:
    - within:
        start: $text_before
        stop: -$text_after
        pattern:
          any:
            - columns: {first: $frame}
            - where: abs(i // $frame - j // $frame) < 2
            - where: abs(i // $frame - j // $frame) < 4 and abs(i % $frame - j % $frame) < $frame // 2
            - where: abs(i // $frame - j // $frame) < 8 and abs(i % $frame - j % $frame) < $frame // 4
            - where: abs(i // $frame - j // $frame) < 16 and abs(i % $frame - j % $frame) < $frame // 8
            - where: abs(i // $frame - j // $frame) < 32 and abs(i % $frame - j % $frame) < $frame // 16
            - where: abs(i // $frame - j // $frame) < 64 and abs(i % $frame - j % $frame) < $frame // 32
            - where: abs(i // $frame - j // $frame) < 128 and abs(i % $frame - j % $frame) < $frame // 64
            - where: abs(i // $frame - j // $frame) < 256 and abs(i % $frame - j % $frame) < $frame // 128
    - global: {first: $text_before}
    - global: {last: $text_after}
