"""A hook runs on the CUDA stream of its own node, so one step's work may come on several."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from halfstep.ops.tensors.sharding import is_sharded, local_part
from halfstep.torch_compat import current_stream_handle


class Streams:
    """Puts all of one optimizer's work on a GPU in one order, because its buckets and tables are shared."""

    def __init__(self) -> None:
        self.used: list[Any] = []  # every stream that has had such work, and the default one
        self._last: dict[torch.device, Any] = {}
        self._captured = False

    def begin(self, captured: bool, device: torch.device) -> None:
        """A graph may not wait for work outside it, and need not: capturing begins by waiting for everything."""
        if captured or self._captured:
            self._last.clear()
        self._captured = captured
        if device.type == "cuda":
            self.follow(device)

    def follow(self, device: torch.device) -> None:
        """Makes the current stream wait for the one that was used before it."""
        last = self._last.get(device)
        if last is None or last.cuda_stream != current_stream_handle(device):
            stream = self._last[device] = torch.cuda.current_stream(device)
            if last is not None:
                stream.wait_stream(last)
            self.used += {stream, torch.cuda.default_stream(device)}.difference(self.used)

    def follow_all(self) -> None:
        for device in self._last:
            self.follow(device)

    def record(self, values: Iterable[Any]) -> None:
        """Keeps the allocator from reusing the tensors among these while any of the streams may be at them."""
        for tensor in map(local_part, values if self.used else ()):
            for stream in self.used:
                if getattr(tensor, "device", None) == stream.device:
                    tensor.record_stream(stream)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def is_offloaded(param: Any) -> bool:
    """Whether FSDP2 keeps it on the host. Some versions of torch then run hooks while the gradient is being copied."""
    return is_sharded(param) and local_part(param).is_cpu and param.device_mesh.device_type == "cuda"
