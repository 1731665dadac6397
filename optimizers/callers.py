"""Two of torch's wrappers change what a call means without telling the optimizer, so it looks at the stack."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from types import FrameType

from halfstep.registry import ConfigError


def inside_zero() -> bool:
    """Whether ZeroRedundancyOptimizer is building this optimizer, for one rank's share of the parameters."""
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    return module is not None and any(frame.f_globals is vars(module) for frame in _stack())


def zero_refusal(option: str) -> ConfigError:
    return ConfigError(
        f"ZeroRedundancyOptimizer shows each rank only its share of the gradients, so {option} would act on the norm "
        "of that share. Pass max_grad_norm=None and call torch.nn.utils.clip_grad_norm_ before the step, or use FSDP2."
    )


def inside_state_initialisation() -> bool:
    """Whether this is the step that torch.distributed.checkpoint fakes to make the state exist. It must not count."""
    return any(frame.f_code.co_name == "_init_optim_state" for frame in _stack())


def _stack() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back
