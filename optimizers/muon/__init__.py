"""Muon (Jordan et al., 2024) for a model's hidden matrices, and AdamW for the rest of it."""

from halfstep.optimizers.muon.optimizer import Muon, MuonConfig

__all__ = ["Muon", "MuonConfig"]
