"""A whole step over any mix of devices and backends, worked out once and then run many times."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from halfstep.ops.kernels.update import KernelUpdate
from halfstep.ops.portable.update import PortableUpdate
from halfstep.ops.rule import Hyper
from halfstep.ops.runtimes.base import Runtime
from halfstep.ops.step.measure import Gradients
from halfstep.ops.step.result import StepResult
from halfstep.ops.step.target import Target
from halfstep.ops.tensors.sharding import local_part


class StepPlan:
    """Valid while the targets' tensors stay where they are and the gradients keep their dtypes and strides."""

    def __init__(
        self, targets: Sequence[Target], runtimes: Sequence[Runtime | None], grads: Mapping[int, Tensor], count: int
    ) -> None:
        self._gradients = Gradients(grads, runtimes, count)
        self._unmeasured = StepResult.unmeasured(self._gradients.device)
        local_grads = {index: local_part(grad) for index, grad in grads.items()}
        shares: dict[Runtime | torch.device, list[Target]] = defaultdict(list)
        for target, runtime in zip(targets, runtimes, strict=True):
            shares[runtime or target.weight.device].append(target)
        self._updates = [
            KernelUpdate(self._gradients.lists[place], share, local_grads, count)
            if isinstance(place, Runtime)
            else PortableUpdate(place, share, count)
            for place, share in shares.items()
        ]

    def run(
        self,
        local_grads: Mapping[int, Tensor],
        hypers: Sequence[Hyper],
        scale: float | Tensor | None,
        max_norm: float | None,
    ) -> StepResult:
        gradients = self._gradients
        gradients.point_at(local_grads)
        verdict = gradients.measure(local_grads, scale, max_norm) if scale is not None or max_norm else None
        for update in self._updates:
            if gradients.shard_sum is not None and update.layer_sums is not None:
                update.layer_sums.zero_()  # the last step left the other updates' sums there
            update.begin(local_grads, hypers, verdict)
        layer_sums = [update.layer_sums for update in self._updates if update.layer_sums is not None]
        if gradients.shard_sum is not None and layer_sums:
            total = gradients.shard_sum(functools.reduce(torch.add, (sums.to(gradients.device) for sums in layer_sums)))
            for sums in layer_sums:
                sums.copy_(total)
        for update in self._updates:
            update.finish()
        return verdict or self._unmeasured
