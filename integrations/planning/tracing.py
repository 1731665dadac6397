"""Runs forward and backward on fake tensors, and records the memory that they hold from gradient to gradient."""

from __future__ import annotations

import copy
import itertools
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from halfstep import torch_compat
from halfstep.errors import ConfigError

Loss = Callable[[Any], Tensor]


class RealParameterError(ConfigError):
    """Unlike a model's own failures, it is no reason to plan without activations."""


class Stretch(NamedTuple):
    """The time until the next parameter's gradient is complete."""

    activations: int  # at the peak, as are the next two
    logits: int
    gradients_at_peak: int  # without those of earlier stretches
    last: int  # what of all three is left at the end, with the gradient
    gradient: int


def empty_copy(model: nn.Module, device: torch.device | str) -> nn.Module:
    """Tied weights stay tied. On the meta device, or under a fake mode, it allocates nothing."""
    replacements: dict[int, Any] = {}
    attributes = (value for module in model.modules() for value in vars(module).values() if torch.is_tensor(value))
    for tensor in itertools.chain(model.parameters(), model.buffers(), attributes):
        empty = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
        is_parameter = isinstance(tensor, nn.Parameter)
        replacements[id(tensor)] = nn.Parameter(empty, tensor.requires_grad) if is_parameter else empty
    return copy.deepcopy(model, replacements)


def without_activations(model: nn.Module) -> list[Stretch]:
    """Gradients usually arrive from the last parameter to the first. A tied weight's is the sum of two others."""
    uses = Counter(param for _, param in model.named_parameters(remove_duplicate=False) if param.requires_grad)
    early = sum(param.nbytes for param, count in uses.items() if count > 1)
    return [
        Stretch(0, 0, early + param.nbytes * min(count, 2), early + param.nbytes, param.nbytes)
        for param, count in reversed(uses.items())
    ]


def trace(model: nn.Module, loss: Loss, device: torch.device) -> list[Stretch]:
    """Raises whatever the model raises, as it does if its shapes or branches depend on the values of tensors."""
    with torch_compat.fake_tensor_mode(), torch.enable_grad():
        fake = empty_copy(model, device)
        with _Recorder(fake, device) as recorder:
            loss(fake).backward()
    return recorder.stretches


class _Recorder(torch_compat.TorchDispatchMode):
    """Counts each result's storage until it is freed. It knows logits and the output layer's gradient by shape."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self.stretches: list[Stretch] = []
        self._known = {tensor.untyped_storage() for tensor in (*model.parameters(), *model.buffers())}
        self._counted: set[int] = set()
        self._live = Counter[str]()
        self._peak = Counter[str]()
        head = getattr(model, "get_output_embeddings", lambda: None)()
        self._head = head.weight.shape if isinstance(head, nn.Linear) else None
        for param in model.parameters():
            if param.requires_grad:
                param.register_post_accumulate_grad_hook(self._take_gradient)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(type(each) in (Tensor, nn.Parameter) and each.requires_grad for each in args):
            raise RealParameterError(
                "The loss uses a trainable tensor that is not part of the model it is given, and would leave a fake "
                "gradient in it. Use only its argument, as in `lambda model: model(inputs).loss`."
            )
        # The inputs of a model on the meta device are often there too, but its fake copy is not.
        args = [self._placed(each) if type(each) is Tensor and each.is_meta else each for each in args]
        if kwargs and kwargs.get("device") == torch.device("meta"):
            kwargs = {**kwargs, "device": self._device}
        result = func(*args, **kwargs or {})
        if not func.is_view:
            for each in result if isinstance(result, (tuple, list)) else [result]:
                if torch.is_tensor(each):
                    self._count(each)
            self._note_peak(_workspace(func, args))
        return result

    def _placed(self, tensor: Tensor) -> Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=self._device)

    def _count(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if storage in self._known or id(storage) in self._counted:
            return
        kind = "activations"
        if self._head is not None and tensor.dim() > 1 and tensor.shape[-1] == self._head[0] != self._head[1]:
            kind = "logits"
        elif tensor.shape == self._head:
            kind = "gradients"
        self._counted.add(id(storage))
        self._live[kind] += storage.nbytes()
        weakref.finalize(storage, self._forget, id(storage), kind, storage.nbytes())

    def _forget(self, key: int, kind: str, size: int) -> None:
        self._counted.remove(key)
        self._live[kind] -= size

    def _note_peak(self, workspace: int) -> None:
        if self._live.total() + workspace > self._peak.total():
            self._peak = self._live + Counter(activations=workspace)

    def _take_gradient(self, param: Tensor) -> None:
        self._note_peak(0)
        logits = self._peak["logits"]
        gradients = self._peak["gradients"]
        if not logits:  # away from the loss, the peak comes as this gradient is made
            gradients = max(gradients, param.nbytes)
        activations = self._peak.total() - logits - gradients
        self.stretches.append(Stretch(activations, logits, gradients, self._live.total(), param.nbytes))
        self._peak = Counter()
        param.grad = None


def _workspace(operator: Any, arguments: Any) -> int:
    """Fake tensors cannot show that cuDNN and oneDNN copy a convolution's operands into a layout of their own."""
    if operator.overloadpacket not in (torch.ops.aten.convolution, torch.ops.aten.convolution_backward):
        return 0
    return sum(operand.nbytes for operand in arguments if isinstance(operand, Tensor))
