"""Fused optimizers, loss scalers and gradient reduction for 16-bit training in PyTorch."""

from halfstep.ops.errors import KernelError
from halfstep.ops.rule import Moment, Rule
from halfstep.optimizers import (
    LAMB,
    AdamW,
    AnyPrecisionAdamW,
    FairseqAdam,
    FusedConfig,
    FusedOptimizer,
    JukeboxAdam,
    OptimizerConfig,
    build_optimizer,
    register_optimizer,
)
from halfstep.registry import ConfigError

__all__ = [
    "LAMB",
    "AdamW",
    "AnyPrecisionAdamW",
    "ConfigError",
    "FairseqAdam",
    "FusedConfig",
    "FusedOptimizer",
    "JukeboxAdam",
    "KernelError",
    "Moment",
    "OptimizerConfig",
    "Rule",
    "build_optimizer",
    "register_optimizer",
]
