"""Checkpoints: what a run saves, in one file or in shards, and how it is read back."""
