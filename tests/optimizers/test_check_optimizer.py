"""For each check of `check_optimizer`, an optimizer that breaks it and passes the checks before it."""

import copy

import pytest
import torch

import halfstep
from reference import params_of


class Climbs(torch.optim.SGD):
    def step(self):
        for param in params_of(self):
            param.data.add_(param.grad, alpha=0.1)


class ClearsGradients(torch.optim.SGD):
    def step(self):
        super().step()
        self.zero_grad(set_to_none=False)


class TakesNoGradientForZero(torch.optim.AdamW):
    def step(self):
        for param in params_of(self):
            param.grad = torch.zeros_like(param) if param.grad is None else param.grad
        super().step()


class AssumesContiguousGradients(torch.optim.SGD):
    def step(self):
        for param in params_of(self):
            if param.grad is not None:
                param.data.sub_(param.grad.as_strided(param.shape, param.stride()), alpha=0.1)


class ForgetsItsState(halfstep.AdamW):
    def load_state_dict(self, state_dict):
        pass


class CopiesWithoutState(halfstep.AdamW):
    def __getstate__(self):
        return {**super().__getstate__(), "state": {}}


class SharesAllWithItsCopies(halfstep.AdamW):
    def __deepcopy__(self, memo):
        return copy.copy(self)


class IgnoresTheScale(halfstep.AdamW):
    def step(self, closure=None, scale=None):
        return super().step(closure, scale and 1.0)


class DiffersFromItsFloat64Self(halfstep.AdamW):
    def __init__(self, params, lr, **options):
        super().__init__(params, lr if params[0].dtype == torch.float64 else 1.01 * lr, **options)


class HidesOverflows(halfstep.AdamW):
    def step(self, closure=None, scale=None):
        for param in params_of(self):
            param.grad = None if param.grad is None else param.grad.nan_to_num(0, 0, 0)
        return super().step(closure, scale)


class CountsSkippedSteps(halfstep.AdamW):
    def step(self, closure=None, scale=None):
        super().step(closure, scale)
        for state in self.state.values():
            state["step"] += self.last_step.skipped


class RestoresItsOwnWeights(halfstep.AdamW):
    """As a master copy does that nobody compares with the weights."""

    kept = ()

    @torch.no_grad()
    def step(self, closure=None, scale=None):
        for param, kept in zip(params_of(self), self.kept, strict=False):
            param.copy_(kept)
        super().step(closure, scale)
        self.kept = [param.clone() for param in params_of(self)]


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (Climbs, "'descends'"),
        (ClearsGradients, "'leaves gradients alone'.*changed a gradient"),
        (TakesNoGradientForZero, "'leaves gradients alone'.*without a gradient moved"),
        (AssumesContiguousGradients, "'ignores strides'"),
        (ForgetsItsState, "'resumes exactly'"),
        (CopiesWithoutState, "'copies are independent'"),
        (SharesAllWithItsCopies, "'copies are independent'"),
        (IgnoresTheScale, "'matches float64'.*gradient norm"),
        (DiffersFromItsFloat64Self, "'matches float64'.*update is off"),
        (HidesOverflows, "'skips overflows'.*unnoticed"),
        (CountsSkippedSteps, "'skips overflows'.*weights differ"),
        (RestoresItsOwnWeights, "'follows edits'"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_broken_optimizer_fails_the_check_that_names_its_fault(broken, message):
    options = {"backend": "portable"} if issubclass(broken, halfstep.FusedOptimizer) else {}
    with pytest.raises(AssertionError, match=message):
        halfstep.check_optimizer(broken, **options)


def test_a_plain_torch_optimizer_passes():
    assert halfstep.check_optimizer(torch.optim.SGD, momentum=0.9) is None
