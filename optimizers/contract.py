"""What every optimizer must do, as checks that any project can run on its own."""

from __future__ import annotations

import copy
import functools
import io
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from halfstep.optimizers.base import FusedOptimizer
from halfstep.optimizers.common.parameters import parameters_of
from halfstep.optimizers.registration import build_optimizer

# Between them, every format of weights and of moments, and both kinds of rounding.
FORMATS: tuple[tuple[torch.dtype, dict[str, str]], ...] = (
    (torch.float32, {"moments": "fp32", "weights": "native"}),
    (torch.bfloat16, {"moments": "fp16", "weights": "split16"}),
    (torch.bfloat16, {"moments": "int8", "weights": "split8"}),
    (torch.bfloat16, {"moments": "bf16", "weights": "kahan"}),
    (torch.float16, {"moments": "fp32", "weights": "master", "rounding": "nearest"}),
    (torch.bfloat16, {"moments": "int4", "weights": "split4"}),
)
# The mean error that a format may leave, as a share of the mean update.
_TOLERANCES = {
    "fp32": 1e-4,
    "fp16": 1e-3,
    "bf16": 1e-2,
    "int8": 3e-2,
    "int4": 0.4,
    "split8": 1e-3,
    "split4": 1e-2,
    "kahan": 1e-3,
}
# Large enough for scaled moments, with rows that end in a short block; then small, empty and 0-dim tensors.
_SHAPES = ((24, 200), (3, 5), (0, 4), (131,), ())


def check_optimizer(make: str | Callable[..., Optimizer], device: torch.device | str = "cpu", **options: Any) -> None:
    """Raises AssertionError unless the optimizer keeps the contract.

    `make` is a registered name, or is called as `make(params, lr=..., **options)`. A `FusedOptimizer` is checked in
    every storage format that `options` leave open; pass `backend="fused"` to be sure that its kernels ran.
    """
    build = functools.partial(build_optimizer, make) if isinstance(make, str) else make
    trials = [_Trial(build, torch.device(device), torch.float32, {"lr": 0.05, **options})]
    checks = [_descends, _leaves_gradients_alone, _ignores_strides, _resumes_exactly, _copies_are_independent]
    if isinstance(trials[0].start(), FusedOptimizer):
        only_bf16 = str(options.get("weights")).startswith("split")
        trials = [
            _Trial(build, torch.device(device), dtype, {"lr": 0.05, **formats, **options})
            for dtype, formats in FORMATS
            if dtype == torch.bfloat16 or not only_bf16
        ]
        checks += [_matches_float64, _skips_overflows, _follows_edits]
    for trial in trials:
        for check in checks:
            try:
                check(trial)
            except AssertionError as error:
                name = check.__name__.strip("_").replace("_", " ")
                raise AssertionError(f"Failed '{name}' on {trial.dtype} with {trial.options}: {error}") from None


@dataclass(frozen=True)
class _Trial:
    build: Callable[..., Any]
    device: torch.device
    dtype: torch.dtype
    options: dict[str, Any]

    def values(self, seed: int) -> list[Tensor]:
        generator = torch.Generator().manual_seed(seed)
        return [torch.randn(shape, generator=generator).to(self.device, self.dtype) for shape in _SHAPES]

    def start(self, values: Sequence[Tensor] | None = None, **options: Any) -> Any:
        params = [value.detach().requires_grad_() for value in values or self.values(0)]
        return self.build(params, **{**self.options, **options})

    def run(self, optimizer: Optimizer, steps: Sequence[int], **arguments: Any) -> None:
        for step in steps:
            _step(optimizer, self.values(step), **arguments)


def _step(optimizer: Optimizer, grads: Sequence[Tensor | None], **arguments: Any) -> None:
    for param, grad in zip(parameters_of(optimizer.param_groups), grads, strict=True):
        param.grad = None if grad is None else grad.to(param.dtype)
    optimizer.step(**arguments)


def _set_option(optimizer: Optimizer, name: str, value: Any) -> None:
    for group in optimizer.param_groups:
        group[name] = value


def _weights(optimizer: Optimizer) -> Tensor:
    read = optimizer.full_precision if isinstance(optimizer, FusedOptimizer) else torch.detach
    return torch.cat([read(param).cpu().double().flatten() for param in parameters_of(optimizer.param_groups)])


def _require(condition: Any, failure: str) -> None:
    if not condition:
        raise AssertionError(failure)


def _require_same_weights(first: Optimizer, second: Optimizer, tolerance: float = 0) -> None:
    error = (_weights(first) - _weights(second)).abs().max()
    _require(error <= tolerance, f"the weights differ by {error:.3g}")


def _descends(trial: _Trial) -> None:
    optimizer = trial.start()
    before = _weights(optimizer).norm()
    sign = -1 if optimizer.defaults.get("maximize") else 1
    for _ in range(3):
        _step(optimizer, [sign * param.detach() for param in parameters_of(optimizer.param_groups)])
    _require(_weights(optimizer).norm() < before, "three steps did not lower a quadratic loss")


def _leaves_gradients_alone(trial: _Trial) -> None:
    optimizer, grads = trial.start(), trial.values(1)
    _step(optimizer, grads)
    _require(all(map(torch.equal, grads, trial.values(1))), "the step changed a gradient")
    first = parameters_of(optimizer.param_groups)[0]
    before = first.detach().clone()
    _step(optimizer, [None, *grads[1:]])
    _require(torch.equal(first, before), "a parameter without a gradient moved")


def _ignores_strides(trial: _Trial) -> None:
    plain, strided = trial.start(), trial.start([w.t().contiguous().t() for w in trial.values(0)])
    for step in 1, 2:
        _step(plain, trial.values(step))
        _step(strided, [torch.stack([grad, -grad], dim=-1)[..., 0] for grad in trial.values(step)])
    _require_same_weights(plain, strided, 0 if isinstance(plain, FusedOptimizer) else 1e-5)


def _resumes_exactly(trial: _Trial) -> None:
    unbroken, file = trial.start(), io.BytesIO()
    trial.run(unbroken, (1, 2))
    torch.save(unbroken.state_dict(), file)
    resumed = trial.start([param.detach().clone() for param in parameters_of(unbroken.param_groups)])
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for optimizer in unbroken, resumed:
        trial.run(optimizer, (3, 4))
    _require_same_weights(unbroken, resumed)


def _copies_are_independent(trial: _Trial) -> None:
    original = trial.start()
    trial.run(original, (1,))
    duplicate, before = copy.deepcopy(original), _weights(original)
    trial.run(duplicate, (2, 3))
    _require(torch.equal(_weights(original), before), "stepping a copy moved the original's weights")
    trial.run(original, (2, 3))
    _require_same_weights(original, duplicate)


def _matches_float64(trial: _Trial) -> None:
    """The same rule in torch ops is the reference, with the unscaling and clipping done by hand."""
    optimizer = trial.start(max_grad_norm=20.0)
    exact = trial.start([weight.double() for weight in trial.values(0)], max_grad_norm=None, weights="native")
    _set_option(exact, "backend", "portable")
    start, products = _weights(exact), optimizer.defaults.get("matmul_dtype")
    if products == "auto":  # Muon's, which would hide every other error if they were in bf16
        _set_option(optimizer, "matmul_dtype", "fp32")
    for step, scale in enumerate((2.0, 16.0, 0.5, 4.0), start=1):
        grads = [grad.double() / scale for grad in trial.values(step)]
        norm = torch.cat([grad.flatten() for grad in grads]).norm()
        _step(exact, [grad / max(1, norm / 20) for grad in grads])
        trial.run(optimizer, (step,), scale=scale)
        measured = optimizer.last_step.grad_norm
        _require(abs(measured / norm - 1) < 1e-6, f"the gradient norm is {measured}, not {norm}")
    moved = float((_weights(exact) - start).abs().sum())
    error = (_weights(optimizer) - _weights(exact)).abs().sum() / moved
    tolerance = _TOLERANCES[trial.options["moments"]] + _TOLERANCES.get(trial.options["weights"], 0)
    tolerance += 0.03 * (products == "bf16")
    if trial.options["weights"] == "native":  # each step rounds the weight itself
        tolerance += torch.finfo(trial.dtype).eps * float(start.abs().sum()) / moved
    _require(error <= tolerance, f"the update is off by {error:.2e} of its size, and may be by {tolerance:.2e}")


def _skips_overflows(trial: _Trial) -> None:
    disturbed, undisturbed = trial.start(), trial.start()
    for step, poison in enumerate((math.inf, math.nan), start=1):
        grads = trial.values(step)
        grads[3][-1:] = poison
        _step(disturbed, grads, scale=2.0)
        _require(disturbed.last_step.skipped and disturbed.last_step.first_bad == 3, f"{poison} went unnoticed")
        for optimizer in disturbed, undisturbed:
            trial.run(optimizer, (step,), scale=2.0)
    _require_same_weights(disturbed, undisturbed)


def _follows_edits(trial: _Trial) -> None:
    optimizer = trial.start()
    trial.run(optimizer, (1,))
    for param in parameters_of(optimizer.param_groups):
        param.data.zero_()
    _set_option(optimizer, "lr", 0.0)
    trial.run(optimizer, (2,))
    _require(not _weights(optimizer).any(), "weights that were set to zero did not stay there at lr 0")
