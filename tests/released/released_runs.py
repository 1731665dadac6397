"""Small training runs that use only what halfstep 0.1 offered, so that release and this one both can run them."""

import math
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

import halfstep

BEFORE, AFTER = range(1, 5), range(5, 9)  # the steps on either side of the save
OVERFLOWS = (2, 6)
BF16, FP16 = torch.bfloat16, torch.float16


def momentum_delta(h, step, weight, grad, moments):
    moments[0] = h.beta1 * moments[0] + grad
    return -h.lr * moments[0]


class Momentum(halfstep.FusedOptimizer):
    """A user's own optimizer. It keeps its rule in an attribute, so that its pickle holds a `Rule`."""

    def __init__(self, params, lr=0.01, beta1=0.5, **options):
        self.own_rule = halfstep.Rule((halfstep.Moment("velocity"),), ("beta1",), momentum_delta)
        super().__init__(params, {"lr": lr, "beta1": beta1}, **options)

    def rule(self, group):
        return self.own_rule


class Regression(halfstep.Task):
    def __init__(self, width):
        self.width = width

    def build_model(self):
        return nn.Linear(self.width, 1)

    def load_data(self):
        return torch.ones(4, self.width), torch.ones(2, self.width)

    def loss(self, model, batch):
        return model(batch).square().mean()


def fused(cls, **options):
    return lambda model: cls(model.named_parameters(), lr=0.01, **options)


def masters(cls, flat=False, **options):
    return lambda model: halfstep.MasterWeights(
        model.named_parameters(), lambda groups: cls(groups, lr=0.01, **options), flat=flat, max_grad_norm=5.0
    )


@dataclass(frozen=True)
class Setting:
    make: object
    dtype: torch.dtype
    scaler: str
    width: int = 6  # 128 is wide enough for block-scaled moments
    # How far the next steps may be from the release's, as a share of their size. Rounding noise may be drawn anew.
    tolerance: float = 1e-4


SETTINGS = {
    "adamw": Setting(fused(halfstep.AdamW, amsgrad=True, max_grad_norm=5.0), BF16, "dynamic"),
    "adamw_int8": Setting(fused(halfstep.AdamW, moments="int8", weights="split8", seed=3), BF16, "none", 128, 3e-2),
    "anyprecision": Setting(fused(halfstep.AnyPrecisionAdamW, use_kahan_summation=True), BF16, "static", 6, 1e-2),
    "fairseq": Setting(fused(halfstep.FairseqAdam), FP16, "fairseq"),
    "jukebox_fp16": Setting(fused(halfstep.JukeboxAdam, moments="fp16"), FP16, "jukebox", 128, 1e-3),
    "lamb": Setting(fused(halfstep.LAMB), torch.float32, "hysteresis"),
    "own_rule": Setting(fused(Momentum, backend="portable"), BF16, "dynamic"),
    "masters": Setting(masters(torch.optim.AdamW), FP16, "dynamic"),
    "masters_flat": Setting(masters(torch.optim.SGD, flat=True, momentum=0.5), BF16, "fairseq"),
    "masters_around_ours": Setting(masters(halfstep.AdamW), BF16, "static"),
    "torch": Setting(fused(torch.optim.AdamW), torch.float32, "dynamic"),
}
# Each distributed checkpoint: the setting, and "plain", "flattened", "sharded" or "bmuf".
CHECKPOINTS = [
    *((name, "plain") for name in ("adamw", "anyprecision", "jukebox_fp16", "lamb", "masters")),
    *((name, "flattened") for name in ("adamw_int8", "fairseq", "masters")),
]
CHECKPOINTS_OF_TWO_RANKS = [("adamw", "sharded"), ("adamw_int8", "sharded"), ("masters", "sharded"), ("adamw", "bmuf")]


class Run:
    """A model with everything that trains it. Its pickle holds them all."""

    def __init__(self, name, layout="plain", seed=0):
        setting = SETTINGS[name]
        torch.manual_seed(seed)
        self.layout = layout
        self.model = nn.Sequential(nn.Linear(setting.width, setting.width // 4 + 1), nn.Linear(3, 2)).to(setting.dtype)
        if layout == "sharded":
            fully_shard(self.model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        self.optimizer = setting.make(self.model)
        window = {} if setting.scaler in ("none", "static") else {"scale_window": 3}
        self.scaler = halfstep.build_scaler(setting.scaler, init_scale=64, **window)
        self.reducer = halfstep.GradReducer(self.model.parameters()) if layout == "pickle" else None
        self.bmuf = halfstep.BMUF(self.optimizer, global_sync_iter=3, warmup_iterations=1) if layout == "bmuf" else None

    def train(self, steps):
        for step in steps:
            for index, param in enumerate(self.model.parameters()):
                # No generator, whose numbers could differ between versions of torch.
                grad = ((torch.arange(param.numel()) * (step + index + 2) % 13 - 5.5) / 8).view(param.shape)
                grad = (grad * (math.inf if step in OVERFLOWS else self.scaler.get_scale())).to(param.dtype)
                sharded = isinstance(param, DTensor)
                param.grad = distribute_tensor(grad, param.device_mesh, param.placements) if sharded else grad
            if self.reducer:
                self.reducer.reduce()
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad()
            if self.bmuf:
                self.bmuf.step()

    def checkpoint(self):
        model, optimizer = get_state_dict(self.model, self.optimizer, options=self._options())
        bmuf = {"bmuf": self.bmuf.state_dict()} if self.bmuf else {}
        return {"model": model, "optimizer": optimizer, "scaler": self.scaler.state_dict(), **bmuf}

    def restore(self, state):
        parts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(self.model, self.optimizer, **parts, options=self._options())
        self.scaler.load_state_dict(state["scaler"])
        if self.bmuf:
            self.bmuf.load_state_dict(state["bmuf"])

    def weights(self):
        read = getattr(self.optimizer, "full_precision", torch.detach)
        return torch.cat([_whole(read(param)).flatten() for param in self.model.parameters()])

    def contents(self):
        """All that a save must carry, as plain tensors and numbers."""
        saved = self.optimizer.state_dict()
        state = {index: {key: _whole(t).clone() for key, t in entry.items()} for index, entry in saved["state"].items()}
        numbers = {key: value for key, value in self.scaler.state_dict().items() if key != "strategy"}
        bmuf = self.bmuf.state_dict() if self.bmuf else {}
        return {"weights": self.weights(), "state": state, "scaler": numbers, "bmuf": bmuf}

    def _options(self):
        return StateDictOptions(flatten_optimizer_state_dict=self.layout == "flattened")


def _whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def plain_objects():
    """The public classes that no run holds."""
    registries = halfstep.optimizers.OPTIMIZERS, halfstep.scalers.SCALERS
    configs = {f"{r.group}={name}": r.resolve(name)[1] for r in registries for name in r.names()}
    bases = halfstep.OptimizerConfig, halfstep.FusedConfig, halfstep.ScalerConfig, halfstep.TaskConfig
    errors = halfstep.ConfigError, halfstep.KernelError
    return {
        **configs,
        **{cls.__name__: cls() for cls in bases},
        **{cls.__name__: cls("a message") for cls in errors},
        "Task": Regression(3),
    }
