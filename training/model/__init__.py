"""The model on its device: building, casting, compiling and recomputing it."""
