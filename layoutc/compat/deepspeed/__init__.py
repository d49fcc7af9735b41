"""A drop-in for DeepSpeed's sparse attention."""
