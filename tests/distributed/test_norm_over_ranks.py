"""`sum_norm_over`: ranks that hold different parameters clip and skip as one process does."""

import copy
import math
import pickle

import pytest
import torch
import torch.distributed as dist
from gloo_ranks import assert_same_on_all_ranks, on_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import halfstep
from halfstep.ops.tensors.sharding import whole
from halfstep.optimizers.gradients import hooks
from reference import Reference, noise

OPTIONS = {"lr": 0.02, "eps": 0.1, "weight_decay": 0.01}  # with this eps, a wrong factor shows in the weights
BUILDERS = {
    "AdamW": lambda groups, **more: halfstep.AdamW(groups, max_grad_norm=1.0, backend="fused", **OPTIONS, **more),
    "portable": lambda groups: halfstep.AdamW(groups, max_grad_norm=1.0, backend="portable", **OPTIONS),
    "LAMB": lambda groups, **more: halfstep.LAMB(groups, backend="fused", **OPTIONS, **more),
    "masters": lambda groups: halfstep.MasterWeights(torch.optim.AdamW(groups, **OPTIONS), max_grad_norm=1.0),
}


def placed(tensor, mesh):
    return tensor if mesh is None else distribute_tensor(tensor, mesh, [Shard(0)], src_data_rank=None)


class Split:
    """A model of `shapes`, of which this rank holds `mine`: for each group, positions and their mesh."""

    def __init__(self, kind, shapes, mine, **options):
        hooks._SMALLEST_BUCKET = 20
        self.shapes, weights = shapes, [noise(shape, seed) for seed, shape in enumerate(shapes)]
        self.meshes = {index: mesh for indices, mesh in mine for index in indices}
        self.params = {index: placed(weights[index].clone(), m).requires_grad_() for index, m in self.meshes.items()}
        groups = [{"params": [self.params[index] for index in indices]} for indices, _ in mine]
        self.optimizer = BUILDERS[kind](groups, **options)
        self.reference = Reference("LAMB" if kind == "LAMB" else "AdamW", weights, max_grad_norm=1.0, **OPTIONS)

    def gradients(self, step, missing=(), overflow=None):
        grads = [None if i in missing else (1 + i) * noise(s, 100 * step + i) for i, s in enumerate(self.shapes)]
        if overflow is not None:
            grads[overflow].view(-1)[-1] = math.inf
        return grads

    def backward(self, grads):
        given = [index for index in self.params if grads[index] is not None]
        if given:
            torch.autograd.backward([self.params[i] for i in given], [placed(grads[i], self.meshes[i]) for i in given])

    def finish(self, norm):
        self.optimizer.step()
        self.optimizer.zero_grad()
        assert self.optimizer.last_step.grad_norm.item() == pytest.approx(norm, rel=1e-6)
        assert bool(self.optimizer.last_step.skipped) == math.isinf(norm)
        for index, param in self.params.items():
            weight = whole(param.detach()).double()
            torch.testing.assert_close(weight, self.reference.weights[index], rtol=0, atol=2e-6)

    def check(self, idle):
        """`idle` are the parameters of a rank that at times has no gradients for them."""
        for step, case in enumerate([{"missing": idle}, {}, {"overflow": idle[0]}, {"missing": idle}, {}]):
            grads = self.gradients(step, **case)
            self.backward(grads)
            self.finish(self.reference.step(grads))

    def check_released(self, even, idle):
        """`even` has each tensor's share of the first step."""
        even, history, self.reference.options["max_grad_norm"] = torch.tensor(even).double(), None, None
        assert even.sum().item() == pytest.approx(1)
        for step, case in enumerate([{}, {"missing": idle}, {"overflow": idle[0]}, {}]):
            grads = self.gradients(step, **case)
            self.backward(grads)
            squares = torch.tensor([0 if g is None else g.double().square().sum() for g in grads])
            factors = ((even if history is None else 0.95 * history + 0.05 * even) / squares).sqrt().clamp(max=1)
            clipped = [g * f if 0 < s < math.inf else None for g, f, s in zip(grads, factors, squares, strict=True)]
            assert self.reference.step(clipped) <= 1 + 1e-6
            if squares.sum().isfinite():
                history = squares / squares.sum() if history is None else 0.9 * history + 0.1 * squares / squares.sum()
            self.finish(squares.sum().sqrt().item())


def stages(kind, **options):
    split = Split(kind, [(5, 3), (7,), (2, 9)], [([0, 1] if dist.get_rank() == 0 else [2], None)], **options)
    split.optimizer.sum_norm_over(dist.group.WORLD)
    return split


def experts(kind, mesh, **options):
    """Three dense tensors over all four ranks, and two experts for each half of them."""
    world, first = init_device_mesh("cpu", (4,)), 3 + 2 * mesh["expert"].get_local_rank()
    shapes = [(5, 3), (7,), (6, 2), (3, 4), (3, 5), (9, 4), (1, 2)]
    split = Split(kind, shapes, [([0, 1, 2], world), ([first, first + 1], mesh["shard"])], **options)
    split.optimizer.sum_norm_over(mesh.get_group("expert"), groups=[1])
    return split


@on_ranks(2)
def test_pipeline_stages():
    for kind in BUILDERS:
        stages(kind).check(idle=[2])
    stages("AdamW", gradients="release").check_released([1 / 4, 1 / 4, 1 / 2], idle=[2])


@on_ranks(4)
def test_experts_on_a_sub_mesh():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("expert", "shard"))
    for kind in BUILDERS:
        experts(kind, mesh).check(idle=[5, 6])
    for kind in "AdamW", "LAMB":
        experts(kind, mesh, gradients="release").check_released([1 / 6] * 3 + [1 / 8] * 4, idle=[5])


@on_ranks(4)
def test_sharded_stages_and_experts_within_stages():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("stage", "inner"))
    stage, inner = mesh.get_coordinate()
    for kind in BUILDERS:
        split = Split(kind, [(5, 3), (7,), (2, 9)], [([[0, 1], [2]][stage], mesh["inner"])])
        split.optimizer.sum_norm_over(mesh.get_group("stage"))
        split.check(idle=[2])
        split = Split(kind, [(4,)] * 6, [([3 * stage], None), ([3 * stage + 1 + inner], None)])
        split.optimizer.sum_norm_over(mesh.get_group("stage"))
        split.optimizer.sum_norm_over(mesh.get_group("inner"), [1])
        split.check(idle=[4])


@on_ranks(2)
def test_a_released_stage_does_not_wait_for_the_one_that_waits_for_it():
    param = torch.ones(3, requires_grad=True)
    optimizer, passed_back = BUILDERS["AdamW"]([param], gradients="release"), torch.full((3,), 2.0)
    optimizer.sum_norm_over(dist.group.WORLD)
    for _ in range(2):
        if dist.get_rank() == 0:
            dist.recv(passed_back, 1)
        param.backward(passed_back)
        if dist.get_rank() == 1:
            dist.send(passed_back, 0)
        optimizer.step()
        assert optimizer.last_step.grad_norm.item() == pytest.approx(math.sqrt(24))


@on_ranks(2)
def test_int8_gradients_and_a_scaler_span_the_stages():
    param, scaler = torch.ones(4, requires_grad=True), halfstep.build_scaler("dynamic", init_scale=4.0)
    optimizer = BUILDERS["AdamW"]([param], gradients="int8")
    optimizer.sum_norm_over(dist.group.WORLD)
    for size, norm in (math.inf, math.nan), (2.0, 10):
        scaler.scale(param.sum() * (size if dist.get_rank() else 1.5)).backward()
        scaler.scale(param.sum() * (size if dist.get_rank() else 1.5)).backward()
        scaler.step(optimizer)
        scaler.update()
        assert optimizer.last_step.grad_norm.item() == pytest.approx(norm, nan_ok=True)
        assert bool((param == 1).all()) == math.isnan(norm)
    assert_same_on_all_ranks(scaler.get_scale())


@on_ranks(2)
def test_a_copy_keeps_the_ranks_and_a_pickle_asks_for_them():
    for kind in "AdamW", "masters":
        for make_copy in copy.deepcopy, lambda optimizer: pickle.loads(pickle.dumps(optimizer)):
            split = stages(kind)
            split.optimizer = make_copy(split.optimizer)
            split.params = dict(zip(split.params, split.optimizer.param_groups[0]["params"], strict=True))
            if make_copy is not copy.deepcopy:
                split.backward(split.gradients(0))
                with pytest.raises(halfstep.ConfigError, match=r"Call sum_norm_over\(\) again"):
                    split.optimizer.step()
                split.optimizer.zero_grad()
                split.optimizer.sum_norm_over(dist.group.WORLD)
            split.check(idle=[2])


@on_ranks(2)
def test_no_gradient_is_counted_twice():
    mesh = init_device_mesh("cpu", (2,))
    for kind in "AdamW", "masters":
        split = stages(kind)
        split.optimizer.sum_norm_over(dist.new_group())  # the same ranks again
        with pytest.raises(halfstep.ConfigError, match="twice"):
            split.optimizer.sum_norm_over(dist.group.WORLD, groups=[0])
        split.check(idle=[2])

        split = Split(kind, [(4,)], [([0], mesh)])
        split.optimizer.sum_norm_over(dist.group.WORLD)
        split.backward(grads := split.gradients(0))
        with pytest.raises(halfstep.ConfigError, match="already covers its mesh"):
            split.optimizer.step()
        split.optimizer.sum_norm_over(None)
        split.finish(split.reference.step(grads))
        assert isinstance(split.params[0], DTensor)


@pytest.mark.parametrize("kind", ["AdamW", "masters"])
def test_bad_arguments_are_refused(kind):
    optimizer = BUILDERS[kind]([{"params": [torch.ones(1, requires_grad=True)]} for _ in range(3)])
    optimizer.sum_norm_over(None, [0, 1])
    for arguments, message in ([[0, 1]], "process group"), ([None, [3]], "0 to 2"), ([None, [1, 2]], "overlap"):
        with pytest.raises(halfstep.ConfigError, match=message):
            optimizer.sum_norm_over(*arguments)
