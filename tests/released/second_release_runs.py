"""Small training runs that use only what the second release (7d7dd19) offered, so that it and this one can run them."""

import math
from collections import OrderedDict
from dataclasses import dataclass, field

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


@dataclass(frozen=True)
class Setting:
    optimizer: str
    options: dict = field(default_factory=dict)
    dtype: torch.dtype = torch.bfloat16
    scaler: str = "none"
    width: int = 6  # 128 is wide enough for block-scaled moments
    adapted: bool = False  # whether the model has layers that Muon now treats differently
    # How far the next steps may be from the release's, as a share of their size, besides the narrow moments' noise.
    tolerance: float = 1e-4


CLIPPED, AVERAGED = {"max_grad_norm": 5.0}, {"ema_decay": 0.75}
MUON = {"matmul_dtype": "fp32", "split": {"body": (1, 1)}}
SETTINGS = {
    "int8": Setting("AdamW", {"moments": "int8", "weights": "split8", "seed": 3}, width=128, tolerance=3e-3),
    "int4": Setting("AdamW", {"moments": "int4", **AVERAGED}, width=128),
    "average": Setting("AdamW", {**AVERAGED, **CLIPPED}, scaler="dynamic"),
    "average_fp32": Setting("LAMB", AVERAGED, torch.float32),
    "average_float64": Setting("AdamW", AVERAGED, torch.float64),
    "release": Setting("AdamW", {"gradients": "release", **CLIPPED}, torch.float16, "dynamic"),
    "int8_gradients": Setting("AdamW", {"gradients": "int8", **CLIPPED}, scaler="static", width=128, tolerance=3e-2),
    "fp32_gradients": Setting("FairseqAdam", {"gradients": "fp32"}, torch.float16, "fairseq"),
    "sgd": Setting("SGD", {"momentum": 0.9, "dampening": 0.1, "weight_decay": 0.1}, scaler="hysteresis"),
    "sgd_plain": Setting("SGD", {"gradients": "release", **CLIPPED, **AVERAGED}),
    "lion": Setting("Lion", {"moments": "int8", "weight_decay": 0.1}, width=128),
    "muon": Setting("Muon", {**MUON, **CLIPPED, **AVERAGED, "adam_eps": 1e-3}, scaler="jukebox"),
    "muon_int8": Setting("Muon", {"matmul_dtype": "fp32", "moments": "int8"}, width=128),
    "muon_adapted": Setting("Muon", MUON, adapted=True),
}
# "state_dict" and "pickle" are single files. The rest are distributed checkpoints: of `state_dict()` itself, and of
# torch's `get_state_dict`, as it is and flattened.
SAVES = [
    *((name, "state_dict") for name in SETTINGS),
    *((name, "pickle") for name in SETTINGS if name != "muon_adapted"),  # torch cannot pickle a parametrization
    *((name, "direct") for name in ("int8", "int4", "average", "release", "sgd", "lion", "muon", "muon_adapted")),
    *((name, "named") for name in SETTINGS if not name.endswith("_gradients")),
    *((name, "flattened") for name in ("int4", "average", "average_float64", "release", "muon")),
]
SHARDED = ["int4", "release", "muon"]  # saved as "named" by two ranks


def pattern(shape, key):
    """Values of many sizes, without a generator, whose numbers could differ between versions of torch."""
    index = torch.arange(math.prod(shape))
    return (((index * index + key) * (key + 7) % 251 - 125.5) / 128 / 2 ** (index % 251 % 3)).view(shape)


def build_model(setting, key):
    rows = 2 if setting.width < 128 else 34
    layers = {"embed": nn.Embedding(4, 3), "body": nn.Linear(setting.width, rows), "head": nn.Linear(3, 2)}
    if setting.adapted:
        layers["embed"].lora_embedding_A = nn.ParameterDict({"default": torch.zeros(2, 4)})
        layers["conv"] = nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 5, 3))
    model = nn.Sequential(OrderedDict(layers))
    for index, param in enumerate(model.parameters()):
        param.data.copy_(pattern(param.shape, key + index) / 3)
    return model.double() if setting.dtype == torch.float64 else halfstep.cast_model(model, setting.dtype)


class Run:
    """A cast model with everything that trains it. Its pickle holds them all."""

    settings = SETTINGS

    def __init__(self, name, key=0, sharded=False, **options):
        setting = self.settings[name]
        self.model = build_model(setting, key)
        if sharded:
            fully_shard(self.model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        params = self.model if setting.optimizer == "Muon" else halfstep.parameter_groups(self.model)
        self.optimizer = getattr(halfstep, setting.optimizer)(params, **{"lr": 0.01, **setting.options, **options})
        window = {} if setting.scaler in ("none", "static") else {"scale_window": 3}
        self.scaler = halfstep.build_scaler(setting.scaler, init_scale=64, **window)

    def train(self, steps):
        for step in steps:
            for batch in range(1 if self.optimizer.gradients == "release" else 2):
                self.scaler.scale(self._loss(step, batch)).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad()

    def checkpoint(self, layout):
        if layout in ("state_dict", "direct"):
            model, optimizer = self.model.state_dict(), self.optimizer.state_dict()
        else:
            model, optimizer = get_state_dict(self.model, self.optimizer, options=_options(layout))
        return {"model": model, "optimizer": optimizer, "scaler": self.scaler.state_dict()}

    def restore(self, state, layout):
        if layout in ("state_dict", "direct"):
            self.model.load_state_dict(state["model"])
            self.optimizer.load_state_dict(state["optimizer"])
        else:
            parts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
            set_state_dict(self.model, self.optimizer, **parts, options=_options(layout))
        self.scaler.load_state_dict(state["scaler"])

    def weights(self, averaged=False):
        averaged = averaged and self.optimizer.param_groups[0].get("ema_decay") is not None
        return torch.cat(
            [_whole(self.optimizer.full_precision(p, averaged)).flatten() for p in self.model.parameters()]
        )

    def contents(self):
        """All that a save must carry, decoded, by each parameter's name."""
        names = {param: name for name, param in self.model.named_parameters()}
        params = [param for group in self.optimizer.param_groups for param in group["params"]]
        exported, state = self.optimizer.export_state_dict()["state"], {}
        for index, param in enumerate(params):
            counts = {key: t for key, t in self.optimizer.state[param].items() if key in ("step", "grad_share")}
            state[names[param]] = {key: _whole(t).clone() for key, t in {**exported.get(index, {}), **counts}.items()}
        numbers = {key: value for key, value in self.scaler.state_dict().items() if key != "strategy"}
        return {"weights": self.weights(), "averages": self.weights(averaged=True), "state": state, "scaler": numbers}

    def _loss(self, step, batch):
        total = 0
        for index, param in enumerate(self.model.parameters()):
            grad = (pattern(param.shape, 1) + pattern(param.shape, 20 * step + 10 * batch + index)).to(param.dtype)
            grad *= math.inf if step in OVERFLOWS and self.scaler.get_scale() != 1 else 1
            if isinstance(param, DTensor):
                total += (
                    (param * distribute_tensor(grad, param.device_mesh, param.placements)).float().sum().full_tensor()
                )
            else:
                total += (param * grad).float().sum()
        return total


def _options(layout):
    return StateDictOptions(flatten_optimizer_state_dict=layout == "flattened")


def _whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
