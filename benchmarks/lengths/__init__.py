"""Attention as models call it: on packed documents, on padded rows, and at a new length with every step."""
