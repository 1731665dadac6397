"""fp32 master weights, unscaling, clipping and skipping for any torch optimizer."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from halfstep.errors import ConfigError
from halfstep.ops.copy import TensorCopier
from halfstep.ops.meter import GradientMeter
from halfstep.ops.step.ranks import NormRanks
from halfstep.ops.step.result import StepResult, scalar_on
from halfstep.ops.tensors.sharding import local_part, placed_like
from halfstep.optimizers.common.any_optimizer import average_moments, reset_moments, step_unless
from halfstep.optimizers.common.callers import combined_scale, is_called_by_zero, must_unscale, refuse_flat_shards
from halfstep.optimizers.common.naming import describe_parameter, parameter_names
from halfstep.optimizers.common.options import Group, parse_option
from halfstep.optimizers.common.parameters import check_new_parameters, check_parameters, full_dtype, parameters_of
from halfstep.optimizers.common.skips import SkipCounter
from halfstep.optimizers.master_weights.copies import (
    NARROW,
    Master,
    copied_pieces,
    current_value,
    follow_edits,
    make_masters,
    updated_masters,
)
from halfstep.optimizers.master_weights.group_options import OptionMirror
from halfstep.optimizers.master_weights.saved import load_into, state_dict_of
from halfstep.optimizers.master_weights.state_view import EntryView, StateView
from halfstep.optimizers.state.entry import state_bytes
from halfstep.optimizers.state.loading import load_hooks
from halfstep.optimizers.state.replicas import broadcast_low_bits
from halfstep.torch_compat import never_compiled, optimizer_hooks

_WIDE = (torch.float32, torch.float64)


class MasterWeights(Optimizer):
    """Runs another optimizer on fp32 copies of the weights, and rounds the result into the model.

        optimizer = MasterWeights(torch.optim.SGD(model.parameters(), lr=0.1), max_grad_norm=1.0)
        optimizer = MasterWeights(model.parameters(), lambda groups: torch.optim.SGD(groups, lr=0.1), flat=True)

    `param_groups` lists the model's parameters with the inner optimizer's options. Call `step()` and
    `zero_grad()` on this object; a scheduler may be attached to either.

    `flat=True` joins the masters of each group into one tensor. That suits only element-wise rules, and a missing
    gradient then counts as zero for the moments, though its weight is left alone.
    """

    _has_stepped: bool
    _norm_ranks = NormRanks()  # on the class, because pickles of release 0.1 lack it

    def __init__(
        self,
        params: Any,
        make_optimizer: Callable[[list[Group]], Optimizer] | None = None,
        flat: bool = False,
        max_grad_norm: float | None = None,
        backend: str = "auto",
    ) -> None:
        if is_called_by_zero():
            raise ConfigError(
                "ZeroRedundancyOptimizer would load checkpoints past MasterWeights, and show it one share of the "
                "gradients. Give it a halfstep optimizer, or use FSDP2."
            )
        built = params if isinstance(params, Optimizer) else None
        if (built is None) == (make_optimizer is None):
            raise ConfigError("MasterWeights takes either an optimizer, or parameters and a function that builds one.")
        if built is not None and flat and built.state:
            raise ConfigError("This optimizer already has state for each tensor. Pass a function, or use flat=False.")
        self.flat = flat
        self.max_grad_norm = parse_option("max_grad_norm", max_grad_norm) or None
        self._backend_option = backend
        self._make_tools()
        self._masters: list[Master] = []
        self._master_of: dict[Tensor, Master] = {}
        self._inner_groups: list[Group] = []
        super().__init__(params if built is None else [dict(group) for group in built.param_groups], {})
        self.optimizer = make_optimizer(self._inner_groups) if make_optimizer else self._take_over(params)
        del self._inner_groups
        if [id(p) for p in parameters_of(self.optimizer.param_groups)] != [
            id(master.weight) for master in self._masters
        ]:
            raise ConfigError("make_optimizer must build its optimizer on exactly the groups it is given.")
        self.defaults = self.optimizer.defaults
        self._sync_options()
        self.last_step = StepResult.unmeasured(self._device)

    @property  # type: ignore[override]
    def state(self) -> StateView:
        """The inner optimizer's state under the model's parameters. Editing it edits that."""
        return StateView(self.optimizer, self._master_of)

    @state.setter
    def state(self, entries: Mapping[Any, Any]) -> None:
        if "optimizer" not in vars(self):  # torch's constructor
            return
        entries = {key: dict(entry) if isinstance(entry, EntryView) else entry for key, entry in entries.items()}
        self.optimizer.state = defaultdict(dict)
        self.state.clear()
        self.state.update(entries)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        try:
            check_new_parameters(self.param_groups, len(parameters_of(self.param_groups[:-1])))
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
        self._set_masters([*self._masters, *masters])
        if hasattr(self, "optimizer"):
            self._sync_options()

    @never_compiled
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None, scale: float | Tensor | None = None) -> Any:  # type: ignore[override]
        """One update. Any `scale` divides the gradients and checks them; the model's `.grad` is never changed."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._follow_groups()
        self._check_step()
        if not self._has_stepped:
            broadcast_low_bits(parameters_of(self.param_groups))
            self._has_stepped = True
        scale = combined_scale(self, scale)
        checked = scale is not None or bool(self.max_grad_norm)
        if checked:
            refuse_flat_shards(self.param_groups)
        result = self._measure(scale) if checked else StepResult.unmeasured(self._device)
        self.last_step = replace(result, names=parameter_names(self.param_groups)) if checked else result

        active = [master for master in self._masters if any(param.grad is not None for param in master.params)]
        self._follow_edits(active)
        self._fill_gradients(active, result.factor)
        self._sync_options()
        if self._step_inner(active, result.skipped if checked else None):
            self._sync_options()  # some optimizers keep running values in their groups
            self._write_weights(active)
            self._list_masters()
        if checked and scale is None:
            self._skips.observe(self.last_step)
        return loss

    def sum_norm_over(self, ranks: dist.ProcessGroup | None, groups: Iterable[int] | None = None) -> None:
        """Says that these ranks hold different parameters. See `FusedOptimizer.sum_norm_over`."""
        self._norm_ranks = self._norm_ranks.including(ranks, groups, len(self.param_groups))

    @torch.no_grad()
    def full_precision(self, param: Tensor) -> Tensor:
        """A copy of the weight in fp32, low bits included."""
        piece = self._piece_of(param)
        if piece is param:
            return param.detach().to(full_dtype(param), copy=True)
        self._master_of[param].take_low_bits(param)
        return current_value(param, piece)

    @torch.no_grad()
    def set_full_precision(self, param: Tensor, value: Tensor) -> None:
        if value.shape != param.shape:
            raise ValueError(f"Expected a value of shape {tuple(param.shape)}, not {tuple(value.shape)}.")
        piece = self._piece_of(param)
        param.copy_(piece.copy_(placed_like(value, param)))
        if piece is not param:
            self._master_of[param].hold_low_bits(param)

    def bytes_per_param(self) -> float:
        """Of weights, gradients, masters and their gradients on this rank, and the inner state that exists so far."""
        self._follow_groups()
        counted = [master for master in self._masters if master.weight.dtype in _WIDE and not master.lazy]
        params = [local_part(param) for master in counted for param in master.params]
        masters = [(local_part(master.weight), master.is_copy) for master in counted]
        total = 2 * sum(param.nbytes for param in params) + sum((1 + copy) * t.nbytes for t, copy in masters)
        return (total + state_bytes(self.optimizer)) / max(sum(map(torch.numel, params)), 1)

    def reset_moments(self) -> None:
        """Forgets the inner optimizer's state. The masters stay."""
        reset_moments(self.optimizer)

    def average_params(self, group: dist.ProcessGroup | None = None) -> None:
        """Averages the inner optimizer's moments over ranks."""
        average_moments(self.optimizer, group)

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's state, with each master beside its moments."""
        for pre_hook in optimizer_hooks(self, "state_dict", "pre"):
            pre_hook(self)
        self._follow_groups()
        self._sync_options()
        for param, _ in copied_pieces(self._masters):
            self._master_of[param].take_low_bits(param)
        saved = state_dict_of(self)
        for post_hook in optimizer_hooks(self, "state_dict", "post"):
            saved = post_hook(self, saved) or saved
        return saved

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes the state of the inner optimizer alone; the weights then keep their low bits."""
        with load_hooks(self, state_dict) as state_dict:
            self._follow_groups()
            load_into(self, state_dict)
            self._options = OptionMirror()
            self._sync_options()
            self._list_masters()

    def __getstate__(self) -> dict[str, Any]:
        self._sync_options()
        for param, _ in copied_pieces(self._masters):
            self._master_of[param].take_low_bits(param)
        kept = ("flat", "max_grad_norm", "last_step", "optimizer", "_masters", "_backend_option", "_norm_ranks")
        return {name: getattr(self, name) for name in ("defaults", "param_groups", *kept)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: value for name, value in state.items() if name != "state"})
        self._make_tools()
        for master in self._masters:
            master.reattach()
        self._sync_options()
        self._set_masters(self._masters)
        for param, _ in copied_pieces(self._masters):
            self._master_of[param].hold_low_bits(param)
        if state.get("state"):  # halfstep 0.1 pickled a mirror of the inner state
            self._list_masters()

    @property
    def _step_supports_amp_scaling(self) -> bool:
        return must_unscale(self.param_groups, self.max_grad_norm)

    @property
    def _device(self) -> torch.device:
        return self._masters[0].weight.device if self._masters else torch.device("cpu")

    def _sync_options(self) -> None:
        self._options.sync(self.param_groups, self.optimizer.param_groups)

    def _make_tools(self) -> None:
        self._options = OptionMirror()
        self._members: list[list[Tensor]] = []
        self._skips = SkipCounter()
        self._has_stepped = False
        self._template: list[Any] = []
        self._meter = GradientMeter(self._backend_option)
        self._to_masters, self._to_model = TensorCopier(self._backend_option), TensorCopier(self._backend_option)

    def _take_over(self, optimizer: Optimizer) -> Optimizer:
        """Points an optimizer that was built on the model at the masters, with any state it has."""
        for group, inner in zip(optimizer.param_groups, self._inner_groups, strict=True):
            group.clear()
            group.update(inner)
        StateView(optimizer, self._master_of).hand_to_masters(self._masters)
        return optimizer

    def _set_masters(self, masters: list[Master]) -> None:
        self._masters = masters
        self._master_of = {param: master for master in masters for param in master.params}

    def _follow_groups(self) -> None:
        """Makes new masters where someone has replaced or resized a parameter, or a lazy one has got its shape."""
        members = [group["params"] for group in self.param_groups]
        same = [list(map(id, params)) for params in members] == [list(map(id, params)) for params in self._members]
        if same and not any(map(Master.is_outdated, self._masters)):
            return
        by_group = [updated_masters(params, self.flat, self._master_of) for params in members]
        masters = list(itertools.chain.from_iterable(by_group))
        kept = set(map(id, masters)) & set(map(id, self._masters))
        self.state.hand_to_parameters([master for master in self._masters if id(master) not in kept])
        for group, inner, own in zip(self.param_groups, self.optimizer.param_groups, by_group, strict=True):
            inner["params"][:] = [master.weight for master in own]
            if "param_names" in group and not self.flat:
                inner["param_names"] = group["param_names"]
        self._set_masters(masters)
        self.state.hand_to_masters([master for master in masters if id(master) not in kept])
        self._members = list(map(list, members))

    def _check_step(self) -> None:
        for index, param in enumerate(parameters_of(self.param_groups)):
            if param.grad is not None and param.grad.layout != torch.strided:
                name = describe_parameter(self.param_groups, index)
                raise TypeError(f"The {name} has a sparse gradient, which MasterWeights cannot take.")
            if param.grad is not None and param.dtype not in (*NARROW, *_WIDE):
                check_parameters(self.param_groups, {index: param})
        if any(master.weight.dtype in NARROW and not master.lazy for master in self._masters):
            raise RuntimeError("The model was cast to 16 bits after MasterWeights was built. Cast it first.")

    def _measure(self, scale: float | Tensor | None) -> StepResult:
        grads, ranks = [param.grad for param in parameters_of(self.param_groups)], self._norm_ranks
        if not ranks:
            return self._meter(grads, scale, self.max_grad_norm)
        members = [(number, param) for number, group in enumerate(self.param_groups) for param in group["params"]]
        for number, param in members:
            ranks.check_mesh(number, param)
        apart = ranks.apart(self.param_groups)
        sizes = [len(group["params"]) for group in self.param_groups]
        scale = scalar_on(self._device, 1.0 if scale is None else scale)  # the device of a rank without gradients
        return self._meter(grads, scale, self.max_grad_norm, lambda sums: ranks.total(sums, sizes), apart)

    def _follow_edits(self, masters: list[Master]) -> None:
        for param, piece in copied_pieces(masters):
            self._master_of[param].take_low_bits(param)
            follow_edits(local_part(param), local_part(piece))

    def _fill_gradients(self, masters: list[Master], factor: Tensor) -> None:
        sources, destinations = [], []
        for master in masters:
            for param, piece in zip(master.params, master.gradient()[1], strict=True):
                if param.grad is None:
                    piece.zero_()
                else:
                    sources.append(local_part(placed_like(param.grad, param)))
                    destinations.append(local_part(piece))
        if sources:
            self._to_masters(sources, destinations, factor)

    def _step_inner(self, masters: list[Master], skipped: Tensor | None) -> bool:
        # An fp32 parameter is its own master, so its gradient is put back afterwards.
        originals = [master.weight.grad for master in masters]
        try:
            for master in masters:
                master.weight.grad = master.gradient()[0]
            if skipped is not None:
                return step_unless(self.optimizer, skipped)
            self.optimizer.step()
            return True
        finally:
            for master, original in zip(masters, originals, strict=True):
                master.weight.grad = original

    def _write_weights(self, masters: list[Master]) -> None:
        moved = {param: piece for param, piece in copied_pieces(masters) if param.grad is not None}
        if moved:
            self._to_model(list(map(local_part, moved.values())), list(map(local_part, moved)))
            torch.autograd.graph.increment_version(list(moved))
            for param in moved:
                self._master_of[param].hold_low_bits(param)

    def _list_masters(self) -> None:
        """Shows them in `state`, where torch's distributed checkpoints look for the keys to load."""
        for master in self._masters:
            master.listed = master.is_copy

    def _piece_of(self, param: Tensor) -> Tensor:
        master = self._master_of.get(param)
        if master is None or (not master.flat and master.is_outdated()):
            self._follow_groups()
            master = self._master_of.get(param)
        if master is None:
            raise ValueError("This tensor is not one of the optimizer's parameters.")
        return master.piece_of(param)
