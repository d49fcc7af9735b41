"""Predicts density, memory and time from a pattern, with neither torch nor a GPU."""
