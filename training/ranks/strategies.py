"""How ranks share the work: the `comm` config group."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from halfstep.comm.bmuf import BMUF
from halfstep.comm.ddp import register_16bit_hook
from halfstep.comm.flat import flat_collective
from halfstep.comm.reducer import GradReducer
from halfstep.errors import ConfigError, describe_unknown
from halfstep.integrations.streaming.setup import stream_layers
from halfstep.integrations.streaming.units import units_of
from halfstep.ops.tensors.memory import return_freed_memory
from halfstep.optimizers import FusedOptimizer, Muon
from halfstep.optimizers.common.options import FLOAT_NAMES
from halfstep.registry import Config, Registry
from halfstep.training import ranks
from halfstep.training.keys import check_ranges, key


@dataclass
class WireConfig(Config):
    dtype: str | None = key(None, "The dtype in which gradients travel: `fp32`, `bf16` or `fp16`. Null keeps theirs")

    def __post_init__(self) -> None:
        check_ranges("comm", self)
        if self.dtype is not None and self.dtype not in FLOAT_NAMES:
            raise ConfigError(describe_unknown("comm.dtype", self.dtype, ["null", *FLOAT_NAMES]))

    def keywords(self) -> dict[str, Any]:
        return {**super().keywords(), "dtype": FLOAT_NAMES.get(self.dtype or "")}


@dataclass
class BucketConfig(WireConfig):
    bucket_cap_mb: float = key(25.0, "The size of one bucket of gradients, in MiB", 0)


@dataclass
class DDPConfig(BucketConfig):
    find_unused_parameters: bool = key(False, "Allows parameters that get no gradient in some steps")


@dataclass
class BMUFConfig(Config):
    global_sync_iter: int = key(50, "Steps between two merges of the ranks' weights")
    warmup_iterations: int = key(500, "Steps after which rank 0's weights are copied to all, and merging starts")
    block_momentum: float = key(0.875, "The momentum of the merged change")
    block_lr: float = key(1.0, "The learning rate of the merged change")
    use_nbm: bool = key(False, "Uses Nesterov's form of that momentum")
    average_sync: bool = key(False, "Also averages the optimizer's moments at each merge")


#: The values of `optimizer.gradients` under which `.grad` holds no gradient after the backward pass.
FREES_GRAD = ("int8", "release")

STRATEGIES: Registry[Config] = Registry("comm", Config)


class Strategy:
    """One process alone. Subclasses override the moments at which ranks talk."""

    #: Whether ranks hold different weights, and so skip steps and save state separately.
    ranks_differ = False
    #: Whether each rank holds only a part of each parameter.
    shards = False
    #: Whether ranks average `.grad` after the optimizer's backward hooks have run, so that those must leave it be.
    reduces_grad = False
    #: Whether a 16-bit parameter's `.grad` may be fp32.
    allows_wide_grad = True

    def __init__(self, **options: Any) -> None:
        self.options = options

    def before_cast(self, model: nn.Module) -> None:
        pass

    def shard(self, model: nn.Module, layers: list[nn.Module], device: torch.device) -> None:
        """Called before the model moves to the device. It may replace the model's parameters."""

    def wrap(self, model: nn.Module, device: torch.device) -> nn.Module:
        """The module to train through."""
        return model

    def attach(self, optimizer: Optimizer) -> None:
        if self.reduces_grad and isinstance(optimizer, Muon):
            optimizer.replicas = torch.distributed.group.WORLD  # equal ranks can share out its matrix products

    def accumulating(self) -> AbstractContextManager[Any]:
        """Surrounds every batch of a step but the last."""
        return nullcontext()

    def reduce(self, batches: int) -> int:
        """Returns the number of batches that the step has yet to divide out."""
        return batches

    def after_step(self) -> None:
        pass

    def after_validation(self) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass


def build_strategy(config: dict[str, Any], gradients: str | None, streams: bool = False) -> Strategy:
    entry, resolved = STRATEGIES.resolve(config)
    if streams:
        if ranks.count() > 1 and entry.name != "fsdp":
            raise ConfigError(f"common.stream_weights shards the model, so use comm=fsdp, not comm={entry.name}.")
        return StreamingStrategy(**resolved.keywords())
    strategy: Strategy = entry.cls(**resolved.keywords())
    if strategy.reduces_grad and gradients in FREES_GRAD:
        if ranks.count() > 1:
            raise ConfigError(
                f"optimizer.gradients={gradients} frees each gradient before comm={entry.name} could average it over "
                "the ranks. Use comm=fsdp, which averages it first, or optimizer.gradients=native."
            )
        return Strategy()
    return strategy if ranks.is_distributed() else Strategy()


@STRATEGIES.register("flat", BucketConfig)
class FlatStrategy(Strategy):
    reduces_grad = True

    def wrap(self, model: nn.Module, device: torch.device) -> nn.Module:
        self._reducer = GradReducer([param for param in model.parameters() if param.requires_grad], **self.options)
        return model

    def reduce(self, batches: int) -> int:
        self._reducer.reduce(batches=batches)
        return 1


@STRATEGIES.register("ddp", DDPConfig)
class DDPStrategy(Strategy):
    reduces_grad = True
    allows_wide_grad = False

    @torch.no_grad()
    def before_cast(self, model: nn.Module) -> None:
        # DDP will copy rank 0's weights to all, but not the low bits that the cast sets aside.
        weights = [param.detach() for param in model.parameters() if param.requires_grad and not param.is_meta]
        flat_collective(weights, lambda flat: torch.distributed.broadcast(flat, src=0))

    def wrap(self, model: nn.Module, device: torch.device) -> nn.Module:
        options = dict(self.options)
        dtype = options.pop("dtype")
        if dtype == torch.float32 and any(param.dtype != dtype for param in model.parameters()):
            message = "comm=ddp cannot send 16-bit gradients as fp32. Use comm=flat, or comm.dtype=null."
            raise ranks.on_every_rank(ConfigError(message))
        self._module = nn.parallel.DistributedDataParallel(model, **options)
        if dtype not in (None, torch.float32):
            register_16bit_hook(self._module, dtype)
        return self._module

    def accumulating(self) -> AbstractContextManager[Any]:
        return self._module.no_sync()


@STRATEGIES.register("fsdp", WireConfig)
class FSDPStrategy(Strategy):
    """Shards each of the model's layers, and then the rest. Only one of them is ever whole on the device.

    Each batch is reduced at once, because gradients held back for accumulation would not be sharded.
    """

    shards = True
    allows_wide_grad = False

    def shard(self, model: nn.Module, layers: list[nn.Module], device: torch.device) -> None:
        # Imported here because it adds half a second to every start.
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        assert torch.distributed.group.WORLD is not None
        mesh = DeviceMesh.from_group(torch.distributed.group.WORLD, device.type)
        policy = MixedPrecisionPolicy(reduce_dtype=self.options["dtype"])
        with ranks.failing_together():
            units = units_of(model, layers)
        self._units: list[Any] = [fully_shard(unit, mesh=mesh, mp_policy=policy) for unit in units]

    def wrap(self, model: nn.Module, device: torch.device) -> nn.Module:
        if device.type == "cpu":
            # Gathered layers come and go, and the holes that they leave in the heap would outweigh the shards.
            for unit in self._units:
                unit.register_forward_hook(lambda *_: return_freed_memory())
                for param in [param for param in unit.parameters() if param.requires_grad][:1]:
                    param.register_post_accumulate_grad_hook(lambda _: return_freed_memory())
        return model

    def after_validation(self) -> None:
        # With no backward pass to do it, the outermost unit would stay gathered.
        for unit in self._units:
            unit.reshard()


class StreamingStrategy(Strategy):
    """`common.stream_weights`: shards as comm=fsdp does, in one process too, and keeps the shards on the host."""

    shards = True
    allows_wide_grad = False

    def shard(self, model: nn.Module, layers: list[nn.Module], device: torch.device) -> None:
        stream_layers(model, layers, self.options.get("dtype"))


@STRATEGIES.register("bmuf", BMUFConfig)
class BMUFStrategy(Strategy):
    ranks_differ = True

    def attach(self, optimizer: Optimizer) -> None:
        if isinstance(optimizer, FusedOptimizer) and optimizer.gradients in FREES_GRAD:
            optimizer.sum_norm_over(None)  # or it would take the ranks for replicas that are drifting apart
        self._bmuf = BMUF(optimizer, **self.options)

    def after_step(self) -> None:
        self._bmuf.step()

    def state_dict(self) -> dict[str, Any]:
        return self._bmuf.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._bmuf.load_state_dict(state_dict)
