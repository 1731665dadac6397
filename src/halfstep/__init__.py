"""Fused optimizers, loss scalers and gradient reduction for 16-bit training in PyTorch."""

from halfstep import checkout, moved  # noqa: F401  (importing them sets up the import paths)
from halfstep.comm.bmuf import BMUF
from halfstep.comm.ddp import register_16bit_hook
from halfstep.comm.flat import flat_collective, flatten, scale_tensors, unflatten
from halfstep.comm.reducer import GradReducer
from halfstep.errors import ConfigError
from halfstep.integrations.casting import cast_model
from halfstep.integrations.full_precision import full_precision_state_dict, load_full_precision
from halfstep.integrations.groups import parameter_groups
from halfstep.integrations.planning import plan_memory
from halfstep.integrations.saving.pretrained import save_pretrained
from halfstep.integrations.saving.widening import in_full_precision
from halfstep.integrations.streaming import stream_weights
from halfstep.integrations.wrappers import unwrap_optimizer
from halfstep.ops.errors import KernelError
from halfstep.ops.rule import Factoring, Moment, RowState, Rule, TwoStageRule
from halfstep.ops.step.result import StepResult
from halfstep.optimizers import (
    LAMB,
    SGD,
    Adafactor,
    AdamW,
    AnyPrecisionAdamW,
    FairseqAdam,
    FusedConfig,
    FusedOptimizer,
    JukeboxAdam,
    Lion,
    Muon,
    OptimizerConfig,
    build_optimizer,
    register_optimizer,
)
from halfstep.optimizers.contract import check_optimizer
from halfstep.optimizers.state.low_bits import free_low_bits
from halfstep.plugins import load_plugins
from halfstep.scalers import LossScaler, MasterWeights, ScalerConfig, build_scaler, register_scaler
from halfstep.training.schedules import Schedule, ScheduleConfig, register_lr_scheduler
from halfstep.training.tasks import Task, TaskConfig, register_task
from halfstep.training.tasks.text import read_text
from halfstep.version import __version__ as __version__

__all__ = [
    "BMUF",
    "LAMB",
    "SGD",
    "Adafactor",
    "AdamW",
    "AnyPrecisionAdamW",
    "ConfigError",
    "Factoring",
    "FairseqAdam",
    "FusedConfig",
    "FusedOptimizer",
    "GradReducer",
    "JukeboxAdam",
    "KernelError",
    "Lion",
    "LossScaler",
    "MasterWeights",
    "Moment",
    "Muon",
    "OptimizerConfig",
    "RowState",
    "Rule",
    "ScalerConfig",
    "Schedule",
    "ScheduleConfig",
    "StepResult",
    "Task",
    "TaskConfig",
    "TwoStageRule",
    "build_optimizer",
    "build_scaler",
    "cast_model",
    "check_optimizer",
    "flat_collective",
    "flatten",
    "free_low_bits",
    "full_precision_state_dict",
    "in_full_precision",
    "load_full_precision",
    "load_plugins",
    "parameter_groups",
    "plan_memory",
    "read_text",
    "register_16bit_hook",
    "register_lr_scheduler",
    "register_optimizer",
    "register_scaler",
    "register_task",
    "save_pretrained",
    "scale_tensors",
    "stream_weights",
    "unflatten",
    "unwrap_optimizer",
]
