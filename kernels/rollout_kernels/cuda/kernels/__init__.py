"""Triton kernels. Activations are row-major and contiguous, and arithmetic outside products is float32."""
