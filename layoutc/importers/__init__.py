"""Turns the sparse attention settings of other libraries into patterns, for `layoutc import`. Nothing needs torch."""
