# Allowed: 0 <= i - j < keys.
# Source: the sliding window of Mistral 7B (Jiang et al., 2023) and of Gemma, where `keys` is `sliding_window`.
# Differences: none from those models. The query counts as one of the keys, so flash-attn's `window_size` is
# (keys - 1, 0).
name: local
description: Each query sees the most recent keys, itself included.
params:
  keys: 4096
pattern:
  window: {last: $keys}
