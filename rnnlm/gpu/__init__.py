"""The GPU's side of the kernels: Triton code written from the cells, and CUDA graphs."""
