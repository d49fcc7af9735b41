"""The same plans in plain PyTorch, for any device."""
