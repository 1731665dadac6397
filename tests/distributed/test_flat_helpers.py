"""Flatten, unflatten, scale with a flag, and a collective over a list."""

import math

import pytest
import torch
import torch.distributed as dist
from gloo_ranks import assert_same, on_ranks

import halfstep


def test_unflatten_gives_views_of_what_flatten_joined():
    tensors = [torch.arange(6.0).view(2, 3).t(), torch.tensor(7.0), torch.empty(0, 4)]
    flat = halfstep.flatten(tensors)
    views = halfstep.unflatten(flat, tensors)
    assert flat.tolist() == [0, 3, 1, 4, 2, 5, 7]
    flat.neg_()
    assert_same(views, [-tensor for tensor in tensors])
    assert halfstep.flatten([torch.ones(1).half(), torch.ones(1)], torch.bfloat16).dtype == torch.bfloat16


def test_scaling_casts_and_flags_what_it_stored(backend):
    sources = [backend.tensor([1.0, 70000.0]), backend.tensor([3.0], torch.bfloat16)]
    out = [backend.tensor([0.0, 0.0], torch.float16), backend.tensor([0.0])]
    assert not halfstep.scale_tensors(sources, 0.5, out, backend=backend.option)
    assert [tensor.tolist() for tensor in out] == [[0.5, 35008], [1.5]]
    assert halfstep.scale_tensors(sources, 1.0, out, backend=backend.option)
    assert not halfstep.scale_tensors(sources, torch.tensor(2.0), backend=backend.option)
    assert sources[0].tolist() == [2, 140000]
    assert halfstep.scale_tensors([backend.tensor([math.nan])], 1.0, backend=backend.option)


def test_a_tensor_listed_twice_is_scaled_once():
    tensor = torch.ones(3)
    halfstep.scale_tensors([tensor, tensor], 2.0)
    assert tensor.tolist() == [2, 2, 2]


def test_misuse_is_named():
    with pytest.raises(ValueError, match="mix of"):
        halfstep.flatten([torch.ones(1), torch.ones(1).half()])
    with pytest.raises(ValueError, match="3 elements"):
        halfstep.unflatten(torch.ones(2), [torch.ones(3)])
    with pytest.raises(ValueError, match="same shape"):
        halfstep.scale_tensors([torch.ones(2)], 2.0, [torch.ones(3)])
    with pytest.raises(TypeError, match="int64"):
        halfstep.scale_tensors([torch.arange(2)], 2.0)
    with pytest.raises(TypeError, match="sparse"):
        halfstep.flatten([torch.ones(2).to_sparse()])


@on_ranks(2)
def test_one_broadcast_for_each_dtype_keeps_every_bit():
    def tensors_of(rank):
        torch.manual_seed(rank)
        floats = [torch.randn(3, 4).t(), torch.randn(5).half(), torch.randn((), dtype=torch.float64), torch.randn(2)]
        return [*floats, torch.tensor([2**60 + rank]), torch.tensor([bool(rank)])]

    def broadcast(flat):
        sent.append(flat.dtype)
        return dist.broadcast(flat, src=1, async_op=True)

    tensors, sent = tensors_of(dist.get_rank()), []
    halfstep.flat_collective(tensors, broadcast)
    assert_same(tensors, tensors_of(1))
    assert len(sent) == len(set(sent)) == 5
