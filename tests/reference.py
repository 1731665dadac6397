"""The optimizers' formulas in float64, written apart from the library's own."""

import math

import torch

DEFAULTS = {
    "AdamW": {"weight_decay": 0.01},
    "LAMB": {"eps": 1e-6, "weight_decay": 0.01, "max_grad_norm": 1.0},
    "Lion": {"lr": 1e-4, "betas": (0.9, 0.99)},
    "Muon": {"weight_decay": 0.1, "momentum": 0.95, "nesterov": True},
}
POLAR_EXPRESS = [
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
]


class Reference:
    def __init__(self, name, weights, **options):
        self.name = name
        self.options = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}
        self.options.update({**DEFAULTS.get(name, {}), **options})
        self.weights = [weight.detach().to("cpu", torch.float64, copy=True) for weight in weights]
        self.state = [{"t": 0, "m": 0.0, "v": 0.0, "peak": torch.zeros_like(weight)} for weight in self.weights]

    def step(self, grads, scale=None):
        """Returns the gradient norm."""
        grads = [None if grad is None else grad.cpu().double() / (scale or 1) for grad in grads]
        norm = math.sqrt(sum(float(grad.square().sum()) for grad in grads if grad is not None))
        limit = self.options.get("max_grad_norm")
        if (limit or scale) and not math.isfinite(norm):
            return norm
        for weight, state, grad in zip(self.weights, self.state, grads, strict=True):
            if grad is not None:
                weight += self._change(weight, state, grad / max(1, norm / limit) if limit else grad)
        return norm

    def _change(self, p, state, g):
        option = self.options.get
        lr, (b1, b2), eps, wd = option("lr"), option("betas"), option("eps"), option("weight_decay")
        g = -g if option("maximize") else g
        decaying = (lambda update: p * (update * p >= 0)) if option("cautious_decay") else (lambda update: p)
        if self.name == "SGD":
            return -lr * self._sgd_direction(state, g + wd * p)
        if self.name == "Lion":
            direction = (b1 * state["m"] + (1 - b1) * g).sign()
            state["m"] = b2 * state["m"] + (1 - b2) * g
            return -lr * wd * decaying(direction) - lr * direction
        if self.name == "Muon" and p.dim() > 1:  # the rest is AdamW's
            direction = self._muon_direction(state, g)
            return -lr * wd * decaying(direction) - lr * direction
        g = g if option("adam_w_mode", True) else g + wd * p
        t = state["t"] = state["t"] + 1
        m = state["m"] = b1 * state["m"] + (1 - b1 if option("grad_averaging", True) else 1) * g
        factored = option("second_moment") == "factored" and p.dim() > 1 and p.numel() >= 4096
        v = state["v"] = self._factored(state, g, b2) if factored else b2 * state["v"] + (1 - b2) * g * g
        held = (lambda step: step.clamp(-5 * lr, 5 * lr)) if factored else (lambda step: step)
        if factored:
            v = torch.maximum(v, torch.minimum(state["r"], state["c"]).view(g.shape) / 2)
        if option("amsgrad"):
            v = state["peak"] = torch.maximum(state["peak"], v)
        c1, c2 = (1 - b1**t, 1 - b2**t) if option("bias_correction", True) else (1, 1)
        a = lr * math.sqrt(c2) / c1
        if self.name == "FairseqAdam":
            return -lr * wd * decaying(m) - held(a * m / (v.sqrt() + eps))
        if self.name == "JukeboxAdam":
            d = (v + eps).sqrt() if option("eps_inside_sqrt") else v.sqrt() + eps
            return -a * wd * decaying(m) - held(a * m / d)
        u = (m / c1) / ((v / c2).sqrt() + eps)
        u = (u.clamp(-5, 5) if factored else u) + (wd * decaying(m) if option("adam_w_mode", True) else 0)
        adaptive = self.name == "LAMB" and (wd or option("use_nvlamb")) and p.any() and u.any()
        return -lr * u * (p.norm() / u.norm() if adaptive else 1)

    def _factored(self, state, g, b2):
        squares = (g if g.dim() == 3 else g.flatten(1)).square()
        r = state["r"] = b2 * state.get("r", 0) + (1 - b2) * squares.mean(-1, keepdim=True)
        c = state["c"] = b2 * state.get("c", 0) + (1 - b2) * squares.mean(-2, keepdim=True)
        return (r * c / c.mean(-1, keepdim=True)).view(g.shape)

    def _sgd_direction(self, state, g):
        mu, dampening = self.options.get("momentum", 0), self.options.get("dampening", 0)
        if not mu:
            return g
        state["m"] = mu * state["m"] + (1 - dampening) * g if state["t"] else g
        state["t"] += 1
        return g + mu * state["m"] if self.options.get("nesterov") else state["m"]

    def _muon_direction(self, state, g):
        mu = self.options["momentum"]
        state["m"] = mu * state["m"] + (1 - mu) * g
        u = mu * state["m"] + (1 - mu) * g if self.options["nesterov"] else state["m"]
        keys = ("adjust_lr_fn", "ns_steps", "ns_coefficients", "row_beta")
        options = {key: self.options[key] for key in keys if key in self.options}
        if not u.numel():
            return u
        matrices = enumerate(u if u.dim() == 3 else [u.flatten(1)])
        return torch.stack([orthogonalised(x, state=state.setdefault(at, {}), **options) for at, x in matrices]).view(
            u.shape
        )


def orthogonalised(u, adjust_lr_fn="original", ns_steps=5, ns_coefficients=None, row_beta=None, state=None):
    """Muon's direction for one matrix, with its scale. NorMuon keeps its rows in the dict `state`."""
    rows, columns = u.shape
    polar, norm = ns_coefficients == "polar_express", u.double().norm()
    x = (u.T if rows > columns else u).double() / (1.02 * norm + 1e-7 if polar else max(norm, 1e-7))
    for a, b, c in POLAR_EXPRESS if polar else [(3.4445, -4.775, 2.0315)] * ns_steps:
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    x = x.T if rows > columns else x
    if row_beta is not None:
        state["rows"] = row_beta * state.get("rows", 0) + (1 - row_beta) * x.square().mean(1, keepdim=True)
        even = x / (state["rows"].sqrt() + 1e-10)
        x = even * x.norm() / even.norm()
    scale = math.sqrt(max(1, rows / columns)) if adjust_lr_fn == "original" else 0.2 * math.sqrt(max(rows, columns))
    return scale * x


def noise(shape, seed, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def take_steps(optimizer, seeds, reference=None, **arguments):
    """One step on random gradients for each seed."""
    params = params_of(optimizer)
    for seed in seeds:
        for index, param in enumerate(params):
            param.grad = noise(param.shape, 1000 * seed + index, param.dtype).to(param.device)
        optimizer.step(**arguments)
        if reference:
            reference.step([param.grad for param in params], **arguments)


def assert_matches(optimizer, reference, atol=2e-6):
    for param, expected in zip(params_of(optimizer), reference.weights, strict=True):
        torch.testing.assert_close(optimizer.full_precision(param).cpu().double(), expected, rtol=0, atol=atol)


def snapshot(optimizer):
    """The bytes of every weight and state tensor."""
    tensors = {(index, "weight"): param for index, param in enumerate(params_of(optimizer))}
    for index, param in enumerate(params_of(optimizer)):
        tensors.update({(index, key): value for key, value in optimizer.state.get(param, {}).items()})
    flat = {key: tensor.detach().cpu().flatten().clone() for key, tensor in tensors.items()}
    return {key: (t.dtype, t.view(torch.uint8).numpy().tobytes() if t.numel() else b"") for key, t in flat.items()}
