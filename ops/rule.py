"""An update rule, independent of how its state is stored and of where it runs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import torch
from torch import Tensor

from halfstep.errors import ConfigError, describe_unknown
from halfstep.ops.abi import MAX_MOMENTS

# One group's hyperparameters as attributes. `lr` may be a tensor; the others are floats.
# The step adds `ema_decay`, and what `Factoring` and `Rule.direction` describe.
Hyper = SimpleNamespace


@dataclass(frozen=True)
class Moment:
    """One state tensor of the parameter's shape, which starts at zero.

    A `squared` moment is never negative and is used by its root. A `running_max` keeps every rounding error that
    raised it, so a rule that has one stores its squared moments in at least scaled fp16.

    `relative_to` names the squared moment by whose root the rule divides this one. In 8 and 4 bits the ratio is then
    stored, so that the rounding error of a quiet element is as small as that element is.
    """

    name: str
    squared: bool = False
    running_max: bool = False
    relative_to: str | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class Factoring:
    """Keeps a matrix's running mean of the squared gradient by rows and columns.

    Under `second_moment="factored"`, the step advances that `moment` itself, to (1 - rate) v + rate (g^2 + floor), with
    the two numbers from `averaging(h, step)`. In its place the rule is handed the new root, and `h.factored` is true.
    Only large matrices are factored. `everywhere` factors the last two dimensions of every tensor that has two,
    whatever `second_moment` says.

    One loud row or element shrinks every other element's estimate. If `floored`, the square of the root that the rule
    is handed is at least half the lesser of its row's mean and its column's.
    """

    moment: str
    averaging: Callable[[Hyper, Tensor], tuple[float | Tensor, float]]
    everywhere: bool = False
    floored: bool = field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        if self.everywhere and self.floored:
            raise ConfigError("Tiny matrices have no room for a floor, so everywhere=True needs floored=False.")


def _first_dimension(shape: Sequence[int]) -> Sequence[int]:
    return shape[:1]


@dataclass(frozen=True)
class RowState:
    """A small state tensor of a `TwoStageRule`, in fp32, which starts at zero and has one number for each row.

    For more numbers, give `shape`, a function from the parameter's shape to the tensor's. It must keep the first
    dimension, along which both are sharded.
    """

    name: str
    shape: Callable[[Sequence[int]], Sequence[int]] = _first_dimension


@dataclass(frozen=True)
class Rule:
    """An element-wise update, written in torch ops. Its CPU and CUDA kernels are traced from those.

    `delta(h, step, weight, grad, moments)` replaces the items of the list `moments` and returns the change of the
    weight. `h` has `lr` and the `hyperparameters`, read from the parameter group; `beta1` to `beta3` come from
    `betas`. `step` counts from 1.

    To tune the kernels by hand, give a `source` that defines the struct `cpp_type`, with a constructor from
    `(const Hyper& h, i64 step)` and the method `Real delta(Real weight, Real grad, Real* moments) const`.
    `halfstep-check --print-source` prints one to start from.

    With `layer_factor(h, weight_norm, delta_norm)`, each tensor's change is multiplied by the result.

    Without `needs_count`, the rule asks only whether a step is the first. Its moments may then be loaded without a
    step count, as torch's SGD saves them, and if they are missing, the count starts again. Without
    `needs_lr`, it ignores `lr`, which may then be None.

    With `direction`, which takes the arguments of `delta`, a first pass finds the root mean squares of each weight
    and of that direction. `delta` gets them as `h.weight_rms` and `h.direction_rms`.
    Without `needs_weight_rms`, the rule ignores the first of them, and that pass need not read the weights.

    `ratio_betas` names the hyperparameters by which a relative moment and its divisor decay, if both are running
    means. A ratio far beyond what such means reach is then cut back, so that it cannot drown the rest of its block.
    """

    moments: tuple[Moment, ...]
    hyperparameters: tuple[str, ...]
    delta: Callable[[Hyper, Tensor, Tensor, Tensor, list[Tensor]], Tensor]
    source: str | None = None
    cpp_type: str = "Rule"
    layer_factor: Callable[[Hyper, Tensor, Tensor], Tensor] | None = None
    needs_count: bool = field(default=True, kw_only=True)
    needs_lr: bool = field(default=True, kw_only=True)
    needs_weight_rms: bool = field(default=True, kw_only=True)
    ratio_betas: tuple[str, str] | None = field(default=None, kw_only=True)
    factoring: Factoring | None = field(default=None, kw_only=True)
    direction: Callable[[Hyper, Tensor, Tensor, Tensor, list[Tensor]], Tensor] | None = field(
        default=None, kw_only=True
    )
    row_state = ()  # type: tuple[RowState, ...]  # only a TwoStageRule can have any

    def __post_init__(self) -> None:
        object.__setattr__(self, "moments", tuple(self.moments))
        object.__setattr__(self, "hyperparameters", tuple(name for name in self.hyperparameters if name != "lr"))
        if "betas" in self.hyperparameters:
            raise ConfigError("A rule's hyperparameters are single numbers. For `betas`, list 'beta1' and 'beta2'.")
        if len(self.moments) > MAX_MOMENTS:
            raise ConfigError(f"A rule may keep at most {MAX_MOMENTS} moments, not {len(self.moments)}.")
        squared = [moment.name for moment in self.moments if moment.squared]
        if self.factoring and self.factoring.moment not in squared:
            raise ConfigError(
                f"A Factoring needs a squared moment, and the rule has none called {self.factoring.moment!r}."
            )
        for moment in self.moments:
            if moment.relative_to is not None and (moment.squared or moment.relative_to not in squared):
                raise ConfigError(
                    f"The moment {moment.name!r} cannot be relative to {moment.relative_to!r}. A moment that is not "
                    f"squared may be relative to one that is: {', '.join(squared) or 'this rule has none'}."
                )

    def with_second_moment(self, choice: str) -> Rule:
        """The rule as a group's `second_moment` asks for it: with its `factoring`, or without."""
        if choice == "full":
            return self if self.factoring is None or self.factoring.everywhere else self._unfactored
        if choice != "factored":
            raise ConfigError(describe_unknown("second_moment", choice, ("full", "factored")))
        if self.factoring is None:
            raise ConfigError(
                "second_moment='factored' is for the Adams, and for other rules that declare a halfstep.Factoring. "
                "This group's rule has no such choice."
            )
        return self

    @functools.cached_property
    def _unfactored(self) -> Rule:
        return replace(self, factoring=None)

    @property
    def layerwise(self) -> bool:
        """Whether an element's update depends on norms of its whole tensor."""
        return self.layer_factor is not None or self.direction is not None


def _always_fp32(device: torch.device) -> torch.dtype:
    return torch.float32


@dataclass(frozen=True, kw_only=True)
class TwoStageRule(Rule):
    """An update with work in torch ops in its middle, such as Muon's matrix products.

    Its own `delta` advances the moments, sees a weight of zero, and returns a direction, which goes to a scratch
    tensor. `transform(h, direction, rows)` gets that whole, replaces the items of the list `rows`, which holds the
    `row_state`, and returns a new direction. `second` has no moments; it gets that as its gradient, and moves the
    weight. To work on many tensors at once, leave `transform` out and override the optimizer's `transform_directions`.
    """

    second: Rule
    scratch_dtype: Callable[[torch.device], torch.dtype] = _always_fp32
    transform: Callable[[Hyper, Tensor, list[Tensor]], Tensor] | None = None
    row_state: tuple[RowState, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "row_state", tuple(self.row_state))
        if self.second.moments:
            raise ConfigError("The `second` stage of a TwoStageRule keeps no moments. Give them to the first.")
        if self.layerwise or self.second.layerwise:
            raise ConfigError("A TwoStageRule takes no `layer_factor` or `direction`. Take norms in its `transform`.")


def bias_correction(beta: float, step: Tensor) -> Tensor:
    """1 - beta^step, accurate even where the device has no float64."""
    if not isinstance(step, Tensor):  # it is being traced, and kernels work this out in float64
        return 1 - beta**step
    return -torch.expm1(step * math.log(beta)) if beta > 0 else torch.ones_like(step)
