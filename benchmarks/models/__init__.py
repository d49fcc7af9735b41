"""Whole transformers models: the quality of a fitted pattern, and the speed and memory of `generate`."""
