"""Makes sure that each forward pass of a streamed model starts and ends clean, whatever came before it."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.ops.tensors.sharding import is_sharded
from halfstep.torch_compat import after_backward, current_backward, never_compiled, tree_leaves


class PassGuard:
    """Hooks itself to the model. `units` are FSDP2's, the model among them.

    A pass that fails leaves copies on the GPU as the model's parameters, with a part of their gradients. They are
    dropped before anyone can see them.
    """

    def __init__(self, model: Any, units: Sequence[Any]) -> None:
        self._model = model
        self._units = units
        self._copied = torch.cuda.Event()
        self._thread: threading.Thread | None = None  # that ran the last forward pass
        self._in_forward = False
        self._in_backward = False
        model.register_forward_pre_hook(self._begin_forward, prepend=True)
        for unit in units:
            unit.register_forward_pre_hook(self._note_copy)
        model.register_forward_hook(self._end_forward, always_call=True)
        model.register_load_state_dict_pre_hook(self._recover_from_backward)
        model.register_state_dict_pre_hook(self._recover_from_backward)
        model.named_parameters = self._named_parameters  # which `parameters()` and `zero_grad()` call

    @never_compiled
    def _begin_forward(self, *_: Any) -> None:
        if self._thread is None and torch.is_inference_mode_enabled():
            # FSDP2 makes its tensors at the first pass, and cannot use any that were made in inference mode.
            with torch.inference_mode(False):
                for unit in self._units:
                    unit.unshard()
                    unit.reshard()
        if current_backward() is not None:
            return
        if self._in_backward and not hasattr(self._model, "reset_iter_state"):
            raise RuntimeError(
                "The last backward pass failed, and this version of FSDP2 cannot go on after that. "
                "Start again from a checkpoint, or upgrade torch."
            )
        if self._in_backward or self._in_forward:  # Ctrl-C calls no hook
            self._recover()
        self._thread = threading.current_thread()
        self._in_forward = True

    @never_compiled
    def _note_copy(self, *_: Any) -> None:
        self._copied.record()

    @never_compiled
    def _end_forward(self, model: nn.Module, _: Any, output: Any) -> None:
        """Waits for the last layer's copy. The host may change the weights next, as for the moving average."""
        self._copied.synchronize()
        if self._in_forward and output is None and sys.exc_info()[0] is not None:
            self._recover()
        self._in_forward = False
        before_backward_of(output, self._begin_backward)

    def _begin_backward(self) -> None:
        self._in_backward = True
        after_backward(self._end_backward)

    def _end_backward(self) -> None:
        self._in_backward = False

    def _named_parameters(self, *arguments: Any, **keywords: Any) -> Any:
        self._recover_from_backward()
        return type(self._model).named_parameters(self._model, *arguments, **keywords)

    def _recover_from_backward(self, *_: Any) -> None:
        """The thread that called `backward()` goes on only once that pass is over, so an unfinished one has failed."""
        has_failed = self._in_backward and current_backward() is None and threading.current_thread() is self._thread
        if has_failed and hasattr(self._model, "reset_iter_state"):
            self._recover()

    def _recover(self) -> None:
        self._in_forward = False
        self._in_backward = False
        for param in self._model.parameters():
            if not is_sharded(param):
                param.grad = None
        torch.cuda.synchronize()
        if hasattr(self._model, "reset_iter_state"):
            self._model.reset_iter_state()
        else:
            for unit in self._units:
                unit.reshard()


def before_backward_of(output: Any, action: Callable[[], None]) -> None:
    """Calls `action` when backward first reaches any tensor of a module's output."""
    tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.requires_grad]
    if tensors:
        torch.autograd.graph.register_multi_grad_hook(tensors, never_compiled(lambda _: action()), mode="any")
