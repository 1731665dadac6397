"""fp32 master weights, unscaling, clipping and skipping for any torch optimizer."""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from halfstep.ops.copy import TensorCopier
from halfstep.ops.measure import GradientMeter
from halfstep.ops.sharding import local_part
from halfstep.ops.verdict import StepResult
from halfstep.optimizers.footprint import state_bytes
from halfstep.optimizers.naming import describe_parameter
from halfstep.optimizers.parameters import parameters_of
from halfstep.registry import ConfigError
from halfstep.scalers.any_optimizer import average_moments, reset_moments, step_unless
from halfstep.scalers.master_copies import Master, current_value, make_masters

MASTER_KEY = "master_weight"
Group = dict[str, Any]


class MasterWeights(Optimizer):
    """Runs another optimizer on fp32 copies of the weights, and rounds the result into the model.

        optimizer = MasterWeights(torch.optim.SGD(model.parameters(), lr=0.1), max_grad_norm=1.0)
        optimizer = MasterWeights(model.parameters(), lambda groups: torch.optim.SGD(groups, lr=0.1), flat=True)

    `param_groups` lists the model's parameters with the inner optimizer's options, so attach schedulers here.
    `flat=True` joins the masters of each group into one tensor. That suits only element-wise rules, and a missing
    gradient then counts as zero for the moments, though its weight is left alone.
    """

    def __init__(
        self,
        params: Any,
        make_optimizer: Callable[[list[Group]], Optimizer] | None = None,
        flat: bool = False,
        max_grad_norm: float | None = None,
        backend: str = "auto",
    ) -> None:
        if max_grad_norm is not None and not 0 <= max_grad_norm <= math.inf:
            raise ConfigError(f"max_grad_norm must be None, 0 (both off) or positive, not {max_grad_norm!r}.")
        built = params if isinstance(params, Optimizer) else None
        if (built is None) == (make_optimizer is None):
            raise ConfigError("MasterWeights takes either an optimizer, or parameters and a function that builds one.")
        if built is not None and flat and built.state:
            raise ConfigError("This optimizer already has state for each tensor. Pass a function, or use flat=False.")
        self.flat = flat
        self.max_grad_norm = max_grad_norm or None
        self.last_step: StepResult | None = None
        self._backend_option = backend
        self._make_tools()
        self._masters: list[Master] = []
        self._inner_groups: list[Group] = []
        super().__init__(params if built is None else [dict(group) for group in built.param_groups], {})
        self.optimizer = make_optimizer(self._inner_groups) if make_optimizer else self._take_over(params)
        del self._inner_groups
        if [id(p) for p in parameters_of(self.optimizer.param_groups)] != [
            id(master.weight) for master in self._masters
        ]:
            raise ConfigError("make_optimizer must build its optimizer on exactly the groups it is given.")
        self.defaults = self.optimizer.defaults
        _copy_options(self.optimizer.param_groups, self.param_groups)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        try:
            self._check_group(group)
            masters = make_masters(group["params"], self.flat)
            inner = {**group, "params": [master.weight for master in masters]}
            if self.flat:
                inner.pop("param_names", None)
            if hasattr(self, "optimizer"):
                self.optimizer.add_param_group(inner)
            else:
                self._inner_groups.append(inner)
        except Exception:
            self.param_groups.pop()
            raise
        self._masters += masters

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None, scale: float | Tensor | None = None) -> Any:  # type: ignore[override]
        """One update. Any `scale` divides the gradients and checks them; the model's `.grad` is never changed."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        params = parameters_of(self.param_groups)
        self._check_gradients(params)
        checked = scale is not None or self.max_grad_norm is not None
        if checked:
            self.last_step = self._meter([param.grad for param in params], scale, self.max_grad_norm)
        else:
            self.last_step = StepResult.unmeasured(params[0].device)

        active = [master for master in self._masters if any(param.grad is not None for param in master.params)]
        self._follow_edits(active)
        self._fill_gradients(active, self.last_step.factor)
        _copy_options(self.param_groups, self.optimizer.param_groups)
        self._step_inner(active, self.last_step.skipped if checked else None)
        # Some optimizers keep running values in their groups.
        _copy_options(self.optimizer.param_groups, self.param_groups)

        moved = [(param, piece) for param, piece in _copies(active) if param.grad is not None]
        if moved:
            self._to_model([local_part(piece) for _, piece in moved], [local_part(p) for p, _ in moved])
            torch.autograd.graph.increment_version([param for param, _ in moved])
        self._mirror_state()
        return loss

    @torch.no_grad()
    def full_precision(self, param: Tensor) -> Tensor:
        """A copy of the weight in fp32, low bits included."""
        piece = self._piece_of(param)
        return param.detach().clone() if piece is param else current_value(param, piece)

    @torch.no_grad()
    def set_full_precision(self, param: Tensor, value: Tensor) -> None:
        if value.shape != param.shape:
            raise ValueError(f"Expected a value of shape {tuple(param.shape)}, not {tuple(value.shape)}.")
        param.copy_(self._piece_of(param).copy_(value))

    def bytes_per_param(self) -> float:
        """Of weights, gradients, masters and their gradients on this rank, and the inner state that exists so far."""
        params = [local_part(param) for param in parameters_of(self.param_groups)]
        masters = [(local_part(master.weight), master.is_copy) for master in self._masters]
        total = 2 * sum(param.nbytes for param in params) + sum((1 + copy) * t.nbytes for t, copy in masters)
        return (total + state_bytes(self.optimizer)) / max(sum(map(torch.numel, params)), 1)

    def reset_moments(self) -> None:
        """Forgets the inner optimizer's state. The masters stay."""
        reset_moments(self.optimizer)
        self._mirror_state()

    def average_params(self, group: dist.ProcessGroup | None = None) -> None:
        """Averages the inner optimizer's moments over ranks."""
        average_moments(self.optimizer, group)

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's state, with each master beside its moments."""
        _copy_options(self.param_groups, self.optimizer.param_groups)
        saved = self.optimizer.state_dict()
        state = dict(saved["state"])
        for key, master in zip(_keys(saved), self._masters, strict=True):
            if master.is_copy:
                state[key] = {**state.get(key, {}), MASTER_KEY: master.weight.detach()}
        return {**saved, "state": state}

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes the state of the inner optimizer alone; the masters then start from the weights."""
        keys = _keys(state_dict)
        if len(keys) != len(self._masters):
            raise ValueError(
                f"The state covers {len(keys)} tensors and this optimizer {len(self._masters)}. "
                "Were the parameters or `flat` different?"
            )
        state = {key: dict(entry) for key, entry in state_dict["state"].items()}
        weights = [state.get(key, {}).pop(MASTER_KEY, None) for key in keys]
        for key, weight, master in zip(keys, weights, self._masters, strict=True):
            if weight is not None and weight.shape != master.weight.shape:
                raise ValueError(
                    f"Saved master {key} has shape {tuple(weight.shape)}; expected {tuple(master.weight.shape)}."
                )
        # torch would share the tensors with their source.
        state = copy.deepcopy({key: entry for key, entry in state.items() if entry})
        self.optimizer.load_state_dict({**state_dict, "state": state})
        for weight, master in zip(weights, self._masters, strict=True):
            if master.is_copy:
                # NaN rounds to no weight, so the next step starts from whatever the model holds by then.
                master.weight.fill_(math.nan) if weight is None else master.weight.copy_(weight)
        _copy_options(self.optimizer.param_groups, self.param_groups)
        self._mirror_state()

    def __getstate__(self) -> dict[str, Any]:
        kept = ("flat", "max_grad_norm", "last_step", "optimizer", "_masters", "_backend_option")
        return {**super().__getstate__(), **{name: getattr(self, name) for name in kept}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._make_tools()
        for master in self._masters:
            master.reattach()
        self._mirror_state()

    def _make_tools(self) -> None:
        self._meter = GradientMeter(self._backend_option)
        self._to_masters, self._to_model = TensorCopier(self._backend_option), TensorCopier(self._backend_option)

    def _take_over(self, optimizer: Optimizer) -> Optimizer:
        """Points an optimizer that was built on the model at the masters, with any state it has."""
        for group, inner in zip(optimizer.param_groups, self._inner_groups, strict=True):
            group.clear()
            group.update(inner)
        for master in self._masters:
            param = master.params[0]
            if master.is_copy and param in optimizer.state:
                optimizer.state[master.weight] = {
                    name: value.float() if isinstance(value, Tensor) and value.dtype == param.dtype else value
                    for name, value in optimizer.state.pop(param).items()
                }
        return optimizer

    def _check_group(self, group: Group) -> None:
        seen: set[Tensor] = set()
        for index, param in enumerate(
            group["params"], start=len(parameters_of(self.param_groups)) - len(group["params"])
        ):
            if param in seen or not param.is_floating_point():
                problem = "is listed twice" if param in seen else f"is {param.dtype}, not real floating point"
                raise ConfigError(f"{describe_parameter(self.param_groups, index)} {problem}.")
            seen.add(param)

    def _check_gradients(self, params: list[Tensor]) -> None:
        for index, param in enumerate(params):
            if param.grad is not None and param.grad.layout != torch.strided:
                name = describe_parameter(self.param_groups, index)
                raise TypeError(f"{name} has a sparse gradient, which MasterWeights cannot take.")

    def _follow_edits(self, masters: list[Master]) -> None:
        for param, piece in _copies(masters):
            weight, master = local_part(param), local_part(piece)
            current_value(weight, master, out=master)

    def _fill_gradients(self, masters: list[Master], factor: Tensor) -> None:
        sources, destinations = [], []
        for master in masters:
            for param, piece in zip(master.params, master.gradient()[1], strict=True):
                if param.grad is None:
                    piece.zero_()
                else:
                    sources.append(local_part(param.grad))
                    destinations.append(local_part(piece))
        if sources:
            self._to_masters(sources, destinations, factor)

    def _step_inner(self, masters: list[Master], skipped: Tensor | None) -> None:
        # An fp32 parameter is its own master, so its gradient is put back afterwards.
        originals = [master.weight.grad for master in masters]
        try:
            for master in masters:
                master.weight.grad = master.gradient()[0]
            self.optimizer.step() if skipped is None else step_unless(self.optimizer, skipped)
        finally:
            for master, original in zip(masters, originals, strict=True):
                master.weight.grad = original

    def _mirror_state(self) -> None:
        """Shows the state under the model's parameters, where torch's distributed checkpoints look for it."""
        self.state = defaultdict(dict)
        for master in self._masters:
            entry = dict(self.optimizer.state.get(master.weight, {}))
            if master.is_copy:
                entry[MASTER_KEY] = master.weight.detach()
            self.state[master.params[0]] = entry

    def _piece_of(self, param: Tensor) -> Tensor:
        for master in self._masters:
            for candidate, piece in zip(master.params, master.pieces, strict=True):
                if candidate is param:
                    return piece
        raise ValueError("This tensor is not one of the optimizer's parameters.")


def _copies(masters: list[Master]) -> Iterator[tuple[Tensor, Tensor]]:
    return (pair for master in masters if master.is_copy for pair in zip(master.params, master.pieces, strict=True))


def _keys(state_dict: dict[str, Any]) -> list[Any]:
    return [key for group in state_dict["param_groups"] for key in group["params"]]


def _copy_options(sources: list[Group], destinations: list[Group]) -> None:
    for source, destination in zip(sources, destinations, strict=True):
        destination.update({key: value for key, value in source.items() if key not in ("params", "param_names")})
