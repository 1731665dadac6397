"""What a user's `common.user_dir` might register."""

import os
import signal
from dataclasses import dataclass

import torch

import halfstep
from halfstep.training.tasks.byte_lm import ByteLM, ByteLMConfig


@dataclass
class StockAdamWConfig(halfstep.OptimizerConfig):
    eps: float = 1e-8
    weight_decay: float = 0.01


halfstep.register_optimizer("stock_adamw", dataclass=StockAdamWConfig)(torch.optim.AdamW)


@halfstep.register_optimizer("bare_sgd")
class BareSGD(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    param.sub_(param.grad, alpha=group["lr"])


@halfstep.register_scaler("counting")
class CountingScaler(halfstep.LossScaler):
    def __init__(self, init_scale):
        super().__init__(init_scale, min_scale=1.0)

    def advance(self, state, overflow):
        return {"scale": state["scale"] + 1}


@dataclass
class LineConfig(halfstep.TaskConfig):
    slope: float = 2.0


@halfstep.register_task("line", dataclass=LineConfig)
class Line(halfstep.Task):
    def __init__(self, slope):
        self.slope = slope

    def build_model(self):
        model = torch.nn.Linear(1, 1)
        model.bias.requires_grad_(False).zero_()
        return model

    def load_data(self):
        samples = [{"x": x, "y": self.slope * x} for x in torch.linspace(-1, 1, 50).unsqueeze(1)]
        return samples[:40], samples[40:]

    def loss(self, model, batch):
        return torch.nn.functional.mse_loss(model(batch["x"]), batch["y"])


@dataclass
class MishapConfig(ByteLMConfig):
    mishap: str = "nan"  # or "raise", or the names of signals
    at: tuple[int, ...] = ()
    rank: int = 0


@halfstep.register_task("mishap", dataclass=MishapConfig)
class Mishap(ByteLM):
    """The language model, with a mishap in the training batches whose numbers are in `at`."""

    def __init__(self, mishap, at, rank, **settings):
        super().__init__(**settings)
        self.mishap, self.batches = mishap, 0
        self.at = at if int(os.environ.get("RANK", 0)) == rank else ()

    def loss(self, model, batch):
        loss = super().loss(model, batch)
        self.batches += model.training
        if not model.training or self.batches not in self.at:
            return loss
        if self.mishap == "nan":
            return loss * torch.nan
        if self.mishap == "raise":
            raise RuntimeError("a bug in the task")
        for name in self.mishap.split("+"):
            signal.raise_signal(signal.Signals[name])
        return loss
