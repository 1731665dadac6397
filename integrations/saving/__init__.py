"""Saves a model with every bit, in the format of the library that it comes from."""
