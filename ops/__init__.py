"""The Python side of the kernels: the build cache, tensor tables, formats and the three backends."""
