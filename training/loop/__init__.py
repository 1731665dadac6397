"""Assembles a run, feeds it batches, trains and validates it."""

from halfstep.training.loop.windows import Loop

__all__ = ["Loop"]
