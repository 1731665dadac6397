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
    mishap: str = "nan"  # or "spike", "raise", "refuse", "memory", or the names of signals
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
        if self.mishap == "spike":
            return loss + 100 * next(p for name, p in model.named_parameters() if name == "norm.bias").sum()
        if self.mishap == "raise":
            raise RuntimeError("a bug in the task")
        if self.mishap == "refuse":
            raise halfstep.ConfigError("a bad sample")
        if self.mishap == "memory":
            torch.empty(2**60, dtype=torch.uint8)
        for name in self.mishap.split("+"):
            signal.raise_signal(signal.Signals[name])
        return loss


@halfstep.register_optimizer("two_rates", dataclass=halfstep.FusedConfig)
class TwoRates(halfstep.AdamW):
    """The last parameter first, at ten times the rate."""

    def __init__(self, params, lr=1e-3, **options):
        *rest, last = params
        super().__init__([{"params": [last], "lr": 10 * lr}, {"params": rest}], lr=lr, **options)


@dataclass
class HalvingConfig(halfstep.ScheduleConfig):
    factor: float = 0.5


@halfstep.register_lr_scheduler("halving", HalvingConfig)
class Halving(halfstep.Schedule):
    def __init__(self, max_update, warmup_updates, factor):
        super().__init__(max_update, warmup_updates)
        self.factor = factor

    def after_warmup(self, update, peak):
        return peak * self.factor ** (update - self.warmup_updates)


class ConvNet(torch.nn.Module):
    def __init__(self):
        super().__init__()
        nn = torch.nn
        blocks = [nn.Sequential(nn.Conv1d(4, 4, 3, padding=1), nn.BatchNorm1d(4), nn.Dropout(0.1)) for _ in range(2)]
        self.blocks = nn.ModuleList(blocks)
        self.head = nn.Linear(4, 1)

    def forward(self, x):
        x = x.to(self.blocks[0][0].weight.dtype)
        for block in self.blocks:
            x = block(x).relu()
        return self.head(x.mean(-1).float())


@dataclass
class ConvConfig(halfstep.TaskConfig):
    keep: str = "head"


@halfstep.register_task("convnet", dataclass=ConvConfig)
class Conv(halfstep.Task):
    def __init__(self, keep):
        self.keep_in_fp32 = (keep,)

    def build_model(self):
        return ConvNet()

    def load_data(self):
        return torch.randn(32, 4, 8), torch.randn(8, 4, 8)

    def loss(self, model, batch):
        return (model(batch) - batch[:, :1, 0]).square().mean()


@halfstep.register_task("adapted_convnet", dataclass=ConvConfig)
class AdaptedConv(Conv):
    def build_model(self):
        model = ConvNet()
        torch.nn.utils.parametrizations.weight_norm(model.blocks[1][0])
        model.head = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(4, 2))
        return model


@halfstep.register_task("constant_gradient")
class ConstantGradient(halfstep.Task):
    """Every batch gives each of the two weights a gradient of 0.7."""

    def build_model(self):
        return torch.nn.Linear(1, 2, bias=False)

    def load_data(self):
        return torch.ones(64, 1), torch.ones(1, 1)

    def loss(self, model, batch):
        return model(batch.to(next(model.parameters()).dtype)).float().sum(-1).mean() * 0.7
