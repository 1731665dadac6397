"""What all of halfstep's optimizers share. A subclass adds only its defaults and its rule."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from typing_extensions import Unpack

from halfstep.errors import ConfigError, UnknownOptionError, describe_unknown
from halfstep.ops.formats.storage import Storage
from halfstep.ops.rule import Rule
from halfstep.ops.step.result import StepResult
from halfstep.ops.step.target import Variant
from halfstep.ops.tensors.sharding import as_part_of, check_replicas, local_part, placed_like
from halfstep.optimizers.common import callers
from halfstep.optimizers.common.keywords import OPTION_DEFAULTS, FusedOptions, describe_options
from halfstep.optimizers.common.options import (
    CHOICES,
    Group,
    clip_norm_of,
    hyper_of,
    moments_name,
    parse_group,
    parse_option,
)
from halfstep.optimizers.common.parameters import (
    ParameterFinder,
    check_new_parameters,
    full_dtype,
    gradient_dtype,
    is_trainable,
    parameters_of,
)
from halfstep.optimizers.planner import Planner, choose_runtime, settle_state
from halfstep.optimizers.state import export, loading, saved
from halfstep.optimizers.state.convert import State, read_moment, write_moment
from halfstep.optimizers.state.hooks import load_hooks
from halfstep.optimizers.state.recipe import Recipe


@describe_options
class FusedOptimizer(Optimizer):
    """Unscales, clips, skips and updates in one step, with the rule that `rule(group)` returns.

    `defaults` are the rule's hyperparameters, and may give any of the `options` another default.
    """

    # What a checkpoint does not overrule: its state is converted to these.
    _built_options: ClassVar[tuple[str, ...]] = tuple(CHOICES)
    last_step: StepResult

    def __init__(self, params: Any, defaults: Mapping[str, Any], **options: Unpack[FusedOptions]) -> None:
        known = {**OPTION_DEFAULTS, **defaults}
        for name in options.keys() - known.keys():
            raise UnknownOptionError(describe_unknown(f"{type(self).__name__} option", name, known))
        settings = {name: parse_option(name, options.get(name, default), default) for name, default in known.items()}
        self._planner, self._finder = Planner(), ParameterFinder()
        self._inside_zero = callers.inside_zero()
        super().__init__(params, {**settings, **saved.BOOKKEEPING})
        device = next((param.device for param in parameters_of(self.param_groups)), torch.device("cpu"))
        self.last_step = StepResult.unmeasured(device)

    def rule(self, group: Group) -> Rule:
        """The group's rule. It is asked for at every step, so it must be cheap and equal to the last one."""
        raise NotImplementedError(f"{type(self).__name__} must define rule(group).")

    def add_param_group(self, param_group: Group) -> None:
        if not isinstance(param_group, dict):
            raise TypeError(f"A parameter group must be a dict, not {type(param_group).__name__}.")
        if self.param_groups:
            param_group.setdefault("max_grad_norm", self.param_groups[0]["max_grad_norm"])
        parse_group(param_group, self.defaults)
        first = len(parameters_of(self.param_groups))
        super().add_param_group(param_group)
        try:
            trainable = check_new_parameters(self.param_groups, first)
            recipe = self._recipe(param_group)
            hyper_of(param_group, recipe.rule)
            for param in trainable:
                recipe.storage_for(param)
            if self.max_grad_norm and self._inside_zero:
                raise callers.zero_refusal("max_grad_norm")
        except ConfigError:
            self.param_groups.pop()
            raise

    @torch._disable_dynamo  # torch.compiler.disable would import the compiler, and DTensor, with halfstep
    def step(self, closure: Callable[[], Any] | None = None, scale: float | Tensor | None = None) -> Any:
        """One update. Any `scale` divides the gradients and checks them. `.grad` is never changed.

        With a scale or `max_grad_norm`, a gradient that is not finite skips the step: see `last_step`.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if not self.state and callers.inside_state_initialisation():
            self._make_state()
            return loss
        with torch.no_grad():
            scale, max_norm = callers.combined_scale(self, scale), self.max_grad_norm
            if self._inside_zero and (max_norm or scale is not None):
                raise callers.zero_refusal("max_grad_norm" if max_norm else "the overflow check of a scale")
            recipes = list(map(self._recipe, self.param_groups))
            if max_norm or scale is not None or any(recipe.rule.layer_factor for recipe in recipes):
                callers.refuse_flat_shards(self.param_groups)
            hypers = [hyper_of(group, recipe.rule) for group, recipe in zip(self.param_groups, recipes, strict=True)]
            self.last_step = self._planner.step(self.param_groups, self.state, recipes, hypers, scale, max_norm)
        return loss

    @property
    def max_grad_norm(self) -> float | None:
        return clip_norm_of(self.param_groups)

    @max_grad_norm.setter
    def max_grad_norm(self, value: float | None) -> None:
        for settings in (self.defaults, *self.param_groups):
            settings["max_grad_norm"] = parse_option("max_grad_norm", value)

    @property
    def backend(self) -> str:
        """ "cpu", "cuda" or "portable", or several joined by "+". Asking compiles the kernels."""
        names = set()
        for _, param, group, recipe in self._trained():
            variant = Variant(recipe.rule, recipe.storage_for(param), gradient_dtype(param))
            runtime = choose_runtime(group, variant, hyper_of(group, recipe.rule), param)
            names.add("portable" if runtime is None else runtime.name)
        return "+".join(sorted(names))

    def prepare(self) -> str:
        """Allocates the state and compiles the kernels now, as the first step would. Returns `backend`."""
        self._make_state()
        return self.backend

    def bytes_per_param(self) -> float:
        """Of weights, gradients and state on this rank, once every trainable parameter has been stepped."""
        total = count = 0
        for _, param, _, recipe in self._trained():
            local = local_part(param)
            tensors = recipe.storage_for(param).tensors(local.shape).values()
            total += local.nbytes + local.numel() * gradient_dtype(param).itemsize
            total += sum(math.prod(shape) * dtype.itemsize for shape, dtype in tensors)
            count += local.numel()
        return total / max(count, 1)

    @torch.no_grad()
    def full_precision(self, param: Tensor) -> Tensor:
        """A copy of the weight in fp32, low bits included."""
        weight = local_part(param).detach()
        if settled := self._state_of(param, create=False):
            state, storage = settled
            if storage.weight.key:
                weight = storage.weight.decode(weight, local_part(state[storage.weight.key]))
        return as_part_of(weight.to(full_dtype(param), copy=True), param, param.shape)

    @torch.no_grad()
    def set_full_precision(self, param: Tensor, value: Tensor) -> None:
        """Sets the weight, and its low bits as far as the format has room for them."""
        if value.shape != param.shape:
            raise ValueError(f"Expected a value of shape {tuple(param.shape)}, not {tuple(value.shape)}.")
        settled = self._state_of(param, create=param.requires_grad)
        weight = local_part(placed_like(value, param)).to(param.device, full_dtype(param))
        if settled:
            state, storage = settled
            weight, extra = storage.weight.encode(weight)
            if storage.weight.key:
                local_part(state[storage.weight.key]).copy_(extra)
        local_part(param).copy_(weight)

    @torch.no_grad()
    def reset_moments(self) -> None:
        """Sets the moments and step counts to zero. The weights keep their low bits."""
        for index, param, _, recipe in self._trained():
            if self.state.get(param):
                state = settle_state(self.state, self.param_groups, index, param, recipe)
                storage = recipe.storage_for(param)
                for key in {"step", *storage.tensors(())} - {storage.weight.key}:
                    state[key].zero_()

    @torch.no_grad()
    def average_params(self, group: dist.ProcessGroup | None = None) -> None:
        """Replaces each moment by its mean over the replicas in `group`. The name is fairseq's."""
        ranks = dist.get_world_size(group)
        check_replicas(parameters_of(self.param_groups), group)
        for index, param, _, recipe in self._trained():
            state = settle_state(self.state, self.param_groups, index, param, recipe)
            for form in recipe.storage_for(param).moments:
                mean = read_moment(state, form).contiguous().div_(ranks)
                dist.all_reduce(mean, group=group)
                write_moment(state, form, mean)

    def state_dict(self) -> dict[str, Any]:
        # Before the users' own hooks, which may restructure the result.
        with self.register_state_dict_post_hook(saved.stamp, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads halfstep's state in any format, or that of torch, fairseq, Jukebox, AnyPrecision or apex.

        The state is converted to this optimizer's formats. If `weights` differs, load the model first.
        """
        with load_hooks(self, state_dict) as state_dict:
            loading.load(self, state_dict)
            self._planner = Planner()

    def export_state_dict(self) -> dict[str, Any]:
        """The moments in fp32, as `torch.optim.AdamW` loads them. `full_precision` has the weights' low bits."""
        return export.torch_state_dict(self)

    def __getstate__(self) -> dict[str, Any]:
        # torch keeps only the defaults, state and groups. A scheduler's wrapper of `step` is bound to the original.
        return {
            name: value
            for name, value in vars(self).items()
            if name not in ("step", "_planner", "_finder") and not name.startswith("_optimizer_")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not any("differentiable" in group for group in self.param_groups):
            del self.defaults["differentiable"]  # torch has just added it, and new groups would inherit it
        self.state = defaultdict(dict, self.state)
        self._planner, self._finder = Planner(), ParameterFinder()

    @property
    def _step_supports_amp_scaling(self) -> bool:
        return callers.must_unscale(self.param_groups, self.max_grad_norm)

    def _recipe(self, group: Group) -> Recipe:
        rule = self.rule(group)
        return Recipe(rule, (moments_name(group["moments"]),) * len(rule.moments), group["weights"], group["rounding"])

    def _members(self) -> Iterator[tuple[int, Tensor, Group, Recipe]]:
        index = 0
        for group in self.param_groups:
            recipe = self._recipe(group)
            for param in group["params"]:
                yield index, param, group, recipe
                index += 1

    def _trained(self) -> Iterator[tuple[int, Tensor, Group, Recipe]]:
        return (m for m in self._members() if is_trainable(m[1]) or (self.state.get(m[1]) and not is_lazy(m[1])))

    @torch.no_grad()
    def _make_state(self) -> None:
        for index, param, _, recipe in self._trained():
            settle_state(self.state, self.param_groups, index, param, recipe)

    def _state_of(self, param: Tensor, create: bool) -> tuple[State, Storage] | None:
        """None if the parameter has no state, unless `create`."""
        index, group = self._finder.find(self.param_groups, param)
        if is_lazy(param) or not (create or self.state.get(param)):
            return None
        recipe = self._recipe(group)
        return settle_state(self.state, self.param_groups, index, param, recipe), recipe.storage_for(param)
