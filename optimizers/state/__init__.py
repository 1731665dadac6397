"""Optimizer state: choosing its formats, allocating, converting, saving and loading it."""
