"""Keeps the tensors of a saved state on the host."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

from torch import Tensor

from halfstep.ops.tensors.sharding import as_part_of, local_part
from halfstep.torch_compat import flattens_as_dict


@flattens_as_dict
class HostDict(dict[str, Any]):
    """A dict that moves the tensors that it is made from to the host. Its pickles and copies are ordinary dicts.

    Accelerate moves a whole state dict to the GPU, rebuilding each dict as its own type. Of these dicts, only one at a
    time is then on the GPU.
    """

    def __init__(self, items: Any = (), /) -> None:
        super().__init__({key: on_host(value) for key, value in dict(items).items()})

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self.items())  # `torch.load` does not accept a call of `dict`


def on_host(value: Any) -> Any:
    """A tensor or DTensor with its data on the host. Any other value is returned as it is."""
    if not isinstance(value, Tensor) or local_part(value).is_cpu:
        return value
    return as_part_of(local_part(value).cpu(), value, value.shape)
