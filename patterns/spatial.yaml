# Allowed: either token is text, or |i - j| <= radius, or the key is one of the first `sinks` tokens of the video.
# Source: the spatial heads of Sparse VideoGen (Xi et al., 2025), whose sinks are the first frame.
# Differences: it picks spatial or temporal for each head at each step. Here `heads` and `layers` fix that choice.
name: spatial
description: The nearby frames of a video, its first frame, and text.
params:
  radius: 2700 # tokens on each side of the query
  sinks: 1350
  text_before: 226
  text_after: 0
pattern:
  any:
    - within:
        start: $text_before
        stop: -$text_after
        pattern:
          any:
            - window: {before: $radius, after: $radius}
            - columns: {first: $sinks}
    - global: {first: $text_before}
    - global: {last: $text_after}
