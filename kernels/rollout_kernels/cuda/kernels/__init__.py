"""Triton kernels. Activations are row-major and contiguous, and arithmetic outside GEMMs is float32."""
