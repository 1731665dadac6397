"""Turns a rule that is written in Python into the C++ struct that the kernels are compiled with."""
