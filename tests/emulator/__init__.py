"""Runs the CUDA kernels on the host: the same .cu files, parameter bytes and grids that a GPU would get."""
