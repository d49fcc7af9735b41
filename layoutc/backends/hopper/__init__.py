"""The fused Gluon kernels for sm_90."""
