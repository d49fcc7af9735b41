"""The fused Triton kernels for any NVIDIA GPU from sm_80."""
