"""Helpers for whole models, and glue for other libraries. Only the module named after a library imports it."""
