"""Makes sure that each forward pass of a streamed model starts and ends clean, whatever came before it."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.ops.tensors.sharding import is_sharded
from halfstep.torch_compat import after_backward, current_backward, never_compiled, tree_leaves


class PassGuard:
    """Hooks itself to the model. `units` are FSDP2's, the model among them."""

    def __init__(self, model: nn.Module, units: Sequence[Any]) -> None:
        self._units = units
        self._copied = torch.cuda.Event()
        self._has_run = False
        self._model: Any = model
        self._in_pass = False
        self._ending: object = None
        model.register_forward_pre_hook(self._begin_forward, prepend=True)
        for unit in units:
            unit.register_forward_pre_hook(self._note_copy)
        model.register_forward_hook(self._end_forward, always_call=True)

    @never_compiled
    def _begin_forward(self, *_: Any) -> None:
        if current_backward() is None:
            if self._in_pass and not self._recover():
                raise RuntimeError(
                    "The last pass failed, and this version of FSDP2 cannot go on after that. "
                    "Start again from a checkpoint, or upgrade torch."
                )
            self._in_pass = True
        if not self._has_run and torch.is_inference_mode_enabled():
            # FSDP2 makes its tensors at the first pass, and cannot use any that were made in inference mode.
            with torch.inference_mode(False):
                for unit in self._units:
                    unit.unshard()
                    unit.reshard()
        self._has_run = True

    @never_compiled
    def _note_copy(self, *_: Any) -> None:
        self._copied.record()

    @never_compiled
    def _end_forward(self, model: nn.Module, _: Any, output: Any) -> None:
        """Waits for the last layer's copy. The host may change the weights next, as for the moving average."""
        self._copied.synchronize()
        if current_backward() is None:
            if output is None and sys.exc_info()[0] is not None and not self._recover():
                for unit in self._units:
                    unit.reshard()
            self._in_pass = False
        before_backward_of(output, self._begin_backward)

    def _begin_backward(self) -> None:
        def end() -> None:
            self._in_pass = False

        self._in_pass = True
        # Autograd drops the callbacks of a pass that fails.
        self._ending = weakref.ref(end, lambda _: self._in_pass and self._recover())
        after_backward(end)

    def _recover(self) -> bool:
        """Drops what a failed pass has left on the GPU. Returns False if this version of FSDP2 cannot.

        Until then the model shows those copies as its parameters, and the next pass would use them and their gradients.
        """
        if not hasattr(self._model, "reset_iter_state"):
            return False
        for param in self._model.parameters():
            if not is_sharded(param):
                param.grad = None
        torch.cuda.synchronize()
        self._model.reset_iter_state()
        self._in_pass = False
        return True


def before_backward_of(output: Any, action: Callable[[], None]) -> None:
    """Calls `action` when backward first reaches any tensor of a module's output."""
    tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.requires_grad]
    if tensors:
        torch.autograd.graph.register_multi_grad_hook(tensors, never_compiled(lambda _: action()), mode="any")
