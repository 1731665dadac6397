"""What the kernels are given: their structs and tables, the launches, and the self-check."""
