"""Stage 4: the functions that users call on tensors, as custom ops with autograd."""
