"""What all of halfstep's optimizers share. A subclass adds only its defaults and its rule."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from types import MappingProxyType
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
from halfstep.ops.step.phases import Stages
from halfstep.ops.step.ranks import NormRanks
from halfstep.ops.step.result import StepResult
from halfstep.ops.step.slot import Slot, stages_of
from halfstep.ops.tensors.sharding import check_replicas, local_part
from halfstep.optimizers.common import callers
from halfstep.optimizers.common.keywords import OPTION_DEFAULTS, UNLISTED_DEFAULTS, FusedOptions, describe_options
from halfstep.optimizers.common.options import (
    CHOICES,
    Group,
    clip_norm_of,
    hyper_of,
    parse_group,
    parse_option,
)
from halfstep.optimizers.common.parameters import (
    ParameterFinder,
    check_new_parameters,
    is_trainable,
    parameters_of,
)
from halfstep.optimizers.common.planner import choose_runtime
from halfstep.optimizers.gradients import MODES
from halfstep.optimizers.gradients.hooks import hooked
from halfstep.optimizers.gradients.plain import NativeGradients, Settings
from halfstep.optimizers.state import export, loading, saved, weights
from halfstep.optimizers.state.convert import State, read_moment, write_moment
from halfstep.optimizers.state.hooks import load_hooks
from halfstep.optimizers.state.recipe import Recipe
from halfstep.optimizers.state.settle import refresh_noise, remember_noise, settle_state


@describe_options
class FusedOptimizer(Optimizer):
    """Unscales, clips, skips and updates in one step, with the rule that `rule(group)` returns.

    `defaults` are the rule's hyperparameters, and may give any of the `options` another default.
    """

    # What a checkpoint does not overrule: its state is converted to these.
    built_options: ClassVar[tuple[str, ...]] = tuple(CHOICES)
    # Defaults on the class, because pickles of release 0.1 lack these.
    _norm_ranks = NormRanks()
    _set_aside: Mapping[int, Tensor] = MappingProxyType({})  # the weights, while the model holds their averages
    last_step: StepResult

    def __init__(self, params: Any, defaults: Mapping[str, Any], **options: Unpack[FusedOptions]) -> None:
        known, given = {**OPTION_DEFAULTS, **defaults}, dict(options)
        for name in given.keys() - known.keys() - UNLISTED_DEFAULTS.keys():
            names = {**known, **UNLISTED_DEFAULTS}
            raise UnknownOptionError(describe_unknown(f"{type(self).__name__} option", name, names))
        settings = {name: parse_option(name, given.pop(name, default), default) for name, default in known.items()}
        for name in given.keys() - {"gradients", "offload_buffer_mb"}:
            if given[name] != UNLISTED_DEFAULTS[name]:
                settings[name] = given[name]
        self._gradients, self._finder = NativeGradients(self), ParameterFinder()
        self._inside_zero = callers.inside_zero()
        super().__init__(params, {**settings, **saved.BOOKKEEPING})
        self.last_step = StepResult.unmeasured(self._gradients.device)
        self._use_gradients(given.get("gradients", "native"))

    def rule(self, group: Group) -> Rule:
        """The group's rule. It is asked for at every step, so it must be cheap and equal to the last one."""
        raise NotImplementedError(f"{type(self).__name__} must define rule(group).")

    def check_group(self, group: Group) -> None:
        """Called for each group before every step, so that a bad edit can be refused before anything moves."""

    def transform_directions(self, slots: list[Slot], stages: Stages) -> None:
        """What an optimizer with a `TwoStageRule` does between the stages."""
        raise NotImplementedError(f"{type(self).__name__} has a TwoStageRule, so it must define transform_directions.")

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
            recipe = self.recipe_for(param_group)
            hyper_of(param_group, recipe.rule)
            for param in trainable:
                recipe.storage_for(param)
            if self.max_grad_norm and self._inside_zero:
                raise callers.zero_refusal("max_grad_norm")
        except ConfigError:
            self.param_groups.pop()
            raise
        for other in list(hooked):
            if other is not self._gradients:
                other.give_up(trainable)
        self._gradients.attach()

    @torch._disable_dynamo  # torch.compiler.disable would import the compiler, and DTensor, with halfstep
    def step(self, closure: Callable[[], Any] | None = None, scale: float | Tensor | None = None) -> Any:
        """One update. Any `scale` divides the gradients and checks them. It does not change what is in `.grad`.

        With a scale or `max_grad_norm`, a gradient that is not finite skips the step: see `last_step`.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if not self.state and callers.inside_state_initialisation():
            self._make_state()
            return loss
        if self._gradients.takes_gradients and hasattr(self, "found_inf"):
            raise callers.grad_scaler_refusal(self._gradients.name)
        with torch.no_grad():
            self.last_step = self._gradients.step(callers.combined_scale(self, scale))
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self._gradients.discard()

    @property
    def gradients(self) -> str:
        """Where gradients wait for the step. It can be changed between steps."""
        return self._gradients.name

    @gradients.setter
    def gradients(self, name: str) -> None:
        self._use_gradients(name)

    def sum_norm_over(self, ranks: dist.ProcessGroup | None, groups: Iterable[int] | None = None) -> None:
        """Says that these ranks hold different parameters, as pipeline stages and experts do.

        Clipping and skipping then act on the gradients of them all. `groups` are the positions of the parameter
        groups that this concerns, by default all. `ranks=None` says that this rank trains them alone.
        """
        self._norm_ranks = self._norm_ranks.including(ranks, groups, len(self.param_groups))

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
            storage = recipe.storage_for(param, self._gradients.format_for(param))
            update = stages_of(recipe.rule, storage, local_part(param).device)
            for stages in filter(None, (update, self._gradients.stages_in_backward(param))):
                runtime = choose_runtime(group, stages, param)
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
            total += local.nbytes + self._gradients.bytes_for(param)
            total += sum(math.prod(shape) * dtype.itemsize for shape, dtype in tensors)
            count += local.numel()
        return total / max(count, 1)

    def full_precision(self, param: Tensor, averaged: bool = False) -> Tensor:
        """A copy of the weight in fp32, low bits included, or of its moving average."""
        return weights.read(self, param, averaged)

    def set_full_precision(self, param: Tensor, value: Tensor) -> None:
        """Sets the weight, and its low bits as far as the format has room for them."""
        weights.write(self, param, value)

    def averaged_weights(self, model: torch.nn.Module | None = None) -> AbstractContextManager[None]:
        """Inside this context the model holds the moving averages of its weights. Leaving restores them exactly.

        Under FSDP2, pass the `model`, so that it drops the copies that it has gathered.
        """
        return weights.averaged(self, model)

    @torch.no_grad()
    def reset_moments(self) -> None:
        """Sets the moments and step counts to zero. The weights keep their low bits and their averages."""
        for _, param, group, _ in self._trained():
            if settled := self._state_of(param, create=False):
                state, storage = settled
                refresh_noise(group, param)
                for key in {"step", *(key for form in storage.moments for key in (form.key, form.scale_key))}:
                    if key in state:
                        state[key].zero_()

    @torch.no_grad()
    def average_params(self, group: dist.ProcessGroup | None = None) -> None:
        """Replaces each moment by its mean over the replicas in `group`. The name is fairseq's."""
        ranks = dist.get_world_size(group)
        check_replicas(parameters_of(self.param_groups), group)
        for index, param, param_group, recipe in self._trained():
            state, storage = self._settle(index, param, param_group, recipe)
            for form in storage.moments:
                mean = read_moment(state, form, param).contiguous().div_(ranks)
                dist.all_reduce(mean, group=group)
                write_moment(state, form, mean)

    def state_dict(self) -> dict[str, Any]:
        # Before the users' own hooks, which may restructure the result.
        with self.register_state_dict_post_hook(saved.stamp, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads halfstep's state in any format, or another library's.

        Those are torch, bitsandbytes, torchao, fairseq, Jukebox, AnyPrecision and apex.
        The state is converted to this optimizer's formats. If `weights` differs, load the model first.
        """
        with load_hooks(self, state_dict) as state_dict:
            loading.load(self, state_dict)
            self._gradients.planner.forget()
            for _, param, group, recipe in self._trained():
                if self.state.get(param) and recipe.storage_for(param).stochastic:
                    remember_noise(group, param)

    def export_state_dict(self) -> dict[str, Any]:
        """The moments in fp32, as `torch.optim.AdamW` loads them. `full_precision` has the weights' low bits."""
        return export.torch_state_dict(self)

    def __getstate__(self) -> dict[str, Any]:
        # torch keeps only the defaults, state and groups. A scheduler's wrapper of `step` is bound to the original.
        kept = {
            name: value
            for name, value in vars(self).items()
            if name not in ("step", "_finder") and not name.startswith("_optimizer_")
        }
        return {**kept, "_gradients": self._gradients.name}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not any("differentiable" in group for group in self.param_groups):
            del self.defaults["differentiable"]  # torch has just added it, and new groups would inherit it
        self.state = defaultdict(dict, self.state)
        # The name in a copy; nothing in a pickle of release 0.1; the mode itself if only the state was replaced.
        if isinstance(name := vars(self).get("_gradients", "native"), str):
            self._gradients, self._finder = NativeGradients(self), ParameterFinder()
            self._use_gradients(name)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        return self._gradients.takes_gradients or callers.must_unscale(self.param_groups, self.max_grad_norm)

    def _use_gradients(self, name: Any) -> None:
        if name not in MODES:
            raise ConfigError(describe_unknown("gradients", name, MODES))
        mode = MODES[name](self)
        self._gradients.detach()
        self._gradients = mode
        for other in list(hooked):
            if other is not mode:
                other.give_up(parameters_of(self.param_groups))
        mode.attach()

    def _settings(self, scale: float | Tensor | None) -> Settings:
        weights.refuse_while_averaged(self)
        for group in self.param_groups:
            self.check_group(group)
        max_norm, recipes = self.max_grad_norm, list(map(self.recipe_for, self.param_groups))
        if self._inside_zero and (max_norm or scale is not None):
            raise callers.zero_refusal("max_grad_norm" if max_norm else "the overflow check of a scale")
        if max_norm or scale is not None or any(recipe.rule.layer_factor for recipe in recipes):
            callers.refuse_flat_shards(self.param_groups)
        hypers = [hyper_of(group, recipe.rule) for group, recipe in zip(self.param_groups, recipes, strict=True)]
        return Settings(recipes, hypers, scale, max_norm)

    def recipe_for(self, group: Group) -> Recipe:
        return Recipe.of(self.rule(group), group)

    def _members(self) -> Iterator[tuple[int, Tensor, Group, Recipe]]:
        index = 0
        for group in self.param_groups:
            recipe = self.recipe_for(group)
            for param in group["params"]:
                yield index, param, group, recipe
                index += 1

    def _trained(self) -> Iterator[tuple[int, Tensor, Group, Recipe]]:
        return (m for m in self._members() if is_trainable(m[1]) or (self.state.get(m[1]) and not is_lazy(m[1])))

    @torch.no_grad()
    def _make_state(self) -> None:
        for member in self._trained():
            self._settle(*member)
            self._gradients.add_state(member[1])

    def _state_of(self, param: Tensor, create: bool) -> tuple[State, Storage] | None:
        """None if the parameter has no state, unless `create`."""
        index, group = self._finder.find(self.param_groups, param)
        if is_lazy(param) or not (create or self.state.get(param)):
            return None
        return self._settle(index, param, group, self.recipe_for(group))

    def _settle(self, index: int, param: Tensor, group: Group, recipe: Recipe) -> tuple[State, Storage]:
        storage = recipe.storage_for(param)
        return settle_state(self.state, self.param_groups, index, param, group, recipe.rule, storage), storage
