"""What all of halfstep's optimizers share. A subclass adds only its defaults and its rule."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import Unpack

from halfstep.errors import ConfigError, UnknownOptionError, describe_unknown
from halfstep.ops.rule import Rule
from halfstep.ops.step.launch import Step
from halfstep.ops.step.phases import Stages
from halfstep.ops.step.ranks import NormRanks
from halfstep.ops.step.result import StepResult
from halfstep.ops.step.slot import Slot
from halfstep.optimizers import two_stages
from halfstep.optimizers.common import callers
from halfstep.optimizers.common.keywords import OPTION_DEFAULTS, UNLISTED_DEFAULTS, FusedOptions, describe_options
from halfstep.optimizers.common.naming import parameter_names
from halfstep.optimizers.common.options import CHOICES, Group, clip_norm_of, hyper_of, parse_group, parse_option
from halfstep.optimizers.common.parameters import check_new_parameters
from halfstep.optimizers.common.skips import SkipCounter
from halfstep.optimizers.gradients import MODES
from halfstep.optimizers.gradients.accounting import MemoryUse, memory_use
from halfstep.optimizers.gradients.mode import GradientMode, detach_others
from halfstep.optimizers.gradients.planner import runtime_for, update_stages
from halfstep.optimizers.state import loading, moments, saved, weights
from halfstep.optimizers.state.entry import Entry
from halfstep.optimizers.state.recipe import Recipe
from halfstep.optimizers.state.store import StateStore
from halfstep.torch_compat import never_compiled

_STORED = {"param_groups": "groups", "state": "states"}


@describe_options
class FusedOptimizer(Optimizer):
    """Unscales, clips, skips and updates in one step, with the rule that `rule(group)` returns.

    `defaults` are the rule's hyperparameters, and may give any of the `options` another default.
    """

    #: The options that a checkpoint does not overrule: its state is converted to these.
    #: The options that a loaded checkpoint does not overrule.
    built_options: ClassVar[tuple[str, ...]] = tuple(CHOICES)
    last_step: StepResult
    _gradients: GradientMode

    def __init__(self, params: Any, defaults: Mapping[str, Any], **options: Unpack[FusedOptions]) -> None:
        known, given = {**OPTION_DEFAULTS, **defaults}, dict(options)
        for name in given.keys() - known.keys() - UNLISTED_DEFAULTS.keys():
            names = {**known, **UNLISTED_DEFAULTS}
            raise UnknownOptionError(describe_unknown(f"{type(self).__name__} option", name, names))
        settings = {name: parse_option(name, given.pop(name, default), default) for name, default in known.items()}
        self._start(given.pop("offload_buffer_mb", UNLISTED_DEFAULTS["offload_buffer_mb"]))
        gradients: Any = given.pop("gradients", "native")
        for name, value in given.items():
            if (value := parse_option(name, value, UNLISTED_DEFAULTS[name])) != UNLISTED_DEFAULTS[name]:
                settings[name] = value
        super().__init__(params, {**settings, **saved.BOOKKEEPING})
        self.state = defaultdict(Entry)
        self.last_step = StepResult.unmeasured(self._store.device)
        self.gradients = gradients

    def rule(self, group: Group) -> Rule:
        """The group's rule. It is asked for at every step, so it must be cheap and equal to the last one."""
        raise NotImplementedError(f"{type(self).__name__} must define rule(group).")

    def recipe_for(self, group: Group) -> Recipe:
        """The formats that a group asks for. Override it to give each moment its own."""
        return Recipe.of(self.rule(group), group)

    def scratch_bytes(self) -> int:
        """The most that `transform_directions` allocates at once."""
        return 0

    def check_group(self, group: Group) -> None:
        """Called for each group before every step, so that a bad edit can be refused before anything moves."""

    def transform_directions(self, slots: list[Slot], stages: Stages) -> None:
        """Takes the parameters of a `TwoStageRule` through its stages. An override must do this for each slot:

        1. Allocate a contiguous tensor like `slot.weight`, which is this rank's part, in `slot.storage.weight.dtype`.
        2. Call `stages.write_directions({slot.index: tensor})`, and change the tensor as you like.
        3. Call `stages.apply({slot.index: tensor})`.

        `slot.state()` holds the row state. Leave it as it is where the flag `stages.skipped(slot)` is set.
        """
        two_stages.transform_each(slots, stages, self.param_groups)

    def add_param_group(self, param_group: Group) -> None:
        if not isinstance(param_group, dict):
            raise TypeError(f"A parameter group must be a dict, not {type(param_group).__name__}.")
        if self.param_groups:
            param_group.setdefault("max_grad_norm", self.param_groups[0]["max_grad_norm"])
        parse_group(param_group, self.defaults)
        first = sum(self._store.group_sizes)
        self._gradients.check_idle()
        super().add_param_group(param_group)
        try:
            trainable = check_new_parameters(self.param_groups, first)
            recipe = self.recipe_for(param_group)
            hyper_of(param_group, recipe.rule)
            for param in trainable:
                recipe.storage_for(param)
            clip_norm_of([self.param_groups[0], param_group])
        except ConfigError:
            self.param_groups.pop()
            raise
        detach_others(trainable, self._gradients)
        self._gradients.attach()

    @never_compiled
    def step(self, closure: Callable[[], Any] | None = None, scale: float | Tensor | None = None) -> Any:
        """One update. Any `scale` divides the gradients and checks them. It does not change what is in `.grad`.

        With a scale or `max_grad_norm`, a gradient that is not finite skips the step: see `last_step`.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        mode = self._gradients
        if not (self.state or mode.open) and scale is None and callers.only_asks_for_state(self.param_groups):
            self._make_state()
            return loss
        scale = callers.combined_scale(self, scale)
        with torch.no_grad():
            self._last = mode.step(scale)
        assert self._last.result is not None
        self.last_step = replace(self._last.result, names=parameter_names(self.param_groups))
        mode.half_written = False
        if scale is None and self._last.max_norm:
            self._skips.observe(self.last_step)
        return loss

    def abandon_step(self) -> None:
        """Drops all gradients that wait for a step. What a failed or released step has already applied stays."""
        self._gradients.abandon()
        self._gradients.half_written = False
        self.zero_grad()

    def gradient_norms(self) -> dict[str, float]:
        """The norm of each gradient of the last step, before clipping, largest first. It waits for the device.

        A step measures them only with `max_grad_norm` or a scale. Unnamed ones are "parameter 0" and so on.
        """
        if (norms := self.parameter_norms()) is None:
            raise ConfigError(
                "The last step measured no gradients, or there was none. To measure without clipping, pass "
                "max_grad_norm=math.inf."
            )
        values, names = norms.tolist(), self.last_step.names
        ranked = sorted(self._last.positions, key=lambda i: -math.inf if math.isnan(values[i]) else -values[i])
        return {names[i] if names else f"parameter {i}": values[i] for i in ranked}

    def parameter_norms(self) -> Tensor | None:
        """The same by position, as a new tensor on the device, without waiting. None if they were not measured."""
        return self._last.norms()

    @property
    def gradients(self) -> str:
        """Where gradients wait for the step. It can be changed between steps."""
        return self._gradients.name

    @gradients.setter
    def gradients(self, name: str) -> None:
        if name not in MODES:
            raise ConfigError(describe_unknown("gradients", name, MODES))
        self._gradients.check_idle()
        mode = MODES[name](self._store)
        self._gradients.detach()
        self._gradients = mode
        detach_others(self._store.params, mode)
        mode.attach()

    def sum_norm_over(self, ranks: dist.ProcessGroup | None, groups: Iterable[int] | None = None) -> None:
        """Says that these ranks hold different parameters, as pipeline stages and experts do.

        Clipping and skipping then act on the gradients of them all. `groups` are the positions of the parameter
        groups that this concerns, by default all. `ranks=None` says that this rank trains them alone.
        """
        self._store.norm_ranks = self._store.norm_ranks.including(ranks, groups, len(self.param_groups))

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
        for member in self._store.trained():
            update = update_stages(member, self._gradients.format_for(member.param))
            for stages in filter(None, (update, self._gradients.stages_in_backward(member.param))):
                runtime = runtime_for(member, stages)
                names.add("portable" if runtime is None else runtime.name)
        return "+".join(sorted(names))

    def prepare(self) -> str:
        """Allocates the state and compiles the kernels now, as the first step would. Returns `backend`."""
        self._make_state()
        return self.backend

    def bytes_per_param(self) -> float:
        """Of weights, gradients and state on this rank, once every trainable parameter has been stepped."""
        use = self.memory_use()
        return (use.device + use.host) / max(use.elements, 1)

    def memory_use(self, on_gpu: bool = False) -> MemoryUse:
        """The same in bytes, by kind and by place. `on_gpu` counts as if the parameters were on a GPU."""
        return memory_use(self._gradients, self.scratch_bytes(), on_gpu)

    def full_precision(self, param: Tensor, averaged: bool = False) -> Tensor:
        """A copy of the weight in fp32, low bits included, or of its moving average."""
        return weights.read(self._store, param, averaged)

    def set_full_precision(self, param: Tensor, value: Tensor) -> None:
        """Sets the weight, and its low bits as far as the format has room for them."""
        weights.write(self._store, param, value)

    def averaged_weights(self, model: torch.nn.Module | None = None) -> AbstractContextManager[None]:
        """Inside this context the model holds the moving averages of its weights. Leaving restores them exactly.

        Given the `model`, leaving also restores its buffers, such as the statistics of batch norms.
        """
        return weights.averaged(self._store, model)

    def get_moment(self, param: Tensor, name: str) -> Tensor:
        """A copy of a moment such as "exp_avg", in fp32, whatever its format."""
        return moments.read(self._store, param, name)

    def set_moment(self, param: Tensor, name: str, values: Tensor) -> None:
        """Sets a moment, as closely as its format allows. The other moments keep their values."""
        moments.write(self._store, param, name, values)

    def reset_moments(self) -> None:
        """Sets the moments and step counts to zero. The weights keep their low bits and their averages."""
        moments.reset(self._store)

    def average_params(self, group: dist.ProcessGroup | None = None) -> None:
        """Replaces each moment by its mean over the replicas in `group`. The name is fairseq's."""
        moments.average_over(self._store, group)

    def state_dict(self) -> dict[str, Any]:
        def stamp(_: Optimizer, state_dict: dict[str, Any]) -> None:
            saved.stamp(self._store, state_dict)

        self._gradients.check_whole()
        saved.get_ready(self._store)
        with self.register_state_dict_post_hook(stamp, prepend=True):  # the users' own may restructure the result
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads halfstep's state in any format, or another library's.

        Those are torch, bitsandbytes, torchao, fairseq, Jukebox, AnyPrecision and apex.
        The state is converted to this optimizer's formats. If `weights` differs, load the model first.
        """
        with loading.load_hooks(self, state_dict) as state_dict:
            self._gradients.finish_work()
            loading.load(self._store, state_dict)
            self._gradients.forget()

    def export_state_dict(self) -> dict[str, Any]:
        """The moments in fp32, as `torch.optim.AdamW` loads them. `full_precision` has the weights' low bits."""
        self._gradients.check_whole()
        return moments.torch_state_dict(self._store)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in _STORED and "_store" in vars(self):  # users and wrappers replace these
            setattr(self._store, _STORED[name], value)

    def __getstate__(self) -> dict[str, Any]:
        self._gradients.check_whole()
        saved.get_ready(self._store)
        # torch keeps only the defaults, state and groups. A scheduler's wrapper of `step` is bound to the original.
        dropped = ("step", "_store", "_last", "_skips")
        kept = {name: v for name, v in vars(self).items() if name not in dropped and not name.startswith("_optimizer_")}
        own: dict[str, Any] = {"_gradients": self.gradients, "_norm_ranks": self._store.norm_ranks}
        own |= {"_staging": self._store.staging_mb, "_low_bits": saved.low_bits_without_state(self._store)}
        return {**kept, **own, "state": defaultdict(dict, self.state)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Also for older pickles, which lack some of these names, and for a state that is only replaced."""
        state = dict(state)
        is_copy = "_store" not in vars(self)
        predates_offloading = is_copy and "_staging" not in state
        gradients = state.pop("_gradients", "native")
        norm_ranks = state.pop("_norm_ranks", NormRanks())
        staging_mb = state.pop("_staging", UNLISTED_DEFAULTS["offload_buffer_mb"])
        low_bits = state.pop("_low_bits", {})
        super().__setstate__(state)
        if not any("differentiable" in group for group in self.param_groups):
            del self.defaults["differentiable"]  # torch has just added it, and new groups would inherit it
        if is_copy:
            self._start(staging_mb)
            self._store.norm_ranks = norm_ranks
        self.defaults.update(saved.BOOKKEEPING)
        self._store.groups = self.param_groups
        self.state = defaultdict(Entry, self.state)
        loading.adopt_unpickled(self._store, low_bits, predates_offloading)
        if gradients != "native":
            self.gradients = gradients

    def __copy__(self) -> FusedOptimizer:
        """It shares the parameters, whose hooks stay the original's."""
        twin = object.__new__(type(self))
        twin.__setstate__({**self.__getstate__(), "_gradients": "native"})
        return twin

    @property
    def _step_supports_amp_scaling(self) -> bool:
        return callers.must_unscale(self.param_groups, self.max_grad_norm)

    def _start(self, staging_mb: Any) -> None:
        self._store = StateStore(self, parse_option("offload_buffer_mb", staging_mb))
        self._gradients = GradientMode(self._store)
        self._last = Step(())
        self._skips = SkipCounter()

    @torch.no_grad()
    def _make_state(self) -> None:
        self._store.make_state()
        for member in self._store.trained():
            self._gradients.add_state(member.param)
