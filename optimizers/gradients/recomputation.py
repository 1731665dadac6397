"""Activation checkpointing runs part of the forward pass again, with whatever the weights are by then.

torch checks no version there. So until backward ends, each weight that it has updated is of a subclass that refuses
to be read by a recomputation.
"""

from __future__ import annotations

from typing import Any, NoReturn

from torch import Tensor

from halfstep.optimizers.state.store import StateStore
from halfstep.torch_compat import is_recomputing, on_reading_shard, tree_leaves


def unguard(params: list[Tensor]) -> None:
    """Gives each its own class back, and empties the list."""
    while params:
        param = params.pop()
        param.__class__ = type(param).__base__  # type: ignore[assignment]


def guarded_subclass(store: StateStore, kind: Any) -> type:
    def refuse(param: Any) -> NoReturn:
        raise RuntimeError(
            f"A checkpointed block reads the {store.describe(store.member(param).position)} after backward has "
            "updated it, and would recompute a wrong or second gradient. Use gradients='int8', or leave that block "
            "out of checkpointing. For a weight that checkpointed blocks share, pass use_reentrant=False."
        )

    def torch_function(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = args  # a recomputation ends by raising from its last operation, which has read its arguments
        try:
            result = kind.__torch_function__(function, (kind,), args, kwargs or {})
            return result
        finally:
            if is_recomputing() and any(isinstance(leaf, Tensor) for leaf in tree_leaves(result)):
                refuse(next(leaf for leaf in tree_leaves((args, kwargs)) if type(leaf) is cls))

    # FSDP2 computes with a gathered copy, and touches the parameter only to read its shard.
    shard = on_reading_shard(kind, lambda param: is_recomputing() and refuse(param))
    return type(kind)(
        kind.__name__, (kind,), {"__slots__": (), "__torch_function__": classmethod(torch_function), **shard}
    )
