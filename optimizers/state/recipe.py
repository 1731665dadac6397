"""From a group's options to the formats of each of its parameters."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from halfstep.errors import ConfigError
from halfstep.ops.errors import warn_once
from halfstep.ops.formats.average import average_format
from halfstep.ops.formats.factored import FactoredMoment
from halfstep.ops.formats.gradients import plain_gradient
from halfstep.ops.formats.moments import MomentFormat, RelativeMoment, scaled_formats
from halfstep.ops.formats.storage import Storage
from halfstep.ops.formats.weights import CopiedWeight, KahanWeight, NibbleWeight, SplitWeight, WeightFormat
from halfstep.ops.memo import cached_on_rule
from halfstep.ops.rule import Factoring, Rule
from halfstep.ops.tensors.layout import rows_of
from halfstep.ops.tensors.sharding import local_part, sharded_dims
from halfstep.optimizers.common.options import FLOAT_NAMES, Group, keeps_average, moments_name, parse_option, unlisted
from halfstep.optimizers.state.migrate import rule_as_stored

# Below these sizes scaled moments save little. Biases and norm gains stay below them, so that their format is the
# same whether or not they are sharded.
_SMALLEST_SCALED_MATRIX = 4096
_SMALLEST_SCALED_VECTOR = 32768
_SHORTEST_SCALED_ROW = 32
_SMALLEST_OFFLOADED = 1 << 15  # elements. A copy costs the host as much time for a bias as for a matrix


@dataclass(frozen=True)
class Recipe:
    """What a group asks for. `moments` has an option for each of the rule's moments."""

    rule: Rule
    moments: tuple[str, ...]
    weights: str
    rounding: str
    compensation: str = "bf16"
    averaged: bool = False
    ema_storage: str = "fp32"
    offload: bool = False

    @classmethod
    def of(cls, rule: Rule, group: Group) -> Recipe:
        moments = moments_name(group["moments"])
        rule = rule.with_second_moment(group.get("second_moment", "full"))
        if moments in ("int8", "int4"):
            _warn_of_absolute_codes(rule)
        return cls(
            rule_as_stored(rule, group),
            (moments,) * len(rule.moments),
            group["weights"],
            group["rounding"],
            averaged=keeps_average(group, rule),
            ema_storage=unlisted(group, "ema_storage"),
            offload=unlisted(group, "offload"),
        )

    def storage_for(self, param: Tensor, gradient: MomentFormat | None = None) -> Storage:
        """The format of the `gradient` has no bearing on the state. By default it is the weight's dtype."""
        gradient = gradient or plain_gradient(param.dtype)
        if self.rule.row_state and _cuts_rows(param):
            raise ConfigError("State for each row needs parameters that are sharded along their first dimension only.")
        factored = _factored_format(self.rule.factoring, param) if self.rule.factoring else None
        return _storage(self.rule, self, gradient, param.dtype, param.device.type == "xla", can_scale(param), factored)

    def offloads(self, param: Tensor, on_gpu: bool = False) -> bool:
        """Whether the parameter's state is kept on the host. `on_gpu` answers as if the parameter were on one."""
        local = local_part(param)
        if self.offload and local.device.type == "xla":
            raise ConfigError("offload=True cannot run on XLA, where each piece of the state would be its own graph.")
        return self.offload and (on_gpu or not local.is_cpu) and local.numel() >= _SMALLEST_OFFLOADED

    def offloaded_bytes(self, param: Tensor) -> int:
        storage = self.storage_for(param)
        tensors = storage.tensors(local_part(param).shape).items()
        return sum(
            math.prod(shape) * dtype.itemsize for key, (shape, dtype) in tensors if key not in storage.resident_keys
        )


def can_scale(param: Tensor) -> bool:
    rows, length = rows_of(param.shape)
    if param.dim() < 2:
        return length >= _SMALLEST_SCALED_VECTOR and not sharded_dims(param)
    return rows * length >= _SMALLEST_SCALED_MATRIX and length >= _SHORTEST_SCALED_ROW and not _cuts_rows(param)


def _cuts_rows(param: Tensor) -> bool:
    return any(dim % param.dim() for dim in sharded_dims(param))


def _factored_format(factoring: Factoring, param: Tensor) -> FactoredMoment | None:
    if param.dim() < 2:
        return None
    if _cuts_rows(param):
        warn_once("A tensor that is sharded along another dimension than its first keeps its whole second moment.")
        return None
    if factoring.everywhere:
        stacked = param.dim() > 2
    elif can_scale(param):
        # Experts are stacked matrices. A convolution's last dimension is short.
        stacked = param.dim() == 3 and min(param.shape[1:]) >= _SHORTEST_SCALED_ROW
    else:
        return None
    return FactoredMoment(factoring.moment, torch.promote_types(param.dtype, torch.float32), True, stacked=stacked)


def _warn_of_absolute_codes(rule: Rule) -> None:
    names = {moment.squared: moment.name for moment in reversed(rule.moments)}
    if len(names) == 2 and not (rule.factoring or any(moment.relative_to for moment in rule.moments)):
        warn_once(
            f"In 8 or 4 bits, {names[False]!r} is rounded on the scale of its loudest neighbours. If the rule divides "
            f"it by the root of {names[True]!r}, quiet elements will take huge steps. To prevent that, declare "
            f"Moment({names[False]!r}, relative_to={names[True]!r})."
        )


@cached_on_rule
def _storage(
    rule: Rule,
    recipe: Recipe,
    gradient: MomentFormat,
    dtype: torch.dtype,
    on_xla: bool,
    scalable: bool,
    factored: FactoredMoment | None,
) -> Storage:
    stochastic = parse_option("rounding", recipe.rounding, "") == "stochastic"
    keeps_maximum = any(moment.running_max for moment in rule.moments)
    wide = torch.float64 if dtype == torch.float64 else torch.float32
    formats = {}
    for moment, option in zip(rule.moments, recipe.moments, strict=True):
        coarse = parse_option("moments", option, "") in ("bf16", "int8", "int4")
        if coarse and keeps_maximum and (moment.squared or moment.running_max):
            option = "fp16"
        if dtype == torch.float64 or option == "fp32" or not (scalable or option == "bf16"):
            formats[moment.name] = MomentFormat(moment.name, wide, moment.squared)
        elif option == "bf16":
            formats[moment.name] = MomentFormat(moment.name, torch.bfloat16, moment.squared, stochastic)
        else:
            formats[moment.name] = scaled_formats(moment.name, moment.squared, stochastic)[option]
    if factored:
        formats[factored.key] = factored
    weight = _weight_format(recipe, dtype, on_xla, scalable, stochastic)
    average = average_format(dtype, recipe.ema_storage) if recipe.averaged else None
    return Storage(gradient, weight, with_relative_codes(formats, rule), average, rule.row_state)


def with_relative_codes(formats: dict[str, MomentFormat], rule: Rule) -> tuple[MomentFormat, ...]:
    """In 8 and 4 bits, a moment that the rule divides by a root is stored as that ratio."""
    for moment in rule.moments:
        if moment.relative_to and formats[moment.name].bits <= 8:
            position = list(formats).index(moment.relative_to)
            divisor = formats[moment.relative_to]
            formats[moment.name] = RelativeMoment.instead_of(formats[moment.name], divisor, position)
    return tuple(formats.values())


def _weight_format(recipe: Recipe, dtype: torch.dtype, on_xla: bool, scalable: bool, stochastic: bool) -> WeightFormat:
    option = parse_option("weights", recipe.weights, "")
    if option == "kahan" and dtype != torch.float64:
        compensation = FLOAT_NAMES[recipe.compensation]
        return KahanWeight(dtype, compensation, stochastic and compensation != torch.float32)
    if dtype in (torch.float32, torch.float64):
        return WeightFormat(dtype)
    if option == "auto":
        option = "split16" if dtype == torch.bfloat16 and not on_xla else "master"
    if option == "native":
        return WeightFormat(dtype, None, stochastic)
    if option == "master":
        return CopiedWeight(dtype, torch.float32)
    if dtype != torch.bfloat16:
        raise ConfigError(
            f"weights={option!r} extends bfloat16 parameters, not {dtype}. Choose from: auto, native, master, kahan."
        )
    if on_xla:
        raise ConfigError(
            f"weights={option!r} cannot run on XLA, where reading a float's bits costs a round trip to the host. "
            "Choose from: auto, native, master, kahan."
        )
    if option == "split16":
        return SplitWeight(dtype, torch.int16)
    if option == "split4" and scalable:
        return NibbleWeight(dtype, torch.uint8, stochastic)
    return SplitWeight(dtype, torch.int8, stochastic)
