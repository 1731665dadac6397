"""Random sequences of everything that users do between steps, against float64."""

import contextlib
import copy
import io
import math
import pickle

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import halfstep
from reference import Reference, noise, params_of

MAX_NORM, DECAY = 4.0, 0.75
seeds = st.integers(0, 2**20)
rates = st.sampled_from([0.0, 0.003, 0.02])
# The default formats of these dtypes hold fp32 exactly.
dtypes = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
members = st.lists(st.tuples(st.sampled_from([(), (0,), (5,), (3, 67)]), dtypes), min_size=1, max_size=3)


MODES = ["native", "int8", "release", *["fp32"] * hasattr(torch.Tensor, "grad_dtype")]


class History(RuleBasedStateMachine):
    """Each parameter has a name and a float64 twin of its own. Only the clipping and skipping join them."""

    def __init__(self, make, backend):
        super().__init__()
        self.make, self.backend = make, backend
        self.twins, self.averages = {}, {}  # an average starts at its weight's first update

    def params(self):
        names = [name for group in self.optimizer.param_groups for name in group["param_names"]]
        return dict(zip(names, params_of(self.optimizer), strict=True))

    def pick(self, seed):
        name = list(self.twins)[seed % len(self.twins)]
        return self.params()[name], self.twins[name]

    def new_group(self, members, lr):
        params = []
        for shape, dtype in members:
            name, param = f"p{len(self.twins)}", self.backend.param(noise(shape, len(self.twins)), dtype)
            self.twins[name] = Reference("AdamW", [param], lr=lr)
            params.append((name, param))
        return {"params": params, "lr": lr}

    @initialize(members=members, seed=seeds)
    def start(self, members, seed):
        self.optimizer = self.make([self.new_group(members, 0.02)])
        self.step(seed, missing=0, scale=None, overflow=False)

    @precondition(lambda self: len(self.optimizer.param_groups) < 3)
    @rule(members=members, lr=rates)
    def add_group(self, members, lr):
        self.optimizer.add_param_group(self.new_group(members, lr))

    @rule(seed=seeds, missing=st.integers(0, 511), scale=st.sampled_from([None, 8.0]), overflow=st.booleans())
    def step(self, seed, missing, scale, overflow):
        params = self.params()
        for index, param in enumerate(params.values()):
            present = param.requires_grad and not missing >> index & 1
            param.grad = self.backend.tensor(noise(param.shape, seed + index), param.dtype) if present else None
        grads = {name: param.grad for name, param in params.items() if param.grad is not None}
        if overflow and (filled := [grad for grad in grads.values() if grad.numel()]):
            filled[seed % len(filled)].view(-1)[-1] = math.inf
        self.optimizer.step(scale=scale)
        norm = math.hypot(*(float(grad.double().norm()) for grad in grads.values())) / (scale or 1)
        assert bool(self.optimizer.last_step.skipped) == math.isinf(norm)
        for name, grad in grads.items() if math.isfinite(norm) else ():
            self.advance(name, grad, (scale or 1) * max(1, norm / MAX_NORM))

    def advance(self, name, grad, scale):
        twin = self.twins[name]
        before = self.averages.get(name, twin.weights[0].clone())
        twin.step([grad], scale=scale)
        self.averages[name] = before.lerp(twin.weights[0], 1 - DECAY)

    @rule(seed=seeds)
    def step_on_all(self, seed):
        self.step(seed, missing=0, scale=None, overflow=False)

    @rule(seed=seeds)
    def freeze_or_thaw(self, seed):
        param, _ = self.pick(seed)
        param.requires_grad_(not param.requires_grad)

    @rule(seed=seeds, lr=rates)
    def change_lr(self, seed, lr):
        group = self.optimizer.param_groups[seed % len(self.optimizer.param_groups)]
        group["lr"] = lr
        for name in group["param_names"]:
            self.twins[name].options["lr"] = lr

    @rule(seed=seeds, how=st.sampled_from(["prune", "move", "set"]))
    def edit_weight(self, seed, how):
        param, twin = self.pick(seed)
        if how == "prune":
            param.data.zero_()
            twin.weights[0].zero_()
        elif how == "move":
            param.data = self.backend.tensor(param)
        else:
            value = noise(param.shape, seed, param.dtype).float()
            self.optimizer.set_full_precision(param, value.to(param.device))
            twin.weights[0].copy_(value)

    @rule(seed=seeds, how=st.sampled_from(["delete", "replace", "halve"]))
    def edit_state(self, seed, how):
        param, twin = self.pick(seed)
        if how == "delete":
            self.optimizer.state.pop(param, None)
            twin.state[0].update(t=0, m=0.0, v=0.0)
            self.averages.pop(list(self.twins)[seed % len(self.twins)], None)
        elif "exp_avg" in self.optimizer.state.get(param, {}):
            state = self.optimizer.state[param]
            state["exp_avg"] = state["exp_avg"] / 2 if how == "replace" else state["exp_avg"].div_(2)
            twin.state[0]["m"] /= 2

    @rule(backwards=st.booleans())
    def save_and_load(self, backwards):
        self.round_frozen_weights_without_state()
        torch.save(self.optimizer.state_dict(), file := io.BytesIO())
        order = -1 if backwards else 1
        params = {name: self.backend.tensor(p).requires_grad_(p.requires_grad) for name, p in self.params().items()}
        groups = [[(name, params[name]) for name in g["param_names"][::order]] for g in self.optimizer.param_groups]
        self.optimizer = self.make([{"params": group} for group in groups[::order]])
        self.optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))

    @rule(pickled=st.booleans())
    def go_on_with_a_copy(self, pickled):
        self.round_frozen_weights_without_state()
        self.optimizer = pickle.loads(pickle.dumps(self.optimizer)) if pickled else copy.deepcopy(self.optimizer)

    def round_frozen_weights_without_state(self):
        """Their low bits are not saved, or every checkpoint of an adapter would hold those of its base."""
        for name, param in self.params().items():
            if isinstance(self.optimizer, halfstep.FusedOptimizer) and not (
                param.requires_grad or self.optimizer.state.get(param)
            ):
                self.twins[name].weights[0].copy_(param.detach())

    @rule(dropped=st.booleans())
    def hand_over(self, dropped):
        """To a new optimizer, which has only the weights' low bits."""
        groups = [
            {"params": list(zip(group["param_names"], group["params"], strict=True)), "lr": group["lr"]}
            for group in self.optimizer.param_groups
        ]
        self.earlier, self.optimizer = None if dropped else self.optimizer, None
        self.optimizer, self.averages, self.shares = self.make(groups), {}, {}
        for twin in self.twins.values():
            twin.state[0].update(t=0, m=0.0, v=0.0)

    @precondition(lambda self: hasattr(self.optimizer, "averaged_weights"))
    @rule()
    def evaluate_with_the_average(self):
        with self.optimizer.averaged_weights():
            for name, param in self.params().items():
                expected, held = (
                    self.averages.get(name, self.twins[name].weights[0]),
                    self.optimizer.full_precision(param),
                )
                torch.testing.assert_close(held.cpu().double(), expected, rtol=0, atol=3e-6)
                assert (param - held).abs().sum() <= torch.finfo(param.dtype).eps * held.abs().sum()

    @invariant()
    def weights_and_counts_are_those_of_float64(self):
        for name, param in self.params().items():
            twin = self.twins[name]
            assert int(self.optimizer.state.get(param, {}).get("step", 0)) == twin.state[0]["t"]
            actual = self.optimizer.full_precision(param).cpu().double()
            torch.testing.assert_close(actual, twin.weights[0], rtol=0, atol=3e-6)


def press_ctrl_c(_):
    raise KeyboardInterrupt


class NarrowHistory(History):
    """With 4-bit moments, and gradients that come from backward in a mode that changes.

    After each step the twins take over the rounded moments, so the weights must still be exact.
    """

    def __init__(self, make, backend):
        super().__init__(make, backend)
        self.shares = {}

    def new_group(self, members, lr):
        return super().new_group([((33, 131) if len(shape) == 2 else shape, dtype) for shape, dtype in members], lr)

    @rule(mode=st.sampled_from(MODES), seed=seeds)
    def switch_mode(self, mode, seed):
        self.optimizer.gradients = mode
        self.step_on_all(seed)

    @rule(seed=seeds, reached=st.integers(1, 511))
    def interrupt_backward(self, seed, reached):
        """The step is then finished with the gradients that had arrived."""
        self.step(seed, ~reached, None, False, interrupted=True)

    @rule(seed=seeds, missing=st.integers(0, 511), scale=st.just(None), overflow=st.booleans())
    def step(self, seed, missing, scale, overflow, interrupted=False):
        params = {name: param for name, param in self.params().items() if param.requires_grad}
        grads = {  # of one size in each tensor, which 8 bits hold exactly
            name: (1 + index) * noise(param.shape, seed + index).sign()
            for index, (name, param) in enumerate(params.items())
            if not missing >> index & 1
        }
        if overflow and (filled := [grad for grad in grads.values() if grad.numel()]):
            filled[seed % len(filled)].view(-1)[-1] = math.inf
        # Made first and on the same device, so backward comes to it last.
        last = torch.zeros((), requires_grad=True, device=self.backend.device) * 1
        last.register_hook(press_ctrl_c if interrupted else torch.clone)
        outputs = {params[name] * 1: grad.to(params[name]) for name, grad in grads.items()}
        with pytest.raises(KeyboardInterrupt) if interrupted else contextlib.nullcontext():
            torch.autograd.backward([last, *outputs], [None, *outputs.values()])
        self.optimizer.step()
        self.optimizer.zero_grad()
        norms = {name: float(grad.double().norm()) for name, grad in grads.items()}
        norm, released = math.hypot(*norms.values()), self.optimizer.gradients == "release"
        assert bool(self.optimizer.last_step.skipped) == math.isinf(norm)
        limits = self.advance_shares(params, norms, norm) if released else dict.fromkeys(params, MAX_NORM)
        for name, grad in grads.items():
            if math.isfinite(judged := norms[name] if released else norm):
                self.advance(name, grad, max(1, judged / limits[name]))
        self.take_over_moments()

    def advance_shares(self, names, norms, norm):
        """Returns each tensor's limit in this step."""
        total, limits = sum(self.shares.get(name, 0) for name in names), {}
        for name in names:
            known = self.shares.get(name, 0) / total if total else 1 / len(names)
            limits[name] = MAX_NORM * math.sqrt(0.95 * known + 0.05 / len(names))
            if 0 < norm < math.inf:
                seen = (norms.get(name, 0) / norm) ** 2
                self.shares[name] = 0.9 * known + 0.1 * seen if total else seen
        return limits

    def take_over_moments(self):
        states = self.optimizer.export_state_dict()["state"]
        for index, name in enumerate(self.params()):
            for ours, key in ("m", "exp_avg"), ("v", "exp_avg_sq"):
                if index in states and states[index][key].dim() == 2:
                    held, exact = states[index][key].cpu().double(), self.twins[name].state[0][ours]
                    assert (held - exact).abs().max() <= 0.3 * torch.as_tensor(exact).abs().max()
                    self.twins[name].state[0][ours] = held

    @rule(seed=seeds, how=st.sampled_from(["delete", "replace"]))
    def edit_state(self, seed, how):
        (param, twin), name = self.pick(seed), list(self.twins)[seed % len(self.twins)]
        if how == "delete":
            self.shares.pop(name, None)
            super().edit_state(seed, how)
        elif self.optimizer.state.get(param):
            self.optimizer.set_moment(param, "exp_avg", self.optimizer.get_moment(param, "exp_avg") / 2)
            twin.state[0]["m"] /= 2


@pytest.mark.parametrize("kind", ["AdamW", "MasterWeights", "int4"])
def test_any_history_matches_float64(kind, backend):
    def make(groups):
        options = {"max_grad_norm": MAX_NORM, "backend": backend.option}
        if kind != "MasterWeights":
            return halfstep.AdamW(
                groups, moments="int4" if kind == "int4" else "fp32", ema_decay=DECAY, ema_warmup=False, **options
            )
        return halfstep.MasterWeights(groups, torch.optim.AdamW, **options)

    examples, machine = 4 if backend.emulator else 20, NarrowHistory if kind == "int4" else History
    run_state_machine_as_test(
        lambda: machine(make, backend), settings=settings(max_examples=examples, stateful_step_count=25)
    )
