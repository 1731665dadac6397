"""One scaled step with a chosen gradient, and the kinds of optimizer that a scaler may be given."""

import torch

import halfstep

STRATEGIES = ["none", "static", "dynamic", "jukebox", "fairseq", "hysteresis"]
OPTIMIZERS = {
    "halfstep": lambda params: halfstep.AdamW(params, lr=0.01),
    "torch": lambda params: torch.optim.AdamW(params, lr=0.01),
    "torch_fused": lambda params: torch.optim.AdamW(params, lr=0.01, fused=True),
    "masters": lambda params: halfstep.MasterWeights(torch.optim.AdamW(params, lr=0.01)),
}


def backward(scaler, param, grad):
    """The loss is zero whatever the gradient is, so an infinite `grad` overflows only on the way back."""
    param.grad = None
    product = param.float() * 0
    hook = param.register_hook(lambda _: (torch.as_tensor(grad) * scaler.scale_tensor).to(param).expand_as(param))
    scaler.scale(product.sum()).backward()
    hook.remove()


def scaled_step(scaler, optimizer, param, grad):
    backward(scaler, param, grad)
    scaler.step(optimizer)
    scaler.update()


def snapshot(optimizer):
    """Copies of the weights and of all state."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    state = optimizer.state_dict()["state"]
    return [[p.detach().clone() for p in params], {k: {n: v.clone() for n, v in s.items()} for k, s in state.items()}]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
