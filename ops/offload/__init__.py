"""State in the host's memory, which the GPU's ordinary kernels update piece by piece."""
