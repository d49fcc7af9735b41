"""A KV cache that holds only the keys that its pattern can still see."""
