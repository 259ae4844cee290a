"""The tuned backend: Triton kernels, cuBLAS, graphs and virtual memory, with no tensor framework."""
