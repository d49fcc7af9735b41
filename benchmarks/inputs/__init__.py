"""Attention whose mask is known only at run time, with new data at every step."""
