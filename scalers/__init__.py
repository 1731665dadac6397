"""Loss-scaling strategies, and fp32 master weights for optimizers that lack them."""

from halfstep.optimizers.master_weights.optimizer import MasterWeights
from halfstep.scalers import dynamic, fairseq, hysteresis, jukebox, static  # noqa: F401  (importing registers them)
from halfstep.scalers.base import LossScaler
from halfstep.scalers.registration import SCALERS, ScalerConfig, build_scaler, register_scaler

__all__ = ["SCALERS", "LossScaler", "MasterWeights", "ScalerConfig", "build_scaler", "register_scaler"]
