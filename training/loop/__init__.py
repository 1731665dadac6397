"""Assembles a run, feeds it batches, trains and validates it."""
