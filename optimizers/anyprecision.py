"""AnyPrecision AdamW: torch's rule, with a dtype for each state tensor."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from halfstep.ops.rule import Rule
from halfstep.optimizers import adam_family as adam
from halfstep.optimizers.adamw import adamw_rule
from halfstep.optimizers.base import FusedOptimizer
from halfstep.optimizers.cautious import is_cautious
from halfstep.optimizers.common.keywords import Betas, Moments, Weights, describe_options
from halfstep.optimizers.common.options import CHOICES, Group, moments_name, parse_flag, parse_float_name
from halfstep.optimizers.registration import register_optimizer
from halfstep.optimizers.state.recipe import Recipe

_DTYPE_OPTIONS = ("momentum_dtype", "variance_dtype", "compensation_buffer_dtype")


@dataclass
class AnyPrecisionAdamWConfig(adam.AdamConfig):
    moments: str | None = None  # type: ignore[assignment]
    weights: str | None = None  # type: ignore[assignment]
    use_kahan_summation: bool = False
    momentum_dtype: Any = "bfloat16"
    variance_dtype: Any = "bfloat16"
    compensation_buffer_dtype: Any = "bfloat16"
    amsgrad: bool = False


@register_optimizer("anyprecision_adamw", dataclass=AnyPrecisionAdamWConfig)
@describe_options
class AnyPrecisionAdamW(FusedOptimizer):
    """AdamW with bf16 moments and, with `use_kahan_summation`, a buffer for what rounding the weight loses.

    The dtypes may be given by name; float16 moments are block-scaled. If `moments` or `weights` is given, it
    wins over the dtypes and `use_kahan_summation`.
    `cautious_decay` decays only the weights that the update moves toward zero.
    """

    built_options = (*CHOICES, "use_kahan_summation", *_DTYPE_OPTIONS)

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        use_kahan_summation: bool = False,
        momentum_dtype: torch.dtype | str = torch.bfloat16,
        variance_dtype: torch.dtype | str = torch.bfloat16,
        compensation_buffer_dtype: torch.dtype | str = torch.bfloat16,
        *,
        amsgrad: bool = False,
        cautious_decay: bool = False,
        moments: Moments | None = None,
        weights: Weights | None = None,
        **options: Any,
    ) -> None:
        defaults = {
            **adam.adam_defaults(lr, betas, eps, weight_decay, cautious_decay),
            **dict(zip(_DTYPE_OPTIONS, (momentum_dtype, variance_dtype, compensation_buffer_dtype), strict=True)),
            "use_kahan_summation": parse_flag("use_kahan_summation", use_kahan_summation),
            "amsgrad": parse_flag("amsgrad", amsgrad),
            "moments": None,
            "weights": None,
        }
        options.update(moments=moments, weights=weights)
        super().__init__(params, defaults, **options)

    def rule(self, group: Group) -> Rule:
        return adamw_rule(adam.has_amsgrad(group), False, is_cautious(group))

    def recipe_for(self, group: Group) -> Recipe:
        rule = self.rule(group)
        momentum, variance, compensation = (parse_float_name(name, group[name]) for name in _DTYPE_OPTIONS)
        moments = tuple(
            moments_name(group["moments"]) or (variance if moment.squared else momentum) for moment in rule.moments
        )
        weights = group["weights"] or ("kahan" if group["use_kahan_summation"] else "native")
        return replace(Recipe.of(rule, group), moments=moments, weights=weights, compensation=compensation)
