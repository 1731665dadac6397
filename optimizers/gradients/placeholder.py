"""What stands in `.grad` while the optimizer holds the gradient, so that no other code takes it for missing."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor

from halfstep.errors import ConfigError
from halfstep.torch_compat import no_torch_function, tree_leaves, wrapper_tensor

_aten = torch.ops.aten
_ALIASES = (_aten.detach.default, _aten.alias.default, _aten.view.default)


class Placeholder(Tensor):
    """A tensor without storage. It can be zeroed and added to, and refuses all else.

    `edits` lists what was done to it and to its views: None for zeroing, and then each tensor that was added.
    """

    __torch_function__ = no_torch_function
    description: str
    edits: list[Tensor | None]

    def __new__(cls, like: Tensor, description: str, edits: list[Tensor | None]) -> Placeholder:
        placeholder = wrapper_tensor(cls, like)
        placeholder.description = description
        placeholder.edits = edits
        return placeholder

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        leaves = tree_leaves((args, kwargs))
        first, *others = (leaf for leaf in leaves if isinstance(leaf, cls))
        if function in _ALIASES and (function is not _aten.view.default or first.shape == tuple(args[1])):
            return cls(first, first.description, first.edits)
        if function is _aten.add_.Tensor and args[0] is first and not others:
            zeros = torch.empty_strided(first.shape, first.stride(), dtype=first.dtype, device=first.device).zero_()
            first.edits.append(zeros.add_(args[1], **(kwargs or {})))
            return first
        if function is _aten.zero_.default:
            first.edits[:] = [None]
            return first
        if function is _aten._foreach_zero_.default:
            for tensor in args[0]:
                tensor.zero_()
            return None
        return first.data_ptr()

    def data_ptr(self) -> NoReturn:
        raise ConfigError(
            f"{self.description} To clip, pass max_grad_norm to the optimizer, and to see norms, call its "
            "gradient_norms(). Use halfstep.build_scaler('dynamic') in place of torch's GradScaler, and FSDP2 in "
            "place of DDP or GradReducer. For anything else that reads or changes .grad, use gradients='native'."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Placeholder({self.description!r})"
