"""Tells quickly whether some tensors are still of the kind that a table was made for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from halfstep.torch_compat import tensor_guard


class Fingerprint:
    """The type, dtype, device, shape and strides of each tensor. It holds neither them nor their addresses."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._count = len(tensors)
        #: Takes as many tensors as it was made from. With torch's guard, a loop over it can stay in C.
        self.check: Callable[..., bool] = tensor_guard(tensors) or _comparison(list(map(_traits, tensors)))

    def matches(self, tensors: Sequence[Any]) -> bool:
        return len(tensors) == self._count and self.check(*tensors)


def _comparison(traits: list[object]) -> Callable[..., bool]:
    return lambda *tensors: list(map(_traits, tensors)) == traits


def _traits(tensor: Any) -> object:
    if not isinstance(tensor, Tensor) or tensor.is_sparse or tensor.is_sparse_csr:
        return None
    return type(tensor), tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.is_neg()
