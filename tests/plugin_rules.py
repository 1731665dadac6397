"""Optimizers as a downstream project would write them, from halfstep's public names alone."""

import math

import halfstep
from halfstep import Moment

ADAM_MOMENTS = (Moment("exp_avg", relative_to="exp_avg_sq"), Moment("exp_avg_sq", squared=True))
ADAM_NUMBERS = ("beta1", "beta2", "eps", "weight_decay")


class WithRule(halfstep.FusedOptimizer):
    def __init__(self, params, rule, lr=0.1, numbers=None, **options):
        self.own_rule = rule
        defaults = {"lr": lr, "betas": (0.9, 0.99, 0.999), "eps": 1e-8, "weight_decay": 0.1, **(numbers or {})}
        super().__init__(params, defaults, **options)

    def rule(self, group):
        return self.own_rule


def _adam_ratio(h, step, numerator, second):
    return numerator / ((second / (1 - h.beta2**step)).sqrt() + h.eps)


def _ademamix(h, step, weight, grad, moments):
    """Pagliardini et al. (2024), with the schedules of alpha and beta3."""
    share = min(step / h.warmup, 1)
    start, end = math.log(h.beta1), math.log(h.beta3)
    beta3 = math.exp(start * end / ((1 - share) * end + share * start))
    fast, second, slow = moments
    fast.lerp_(grad, 1 - h.beta1)
    second.mul_(h.beta2).addcmul_(grad, grad, value=1 - h.beta2)
    slow.lerp_(grad, 1 - beta3)
    mixed = fast / (1 - h.beta1**step) + share * h.alpha * slow
    return -h.lr * (_adam_ratio(h, step, mixed, second) + h.weight_decay * weight)


ADEMAMIX = halfstep.Rule(
    (*ADAM_MOMENTS, Moment("exp_avg_slow", relative_to="exp_avg_sq")),
    (*ADAM_NUMBERS, "beta3", "alpha", "warmup"),
    _ademamix,
)


def _agrees(h, step, weight, grad, moments):
    return ((h.beta1 * moments[0] + (1 - h.beta1) * grad) * grad > 0).to(grad.dtype)


def _cautious_adamw(h, step, weight, grad, moments):
    """Liang et al. (2024). The mask is 0 or 1, so its mean is the square of its root mean square."""
    mask = _agrees(h, step, weight, grad, moments) / (h.direction_rms**2).clamp(min=1e-3)
    moments[0] = h.beta1 * moments[0] + (1 - h.beta1) * grad
    moments[1] = h.beta2 * moments[1] + (1 - h.beta2) * grad**2
    ratio = _adam_ratio(h, step, mask * moments[0] / (1 - h.beta1**step), moments[1])
    return -h.lr * (ratio + h.weight_decay * weight)


CAUTIOUS_ADAMW = halfstep.Rule(ADAM_MOMENTS, ADAM_NUMBERS, _cautious_adamw, direction=_agrees)


def _momentum(h, step, weight, grad, moments):
    moments[0] = h.beta1 * moments[0] + grad
    return moments[0]


def _scale_rows(h, direction, rows):
    rows[0] = rows[0] + direction.square().mean(1)
    return direction / (rows[0].sqrt()[:, None] + h.eps) / direction.abs().max()


ROW_SCALED = halfstep.TwoStageRule(
    (Moment("velocity"),),
    ("beta1", "eps"),
    _momentum,
    transform=_scale_rows,
    row_state=(halfstep.RowState("row_sums"),),
    second=halfstep.Rule((), (), lambda h, step, weight, direction, moments: -h.lr * direction),
)
