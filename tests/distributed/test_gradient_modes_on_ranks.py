"""`gradients="release"`, `"int8"` and `"fp32"` under FSDP2, DDP and GradReducer."""

import math

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from gloo_ranks import assert_same, assert_same_on_all_ranks, on_ranks, run_ranks
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import halfstep
from halfstep.ops.tensors.sharding import whole
from halfstep.optimizers.gradients import hooks
from reference import noise, params_of

pytestmark = pytest.mark.integration
HAS_GRAD_DTYPE = hasattr(torch.Tensor, "grad_dtype")
needs_grad_dtype = pytest.mark.skipif(not HAS_GRAD_DTYPE, reason="needs torch 2.10")
MODES = ["release", "int8", *["fp32"] * HAS_GRAD_DTYPE]
# On three ranks: uneven rows that end in a short block, an empty shard, and small tensors.
SHAPES = [(37, 200), (2, 2100), (7,), (1,)]
INT4 = {"moments": "int4", "weights": "split8"}


def direction_of(shape, seed):
    """Shards cut a vector's 8-bit gradient into other blocks. Its elements are equal, so that this rounds nothing."""
    return noise(shape if len(shape) > 1 else (), seed).expand(shape)


class Layer(nn.Module):
    """Its gradient depends only on the seed, so that every rank and a single process compute the same bits."""

    def __init__(self, shape):
        super().__init__()
        self.weight = nn.Parameter(noise(shape, 0, torch.bfloat16))

    def forward(self, seed, size):
        weight, direction = self.weight.float(), direction_of(self.weight.shape, seed)
        return (weight.detach() * direction).sum() + ((weight - weight.detach()) * size * direction).sum()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(map(Layer, SHAPES))

    def forward(self, seed, sizes=(1, 1, 1, 1)):
        return sum(layer(seed, size) for layer, size in zip(self.layers, sizes, strict=True))


def sharded(mesh=None, **options):
    model, mesh = Model(), mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    for module in *model.layers[:3], model:
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.float32), **options)
    return model


class Run:
    def __init__(self, model, mode, rule=halfstep.AdamW, **options):
        hooks._SMALLEST_BUCKET = 1
        self.model, self.batches = model, 1 if mode == "release" else 3
        options = {"lr": 0.01, "max_grad_norm": 1.0, "backend": "fused", **options}
        self.optimizer = rule(model.parameters(), gradients=mode, **options)
        self.scaler = halfstep.build_scaler("dynamic", init_scale=8.0)

    def step(self, number, sizes=(1, 1, 1, 1)):
        for batch in range(self.batches):
            self.scaler.scale(self.model(10 * number + batch, sizes)).backward()
        self.scaler.step(self.optimizer, self.batches)
        self.scaler.update()
        self.optimizer.zero_grad()
        return self.optimizer.last_step

    def weights(self):
        return [whole(self.optimizer.full_precision(param)) for param in params_of(self.optimizer)]


def compare(ours, single):
    """In the third step, one element of the third tensor overflows in the last rank's batch."""
    single.optimizer.sum_norm_over(None)
    last = dist.get_rank() == dist.get_world_size() - 1
    spoilt = (1, 1, torch.tensor([3e38] + [1.0] * 6), 1)
    for number in range(5):
        sizes = (300,) * 4 if number == 3 else (1,) * 4
        result = ours.step(number, spoilt if number == 2 and last else sizes)
        expected = single.step(number, spoilt if number == 2 else sizes)
        assert (bool(result.skipped), int(result.first_bad)) == ((True, 2) if number == 2 else (False, -1))
        if number != 2:
            torch.testing.assert_close(result.grad_norm, expected.grad_norm, rtol=1e-6, atol=0)
    assert ours.scaler.get_scale() == 4 and ours.optimizer.backend == single.optimizer.backend
    for weight, expected, shape in zip(ours.weights(), single.weights(), SHAPES, strict=True):
        # Norms are summed in another order over shards, which now and then tips a rounding.
        assert (weight - expected).abs().mean() < 1e-6 and not torch.equal(weight, Layer(shape).weight.float())


@on_ranks(3)
def test_each_mode_under_fsdp2_equals_one_process():
    for mode in MODES:
        for options in INT4, {"rule": halfstep.LAMB}, {"backend": "portable", **INT4}:
            compare(Run(sharded(), mode, **options), Run(Model(), mode, **options))


@on_ranks(4)
def test_each_mode_under_hybrid_sharding_equals_one_process():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replica", "shard"))
    with pytest.warns(RuntimeWarning, match="Under HSDP, torch keeps every reduced gradient"):
        for mode in MODES:
            compare(Run(sharded(mesh), mode, **INT4), Run(Model(), mode, **INT4))


@on_ranks(2)
def test_cpu_offload_with_clipping_equals_one_process():
    for mode in "native", *MODES:
        compare(Run(sharded(offload_policy=CPUOffloadPolicy(False)), mode, **INT4), Run(Model(), mode, **INT4))


@on_ranks(1)
def test_offloaded_shards_keep_their_state_off_the_meshs_device():
    mesh = DeviceMesh.from_group(dist.group.WORLD, "meta")  # which stands in for a GPU

    def offloaded(tensor):
        spec = DTensorSpec(mesh, (Shard(0),), TensorMeta(tensor.shape, tensor.stride(), tensor.dtype))
        return DTensor(tensor, spec, requires_grad=False)

    params = nn.Parameter(offloaded(noise((40, 131), 0, torch.bfloat16))), noise((40, 131), 0, torch.bfloat16)
    grad = noise((40, 131), 1, torch.bfloat16)
    params[0].grad, params[1].grad = offloaded(grad), grad
    ours, plain = (halfstep.AdamW([p], max_grad_norm=1.0, ema_decay=0.9, backend="fused", **INT4) for p in params)
    for optimizer in ours, plain:
        optimizer.step()
    state = {key: t.to_local() if isinstance(t, DTensor) else t for key, t in ours.state[params[0]].items()}
    assert_same(state, plain.state[params[1]])
    assert_same(ours.full_precision(params[0]).to_local(), plain.full_precision(params[1]))


def checkpoint_of(run):
    model, optimizer = get_state_dict(run.model, run.optimizer)
    return {"model": model, "optimizer": optimizer}


def save_each_mode(folder):
    for mode in MODES:
        run = Run(sharded(), mode, ema_decay=0.9, **INT4)
        for number in range(4):
            if number == 2:
                dcp.save(checkpoint_of(run), checkpoint_id=folder / mode)
            run.step(number, (1, 5, 1, 20))
        averages = [whole(run.optimizer.full_precision(param, averaged=True)) for param in run.model.parameters()]
        torch.save((run.weights(), averages), folder / f"{mode}.{dist.get_rank()}.pt")


def resume_each_mode(folder, exact):
    for mode in MODES:
        run = Run(sharded(), mode, ema_decay=0.9, **INT4)
        dcp.load(state := checkpoint_of(run), checkpoint_id=folder / mode)
        set_state_dict(run.model, run.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        for number in 2, 3:
            run.step(number, (1, 5, 1, 20))
        weights, averages = torch.load(folder / f"{mode}.0.pt")
        for weight, expected in zip(run.weights(), weights, strict=True):
            assert (weight - expected).abs().mean() <= (0 if exact else 1e-6)
        loss = run.model(0).detach()  # after which FSDP2 keeps the root's weights gathered
        expected = sum((a.bfloat16().float() * direction_of(a.shape, 0)).sum() for a in averages)
        for model in run.model, None:
            with torch.no_grad(), run.optimizer.averaged_weights(model):
                assert float(run.model(0)) == pytest.approx(float(expected), abs=1e-3 if exact else 0.1)
            assert torch.equal(run.model(0), loss)


def test_each_mode_resumes_through_a_distributed_checkpoint(tmp_path):
    run_ranks(2, save_each_mode, folder=tmp_path)
    for ranks in 2, 3:
        run_ranks(ranks, resume_each_mode, folder=tmp_path, exact=ranks == 2)


@on_ranks(2)
def test_replicas_are_refused_before_a_weight_moves():
    alone = dist.new_subgroups(1)[0]
    for mode in "release", "int8":
        for kind in "DDP", "DDP said to be alone", "GradReducer", "stages with replicas", "shards with replicas":
            model = sharded(DeviceMesh.from_group(alone, "cpu")) if kind.startswith("shards") else Model()
            run = Run(model, mode)
            if kind.endswith("alone") or kind.startswith("stages"):
                run.optimizer.sum_norm_over(None if kind.endswith("alone") else alone)
            run.model = DistributedDataParallel(model) if kind.startswith("DDP") else model
            with pytest.raises(halfstep.ConfigError, match=r"DDP.*FSDP2"):
                run.step(0)
            assert_same(run.weights(), [param.detach().float() for param in Model().parameters()])

        run = Run(Model(), mode)
        run.optimizer.sum_norm_over(None)
        assert not run.step(dist.get_rank()).skipped


@needs_grad_dtype
@on_ranks(2)
def test_fp32_gradients_sum_exactly_over_batches_and_ranks():
    for kind in "FSDP2", "GradReducer":
        model = nn.Linear(3, 2, bias=False).bfloat16()
        if kind == "FSDP2":
            fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        optimizer = halfstep.AdamW(model.parameters(), gradients="fp32", max_grad_norm=1.0)
        for _ in range(300):  # in bf16, the sum stops at 256
            model(torch.full((3,), 0.5 + dist.get_rank() / 2).bfloat16()).sum().backward()
        if kind == "GradReducer":
            halfstep.GradReducer(model.parameters()).reduce()
        optimizer.step()
        assert optimizer.last_step.grad_norm.item() == pytest.approx(225 * math.sqrt(6), rel=1e-6)
        assert_same_on_all_ranks(optimizer.last_step.grad_norm)
        assert optimizer.bytes_per_param() == 16
        optimizer.gradients = "native"
        model(torch.ones(3).bfloat16()).sum().backward()
        assert {param.grad.dtype for param in optimizer.param_groups[0]["params"]} == {torch.bfloat16}


@needs_grad_dtype
@on_ranks(2)
def test_ddp_refuses_fp32_gradients_of_16_bit_weights():
    wrapper = DistributedDataParallel(Model())
    with pytest.raises(halfstep.ConfigError, match=r"DDP.*GradReducer"):
        Run(wrapper, "fp32").step(0)
    run = Run(Model(), "fp32")
    run.model = DistributedDataParallel(run.model)
    with pytest.raises(halfstep.ConfigError, match=r"DDP.*GradReducer"):
        run.step(0)
    wide = Run(DistributedDataParallel(Model().float()), "fp32")
    wide.step(dist.get_rank())
    assert_same_on_all_ranks(wide.weights())


@on_ranks(1)
def test_recomputing_with_an_updated_shard_is_refused_and_prefetching_one_is_not():
    hooks._SMALLEST_BUCKET = 1
    mesh = init_device_mesh("cpu", (1,))
    for reentrant in False, True:
        first, second = (fully_shard(nn.Linear(4, 4), mesh=mesh) for _ in range(2))
        named = nn.Sequential(first, second).named_parameters()
        optimizer, inputs = halfstep.SGD(named, gradients="release"), torch.ones(2, 4, requires_grad=True)
        hidden = checkpoint(
            lambda x, first=first, second=second: first(x) * second(x).detach(), inputs, use_reentrant=reentrant
        )
        with pytest.raises(RuntimeError, match=r"checkpointed block reads the parameter '1\."):
            second(hidden).sum().backward()
        assert {type(param) for param in params_of(optimizer)} == {DTensor}

        layers = [checkpoint_wrapper(nn.Linear(4, 4), checkpoint_fn=checkpoint, use_reentrant=reentrant) for _ in "ab"]
        model = fully_shard(nn.Sequential(*(fully_shard(layer, mesh=mesh) for layer in layers)), mesh=mesh)
        optimizer = halfstep.SGD(model.parameters(), gradients="release")
        with torch.no_grad():
            model(inputs)  # FSDP2 then prefetches the last layer once more, at the end of backward
        model(inputs).sum().backward()
        optimizer.step()
        assert [int(state["step"]) for state in optimizer.state.values()] == [1] * 4
