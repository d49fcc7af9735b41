"""Turns FlexAttention's functions into programs, by running them on tensors that record their operations."""
