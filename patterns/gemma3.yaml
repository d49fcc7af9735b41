# Allowed: 0 <= i - j < keys in five layers, then j <= i in the sixth, and so on.
# Source: Gemma 3 (Gemma Team, 2025), where `keys` is `sliding_window`.
# Differences: text only. Gemma 3 lets the tokens of an image see each other in both directions.
name: gemma3
description: Five local layers, then one causal layer.
params:
  keys: 1024 # recent keys in a local layer, the query included
pattern:
  layers:
    - window: {last: $keys}
    - window: {last: $keys}
    - window: {last: $keys}
    - window: {last: $keys}
    - window: {last: $keys}
    - causal
