"""A hook runs on the CUDA stream of its own node, so one step's work may come on several."""

from __future__ import annotations

from typing import Any

import torch

from halfstep.ops.tensors.sharding import is_sharded, local_part


class Streams:
    """Puts all of one optimizer's work on a GPU in one order, because its buckets and tables are shared."""

    def __init__(self) -> None:
        self.last: dict[torch.device, Any] = {}
        self._captured = False

    def begin(self, captured: bool) -> None:
        """A graph may not wait for work outside it, and need not: capturing begins by waiting for everything."""
        if captured or self._captured:
            self.last.clear()
        self._captured = captured

    def follow(self, device: torch.device) -> None:
        """Makes the current stream wait for the one that was used before it."""
        stream = torch.cuda.current_stream(device)
        last = self.last.get(device, stream)
        if last.cuda_stream != stream.cuda_stream:
            stream.wait_stream(last)
        self.last[device] = stream

    def follow_all(self) -> None:
        for device in list(self.last):
            self.follow(device)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def wait_for_offloaded_gradient(param: Any) -> None:
    """With FSDP2's CPU offload, some versions of torch run the hooks while the gradient is still being copied."""
    if is_sharded(param) and local_part(param).is_cpu and param.device_mesh.device_type == "cuda":
        torch.cuda.current_stream().synchronize()
