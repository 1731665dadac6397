"""Compiling, caching and launching kernels, on the CPU and on NVIDIA GPUs."""
