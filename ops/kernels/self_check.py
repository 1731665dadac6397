"""Before a kernel first touches a user's tensors, it must agree with the portable backend on scratch ones."""

from __future__ import annotations

import dataclasses
import math

import torch
from torch import Tensor

from halfstep.ops.errors import KernelError
from halfstep.ops.formats.storage import Storage
from halfstep.ops.kernels import abi
from halfstep.ops.kernels.lists import TensorList
from halfstep.ops.kernels.update import KernelUpdate
from halfstep.ops.portable.update import PortableUpdate
from halfstep.ops.rule import Hyper
from halfstep.ops.runtimes.base import Runtime
from halfstep.ops.step.result import decide
from halfstep.ops.step.target import Target, Variant

_CPU = torch.device("cpu")
# Whole blocks, and rows that end in a short block and start at odd addresses.
_SHAPES = ((3, 768), (5, 131))
_CHECK = "Run halfstep-check, and report what it prints."


def check_lists(runtime: Runtime) -> None:
    expected = [_wave((9001,), phase).to(dtype) for phase, dtype in enumerate(abi.DTYPE_CODES)]
    sources = [tensor.to(runtime.device) for tensor in expected]
    copies = [torch.zeros_like(tensor) for tensor in (*sources[1:], sources[0])]
    tensors = TensorList(runtime, dict(enumerate(sources)), len(sources), copies)
    tensors.point_at([*sources, *copies])
    found_inf = torch.zeros((), dtype=torch.float32, device=runtime.device)
    tensors.copy(0.5, found_inf)
    for copy, source in zip(copies, expected, strict=True):
        _compare(runtime, "copy", copy, (source.float() * 0.5).to(copy.dtype), 0)
    result = tensors.decide(4.0, 1.0)
    reference = decide(torch.stack([tensor.double().square().sum() for tensor in expected]), 4.0, 1.0)
    _compare(runtime, "norm", result.factor, reference.factor, 1e-5 * reference.factor)
    sources[1][-1:] = math.inf
    flags = torch.stack([found_inf.bool(), result.skipped, tensors.decide(4.0, 1.0).skipped])
    _compare(runtime, "overflow flags", flags, torch.tensor([False, False, True], device=_CPU), 0)


def check_update(runtime: Runtime, variant: Variant, hyper: Hyper) -> None:
    hypers = [Hyper(**{**vars(hyper), "lr": 0.25})]
    storage, count = variant.storage, len(_SHAPES)
    expected = [_scratch_target(index, variant) for index in range(count)]
    actual = [_moved(target, runtime.device) for target in expected]
    starts = [_weight_of(target) for target in expected]
    grads = {index: _wave(shape, 1).to(variant.grad_dtype) for index, shape in enumerate(_SHAPES)}
    device_grads = {index: grad.to(runtime.device) for index, grad in grads.items()}
    verdict = decide(torch.ones(1, dtype=torch.float64, device=_CPU), 2.0, 0)

    gradients = TensorList(runtime, device_grads, count)
    gradients.point_at(list(device_grads.values()))
    for update in KernelUpdate(gradients, actual, device_grads, count), PortableUpdate(_CPU, expected, count):
        update.begin(grads, hypers, verdict)
        update.finish()

    for ours, theirs, start in zip((_moved(target, _CPU) for target in actual), expected, starts, strict=True):
        _compare(runtime, "step count", ours.state["step"], theirs.state["step"], 0)
        weight = _weight_of(theirs)
        bound = _weight_resolution(storage) * weight.abs() + 1e-4 * (weight - start).abs().max() + 1e-7
        _compare(runtime, "weights", _weight_of(ours), weight, bound)
        for form in storage.moments:
            got, moment = (form.decode(t.state[form.key], t.local(form.scale_key)) for t in (ours, theirs))
            resolution = torch.finfo(form.dtype).eps if form.dtype.is_floating_point else 2**-7
            _compare(runtime, form.key, got, moment, (3 * resolution + 1e-5) * moment.abs().max())


def _scratch_target(index: int, variant: Variant) -> Target:
    """A parameter in the middle of training."""
    shape, storage = _SHAPES[index], variant.storage
    weight, extra = storage.weight.encode(_wave(shape, 0))
    state = {"step": torch.tensor(6, device=_CPU), storage.weight.key: extra}
    for phase, form in enumerate(storage.moments, start=2):
        value = 0.1 * _wave(shape, phase)
        state[form.key], state[form.scale_key] = form.encode(value * value + 1e-3 if form.squared else value)
    state = {key: tensor.contiguous() for key, tensor in state.items() if tensor is not None}
    return Target(index, 0, weight, state, variant, noise_seed=index)


def _moved(target: Target, device: torch.device) -> Target:
    state = {key: tensor.to(device, copy=True) for key, tensor in target.state.items()}
    return dataclasses.replace(target, param=target.param.to(device, copy=True), state=state)


def _weight_of(target: Target) -> Tensor:
    form = target.variant.storage.weight
    return form.decode(target.param, target.local(form.key)).clone()


def _weight_resolution(storage: Storage) -> float:
    own = torch.finfo(storage.weight.dtype).eps
    return 2 * own * (2**-7 if storage.weight.key else 1)


def _wave(shape: tuple[int, ...], phase: int) -> Tensor:
    """Varied values that leave torch's random generators alone."""
    return torch.arange(math.prod(shape), dtype=torch.float32, device=_CPU).mul(0.37 + phase).add(1).sin().view(shape)


def _compare(runtime: Runtime, what: str, actual: Tensor, expected: Tensor, bound: float | Tensor) -> None:
    error = (actual.cpu().double() - expected.double()).abs()
    if not (error <= bound).all():
        raise KernelError(
            f"A {runtime.name} kernel failed its self-check on {runtime.kind}: its {what} differed from the portable "
            f"backend's by {error.max():.3g}. {_CHECK}"
        )
