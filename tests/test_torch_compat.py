"""Each private name of torch that halfstep uses still means what it did."""

import re
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint

import halfstep
from halfstep import torch_compat as compat
from halfstep.ops.offload.host_dict import HostDict


@pytest.fixture
def mesh():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    yield dist.DeviceMesh.from_group(dist.group.WORLD, "cpu")
    dist.destroy_process_group()


def test_no_other_module_names_a_private_part_of_torch():
    package = Path(halfstep.__file__).parent
    folders = [child for child in package.iterdir() if child.is_dir()]
    files = [*package.glob("*.py"), *(file for folder in folders for file in folder.rglob("*.py"))]
    private = re.compile(r"\btorch(\.\w+)*\._[A-Za-z]")
    found = {file.name for file in files if private.search(file.read_text(encoding="utf-8"))}
    assert found == {"torch_compat.py"}


def test_versions_count_changes_in_place_but_not_those_through_data():
    tensor = torch.zeros(2)
    before = compat.version_of(tensor)
    tensor.data.add_(1)
    assert compat.version_of(tensor.add_(1)) == before + 1


def test_lists_are_copied_zeroed_and_walked():
    tensors = [torch.zeros(2), torch.zeros(1)]
    compat.copy_all(tensors, [torch.ones(2), torch.ones(1)])
    assert compat.tree_leaves(compat.tree_map_only(torch.Tensor, lambda t: t.sum().item(), {"a": tensors})) == [2, 1]
    compat.zero_all(tensors)
    assert not torch.cat(tensors).any()


def test_a_function_that_is_never_compiled_runs_as_python():
    eager = compat.never_compiled(lambda: torch.compiler.is_compiling())
    assert not torch.compile(lambda x: (x + 1, eager()), backend="eager")(torch.ones(1))[1]


def test_backward_passes_have_numbers_and_drop_their_callbacks_when_they_fail():
    leaf, numbers, ended, callbacks = torch.ones((), requires_grad=True), [], [], []

    def queue():
        compat.after_backward(callback := lambda: ended.append(compat.current_backward()))
        callbacks.append(weakref.ref(callback))

    def hook(grad):
        numbers.append(compat.current_backward())
        queue()
        assert grad > 0

    leaf.register_hook(hook)
    leaf.backward()
    with pytest.raises(AssertionError):
        (-leaf).backward()
    assert ended == numbers[:1] and len({None, *numbers}) == 3 and compat.current_backward() is None
    assert callbacks[1]() is None


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_is_told_from_the_forward_pass_and_from_hooks(reentrant):
    seen, leaf = [], torch.ones(2, requires_grad=True)
    leaf.register_post_accumulate_grad_hook(lambda _: seen.append(compat.is_recomputing()))
    checkpoint(
        lambda x: seen.append(compat.is_recomputing()) or x.sin(), leaf * 1, use_reentrant=reentrant
    ).sum().backward()
    assert seen == [False, True, False]


def test_a_reentrant_checkpoints_pass_is_told_from_the_outermost():
    leaf, seen = torch.ones(2, requires_grad=True), []
    leaf.register_hook(lambda _: compat.after_backward(lambda: seen.append(compat.is_outermost_pass())))
    checkpoint(lambda x: x * leaf, torch.ones(2, requires_grad=True), use_reentrant=True).sum().backward()
    leaf.sum().backward()
    assert seen == [False, True]


def test_an_accumulation_hook_can_be_removed_without_its_handle():
    leaf, seen = torch.ones((), requires_grad=True), []
    assert not compat.accumulation_hooks(leaf)
    leaf.register_post_accumulate_grad_hook(seen.append)
    assert compat.accumulation_hooks(leaf).popitem()[1] == seen.append
    leaf.backward()
    assert not seen


@pytest.mark.parametrize("event", ["state_dict", "load_state_dict"])
@pytest.mark.parametrize("when", ["pre", "post"])
def test_an_optimizers_hooks_are_found(event, when):
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
    getattr(optimizer, f"register_{event}_{when}_hook")(print)
    assert list(compat.optimizer_hooks(optimizer, event, when)) == [print]


def test_torchs_fused_optimizers_are_known():
    optimizers = [torch.optim.AdamW(nn.Linear(1, 1).parameters(), fused=fused) for fused in (True, False)]
    assert list(map(compat.skips_on_device, optimizers)) == [True, False]


def test_modules_are_converted_and_batch_norms_known():
    model = nn.Sequential(nn.Linear(1, 1), nn.SyncBatchNorm(1), nn.LayerNorm(1))
    compat.convert_tensors(model, torch.Tensor.double)
    assert {p.dtype for p in model.parameters()} == {torch.float64}
    assert list(map(compat.is_batch_norm, model)) == [False, True, False]


def test_a_models_conversions_can_be_replaced():
    model = nn.Linear(1, 1)
    compat.replace_conversion(model, lambda original, convert, recurse: original(torch.Tensor.double, recurse))
    assert nn.Sequential(model).half()[0].weight.dtype == torch.float64


def test_hooks_wrappers_and_collectives_are_what_streaming_needs():
    class Hollow(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *_: None)

    leaf = torch.ones(2, 3, requires_grad=True)
    assert not compat.accumulation_hooks(leaf)
    leaf.register_post_accumulate_grad_hook(print)
    assert compat.accumulation_hooks(leaf) and compat.wrapper_tensor(Hollow, leaf).shape == (2, 3)
    assert compat.default_reduce_scatter().allocate((2,), dtype=torch.int8, device="cpu").shape == (2,)
    assert compat.finished_work([leaf]).wait()


def test_the_cpus_products_can_be_asked_about():
    assert hasattr(torch.cpu, "_is_avx512_bf16_supported") and hasattr(torch.cpu, "_is_amx_fp16_supported")
    assert compat.cpu_multiplies(torch.float32)


def test_a_fake_tensor_has_a_storage_that_lasts_as_long_as_it_does():
    with compat.fake_tensor_mode():
        tensor = torch.empty(1 << 40, dtype=torch.uint8)
    storage = weakref.ref(tensor.untyped_storage())
    assert storage().nbytes() == 1 << 40
    del tensor
    assert storage() is None


def test_shards_are_reached_and_made(mesh):
    sharded, replicated = (
        distribute_tensor(torch.ones(4), mesh, [how], src_data_rank=None) for how in (Shard(0), Replicate())
    )
    assert compat.shard_of(sharded).data_ptr() == sharded.to_local().data_ptr()
    assert compat.sharding_of(sharded) == compat.sharding_of(sharded * 2) != compat.sharding_of(replicated)
    made = compat.shard_off_the_mesh(torch.empty(2, 3, dtype=torch.int8, device="meta"), sharded, (4, 3), (3, 1))
    assert (made.shape, made.dtype, made.placements) == (
        (4, 3),
        torch.int8,
        sharded.placements,
    ) and made.to_local().is_meta


def test_sharded_modules_are_found_and_a_dicts_subclass_is_walked(mesh):
    model = fully_shard(nn.Linear(2, 2), mesh=mesh)
    assert model in compat.fully_sharded_modules()
    assert compat.tree_map_only(int, str, HostDict({"a": 1})) == {"a": "1"}


def test_the_first_fsdp_and_zero_are_recognised(mesh):
    model = nn.Linear(4, 4)
    zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD)
    assert [compat.zero_owner(zero, param) for param in model.parameters()] == [0, 1]
    assert compat.zero_owner(zero.optim, model.bias) is None and not compat.is_flat_shard(model.bias)
    wrapped = FullyShardedDataParallel(nn.Linear(4, 4), device_id=torch.device("cpu"), use_orig_params=True)
    assert all(map(compat.is_flat_shard, wrapped.parameters()))


def test_a_hook_and_what_it_calls_are_not_compiled_with_the_code_that_runs_backward():
    def note_compiling(grad):
        seen.append(torch.compiler.is_compiling())
        return grad + 1

    @compat.never_compiled_hook
    def hook(param):
        note_compiling(param.grad)

    seen = []
    param = torch.ones(2, requires_grad=True)
    param.register_post_accumulate_grad_hook(hook)
    torch.compile(lambda: (2 * param).sum().backward(), backend="eager")()
    assert seen == [False]
