"""A drop-in for the attention ops of torch_blocksparse."""
