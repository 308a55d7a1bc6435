"""The `triton` back end: GPU kernels under CUDA graphs. Without a GPU, Triton's interpreter runs the same kernels."""
