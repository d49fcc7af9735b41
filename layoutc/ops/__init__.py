"""The functions that users call on tensors, as custom ops with autograd."""
