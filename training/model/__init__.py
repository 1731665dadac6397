"""The model on its device: building, casting, compiling and recomputing it."""

from halfstep.training.model.building import build_model, forget_low_bits, tied_names

__all__ = ["build_model", "forget_low_bits", "tied_names"]
