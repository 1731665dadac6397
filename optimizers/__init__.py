"""The optimizers and their registry. Importing an optimizer's module registers it."""

from halfstep.optimizers.adafactor import Adafactor
from halfstep.optimizers.adamw import AdamW
from halfstep.optimizers.anyprecision import AnyPrecisionAdamW
from halfstep.optimizers.base import FusedOptimizer
from halfstep.optimizers.fairseq_adam import FairseqAdam
from halfstep.optimizers.jukebox_adam import JukeboxAdam
from halfstep.optimizers.lamb import LAMB
from halfstep.optimizers.lion import Lion
from halfstep.optimizers.muon import Muon
from halfstep.optimizers.registration import (
    OPTIMIZERS,
    FusedConfig,
    OptimizerConfig,
    build_optimizer,
    register_optimizer,
)
from halfstep.optimizers.sgd import SGD
from halfstep.optimizers.state.entry import state_bytes

__all__ = [
    "LAMB",
    "OPTIMIZERS",
    "SGD",
    "Adafactor",
    "AdamW",
    "AnyPrecisionAdamW",
    "FairseqAdam",
    "FusedConfig",
    "FusedOptimizer",
    "JukeboxAdam",
    "Lion",
    "Muon",
    "OptimizerConfig",
    "build_optimizer",
    "register_optimizer",
    "state_bytes",
]
