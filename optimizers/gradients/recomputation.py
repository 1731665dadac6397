"""Activation checkpointing runs part of the forward pass again, with whatever the weights are by then.

torch checks no version there. So until `step()`, each weight that backward has updated is of a class that refuses
to be read by a recomputation.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from halfstep.torch_compat import is_recomputing, tree_leaves, without_overrides


class UpdatedWeights:
    """Those of one step. `kind` is a `guarded_class`."""

    def __init__(self, kind: type[Parameter]) -> None:
        self._kind = kind
        self._params: list[Tensor] = []

    def guard(self, params: Iterable[Tensor]) -> None:
        for param in params:
            if type(param) is Parameter:
                self._params.append(param)
                param.__class__ = self._kind

    def unguard(self) -> None:
        for param in self._params:
            param.__class__ = Parameter
        self._params.clear()

    def __del__(self) -> None:
        if self._params:
            self.unguard()


def guarded_class(describe: Callable[[Tensor], str]) -> type[Parameter]:
    """`describe` names a parameter."""

    class UpdatedParameter(Parameter):
        @classmethod
        def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = args  # a recomputation ends by raising from its last operation, which has read its arguments
            try:
                return (result := without_overrides(function, args, kwargs or {}))
            finally:
                if is_recomputing() and any(isinstance(leaf, Tensor) for leaf in tree_leaves(result)):
                    param = next(leaf for leaf in tree_leaves((args, kwargs)) if type(leaf) is cls)
                    raise RuntimeError(
                        f"A checkpointed block reads the {describe(param)} after backward has updated it, and would "
                        "recompute a wrong or second gradient. Use gradients='int8', or leave that block out of "
                        "checkpointing. For a weight that checkpointed blocks share, pass use_reentrant=False."
                    )

        def __deepcopy__(self, memo: dict[int, Any]) -> Any:
            copy = super().__deepcopy__(memo)
            copy.__class__ = Parameter
            return copy

    return UpdatedParameter
