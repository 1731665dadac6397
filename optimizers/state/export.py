"""A fused optimizer's state in the layout of torch's own optimizers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from halfstep.ops.tensors.sharding import as_part_of
from halfstep.optimizers.common.keywords import OPTION_DEFAULTS, UNLISTED_DEFAULTS
from halfstep.optimizers.state.convert import State, read_moment
from halfstep.optimizers.state.saved import BOOKKEEPING

if TYPE_CHECKING:
    from halfstep.optimizers.base import FusedOptimizer


@torch.no_grad()
def torch_state_dict(optimizer: FusedOptimizer) -> dict[str, Any]:
    ours = {"params", *OPTION_DEFAULTS, *UNLISTED_DEFAULTS, *optimizer.built_options, *BOOKKEEPING}
    states: dict[int, State] = {}
    groups, first = [], 0
    for group in optimizer.param_groups:
        indices = range(first, first + len(group["params"]))
        for index, param in zip(indices, group["params"], strict=True):
            if settled := optimizer._state_of(param, create=False):
                state, storage = settled
                count = state["step"].to("cpu", torch.float32)
                if optimizer.rule(group).needs_count:
                    states[index] = {"step": count}
                elif count and storage.moments:
                    states[index] = {}
                else:
                    continue  # torch knows the first step by the lack of any state
                for form in storage.moments:
                    states[index][form.key] = as_part_of(read_moment(state, form, param), param, param.shape)
        groups.append({**{key: value for key, value in group.items() if key not in ours}, "params": list(indices)})
        first = indices.stop
    return {"state": states, "param_groups": groups}
