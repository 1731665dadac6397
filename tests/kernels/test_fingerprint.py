"""The check that a table still fits its tensors, with torch's fast guards and without them."""

import pytest
import torch

from halfstep.ops.tensors import fingerprint


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("native", [True, False])
def test_only_a_tensor_of_the_same_kind_matches(native, monkeypatch):
    tensor = torch.zeros(4, 4)
    assert fingerprint.tensor_guard([tensor]) is not None
    if not native:
        monkeypatch.setattr(fingerprint, "tensor_guard", lambda tensors: None)
    known = fingerprint.Fingerprint([tensor])
    assert known.matches([tensor.clone()]) and not known.matches([tensor, tensor])
    views = [tensor.t(), tensor[:2], tensor.view(16), tensor.view(torch.int32), torch._neg_view(tensor)]
    for other in (*views, tensor.to("meta"), tensor.to_sparse(), tensor.to_sparse_csr(), None, 3):
        assert not known.matches([other])
