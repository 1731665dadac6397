"""Registers torch's own AdamW, as the study's baseline."""

from dataclasses import dataclass

import torch

import halfstep


@dataclass
class StockAdamWConfig(halfstep.OptimizerConfig):
    weight_decay: float = 0.01


halfstep.register_optimizer("stock_adamw", dataclass=StockAdamWConfig)(torch.optim.AdamW)
