"""How ranks share the work: the `comm` config group."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from halfstep.comm.bmuf import BMUF
from halfstep.comm.ddp import register_16bit_hook
from halfstep.comm.reducer import GradReducer
from halfstep.errors import ConfigError, describe_unknown
from halfstep.optimizers.common.options import FLOAT_NAMES
from halfstep.registry import Config, Registry
from halfstep.training import ranks
from halfstep.training.config import require_at_least


@dataclass
class WireConfig(Config):
    dtype: str | None = None  # null sends gradients as they are

    def __post_init__(self) -> None:
        if self.dtype is not None and self.dtype not in FLOAT_NAMES:
            raise ConfigError(describe_unknown("comm.dtype", self.dtype, ["null", *FLOAT_NAMES]))

    def keywords(self) -> dict[str, Any]:
        return {**super().keywords(), "dtype": FLOAT_NAMES.get(self.dtype or "")}


@dataclass
class BucketConfig(WireConfig):
    bucket_cap_mb: float = 25.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(0, "comm", bucket_cap_mb=self.bucket_cap_mb)


@dataclass
class DDPConfig(BucketConfig):
    find_unused_parameters: bool = False


@dataclass
class BMUFConfig(Config):
    global_sync_iter: int = 50
    warmup_iterations: int = 500
    block_momentum: float = 0.875
    block_lr: float = 1.0
    use_nbm: bool = False
    average_sync: bool = False


STRATEGIES: Registry[Config] = Registry("comm", Config)


class Strategy:
    """One process alone. Subclasses override the moments at which ranks talk."""

    #: Whether ranks hold different weights, and so skip steps and save state separately.
    ranks_differ = False

    def __init__(self, **options: Any) -> None:
        self.options = options

    def wrap(self, model: nn.Module, device: torch.device) -> nn.Module:
        """The module to train through. It may replace the model's parameters."""
        return model

    def attach(self, optimizer: Optimizer) -> None:
        pass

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


def build_strategy(config: dict[str, Any]) -> Strategy:
    entry, resolved = STRATEGIES.resolve(config)
    return entry.cls(**resolved.keywords()) if ranks.is_distributed() else Strategy()


@STRATEGIES.register("flat", BucketConfig)
class FlatStrategy(Strategy):
    def wrap(self, model: nn.Module, device: torch.device) -> nn.Module:
        self._reducer = GradReducer([param for param in model.parameters() if param.requires_grad], **self.options)
        return model

    def reduce(self, batches: int) -> int:
        self._reducer.reduce(batches=batches)
        return 1


@STRATEGIES.register("ddp", DDPConfig)
class DDPStrategy(Strategy):
    def wrap(self, model: nn.Module, device: torch.device) -> nn.Module:
        options = dict(self.options)
        dtype = options.pop("dtype")
        if dtype == torch.float32 and any(param.dtype != dtype for param in model.parameters()):
            raise ConfigError("comm=ddp cannot send 16-bit gradients as fp32. Use comm=flat, or comm.dtype=null.")
        self._module = nn.parallel.DistributedDataParallel(model, **options)
        if dtype not in (None, torch.float32):
            register_16bit_hook(self._module, dtype)
        return self._module

    def accumulating(self) -> AbstractContextManager[Any]:
        return self._module.no_sync()


@STRATEGIES.register("fsdp", WireConfig)
class FSDPStrategy(Strategy):
    """Shards each member of the model's outermost ModuleLists, which are its layers, and then the rest.

    Each batch is reduced at once, because gradients held back for accumulation would not be sharded.
    """

    def wrap(self, model: nn.Module, device: torch.device) -> nn.Module:
        # Imported here because it adds half a second to every start.
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        assert torch.distributed.group.WORLD is not None
        mesh = DeviceMesh.from_group(torch.distributed.group.WORLD, device.type)
        policy = MixedPrecisionPolicy(reduce_dtype=self.options["dtype"])
        self._units = [fully_shard(unit, mesh=mesh, mp_policy=policy) for unit in [*_layers_of(model), model]]
        return model

    def after_validation(self) -> None:
        # With no backward pass to do it, the outermost unit would stay gathered.
        for unit in self._units:
            unit.reshard()


@STRATEGIES.register("bmuf", BMUFConfig)
class BMUFStrategy(Strategy):
    ranks_differ = True

    def attach(self, optimizer: Optimizer) -> None:
        self._bmuf = BMUF(optimizer, **self.options)

    def after_step(self) -> None:
        self._bmuf.step()

    def state_dict(self) -> dict[str, Any]:
        return self._bmuf.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._bmuf.load_state_dict(state_dict)


def _layers_of(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, (nn.ModuleList, nn.ModuleDict)):
            yield child
        else:
            yield from _layers_of(child)
