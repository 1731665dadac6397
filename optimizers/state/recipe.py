"""From a group's options to the formats of each of its parameters."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from halfstep.errors import ConfigError
from halfstep.ops.formats.average import average_formats
from halfstep.ops.formats.gradients import plain_gradient
from halfstep.ops.formats.moments import MomentFormat, scaled_formats
from halfstep.ops.formats.storage import Storage
from halfstep.ops.formats.weights import CopiedWeight, KahanWeight, SplitWeight, WeightFormat
from halfstep.ops.rule import Moment, Rule
from halfstep.ops.tensors.layout import rows_of
from halfstep.ops.tensors.sharding import sharded_dims
from halfstep.optimizers.common.options import FLOAT_NAMES, Group, keeps_average, moments_name, parse_option, unlisted

# Below these sizes scaled moments save little. Biases and norm gains stay below them, so that their format is the
# same whether or not they are sharded.
_SMALLEST_SCALED_MATRIX = 4096
_SMALLEST_SCALED_VECTOR = 32768
_SHORTEST_SCALED_ROW = 32
_LOW_BITS = {"split16": torch.int16, "split8": torch.int8}


@dataclass(frozen=True)
class Recipe:
    """What a group asks for. `moments` has an option for each of the rule's moments."""

    rule: Rule
    moments: tuple[str, ...]
    weights: str
    rounding: str
    compensation: str = "bf16"
    averaged: bool = False
    ema_storage: str = "offset"
    offload: bool = False

    @classmethod
    def of(cls, rule: Rule, group: Group) -> Recipe:
        return cls(
            rule,
            (moments_name(group["moments"]),) * len(rule.moments),
            group["weights"],
            group["rounding"],
            averaged=keeps_average(group, rule),
            ema_storage=unlisted(group, "ema_storage"),
            offload=unlisted(group, "offload"),
        )

    def storage_for(self, param: Tensor, gradient: MomentFormat | None = None) -> Storage:
        """The format of the `gradient` has no bearing on the state. By default it is the weight's dtype."""
        gradient = gradient or plain_gradient(param.dtype)
        return _storage(self, gradient, param.dtype, param.device.type == "xla", can_scale(param))


def can_scale(param: Tensor) -> bool:
    rows, length = rows_of(param.shape)
    if param.dim() < 2:
        return length >= _SMALLEST_SCALED_VECTOR and not sharded_dims(param)
    cuts_rows = any(dim % param.dim() for dim in sharded_dims(param))
    return rows * length >= _SMALLEST_SCALED_MATRIX and length >= _SHORTEST_SCALED_ROW and not cuts_rows


@functools.lru_cache(maxsize=1024)
def _storage(recipe: Recipe, gradient: MomentFormat, dtype: torch.dtype, on_xla: bool, scalable: bool) -> Storage:
    moments = recipe.rule.moments
    average = average_formats(dtype)[recipe.ema_storage] if recipe.averaged else None
    if dtype == torch.float64:
        wide = tuple(MomentFormat(moment.name, dtype, moment.squared) for moment in moments)
        return Storage(gradient, WeightFormat(dtype), wide, average)
    stochastic = parse_option("rounding", recipe.rounding, "") == "stochastic"
    keeps_maximum = any(moment.running_max for moment in moments)
    formats = []
    for moment, option in zip(moments, recipe.moments, strict=True):
        coarse = parse_option("moments", option, "") in ("bf16", "int8", "int4")
        needs_precision = keeps_maximum and (moment.squared or moment.running_max)
        formats.append(_moment_format(moment, "fp16" if coarse and needs_precision else option, scalable, stochastic))
    return Storage(gradient, _weight_format(recipe, dtype, on_xla, stochastic), tuple(formats), average)


def _moment_format(moment: Moment, option: str, scalable: bool, stochastic: bool) -> MomentFormat:
    if option == "bf16":
        return MomentFormat(moment.name, torch.bfloat16, moment.squared, stochastic)
    if option == "fp32" or not scalable:
        return MomentFormat(moment.name, torch.float32, moment.squared)
    return scaled_formats(moment.name, moment.squared, stochastic)[option]


def _weight_format(recipe: Recipe, dtype: torch.dtype, on_xla: bool, stochastic: bool) -> WeightFormat:
    option = parse_option("weights", recipe.weights, "")
    if option == "kahan":
        compensation = FLOAT_NAMES[recipe.compensation]
        return KahanWeight(dtype, compensation, stochastic and compensation != torch.float32)
    if dtype == torch.float32:
        return WeightFormat(dtype)
    if option == "auto":
        option = "split16" if dtype == torch.bfloat16 and not on_xla else "master"
    if option == "native":
        return WeightFormat(dtype, None, stochastic)
    if option == "master":
        return CopiedWeight(dtype, torch.float32)
    if dtype != torch.bfloat16:
        raise _split_needs_bf16(option, str(dtype))
    if on_xla:
        raise ConfigError(
            f"weights={option!r} cannot run on XLA, where reading a float's bits costs a round trip to the host. "
            "Choose from: auto, native, master, kahan."
        )
    return SplitWeight(dtype, _LOW_BITS[option], stochastic and option == "split8")


def _split_needs_bf16(option: str, found: str) -> ConfigError:
    return ConfigError(
        f"weights={option!r} extends bfloat16 parameters, not {found}. Choose from: auto, native, master, kahan."
    )
